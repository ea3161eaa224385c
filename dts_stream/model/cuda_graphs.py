"""Whole passes of the default model as CUDA graphs.

A pass is about a thousand small kernels, and to launch them one by one takes longer than to run
them. So batches are padded to a few fixed shapes, and each shape's kernels are recorded once.
"""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.chain import Capacity
from dts_stream.model.guided import GuidedModel, Result
from dts_stream.model.span import PAST, SPAN

log = logging.getLogger(__name__)

_FEWEST = 32  # spans, unknowns or cells: below this, padding costs nothing
_KEPT = 24  # graphs, of which the least recently used goes first
_TOLERANCE = 0.01  # of an interval's width: the two paths round differently, and no more


def bucket(count: int) -> int:
    """The next of 32, 48, 64, 96, 128 and so on: at most half is added, and there are few."""
    power = max(1 << (count - 1).bit_length(), _FEWEST)
    return power * 3 // 4 if _FEWEST <= count <= power * 3 // 4 else power


def capacity_of(
    spans: np.ndarray, groups: Sequence[Sequence[int]], places: Sequence[slice]
) -> Capacity:
    """Bounds for every group of these spans (batch, PAST + LIVE, channel)."""
    missing = np.isnan(spans[:, PAST:])
    unknowns = cells = 0
    for members in groups:
        own = missing[..., members] if len(groups) > 1 else missing
        lacking = own.view(np.uint8) @ np.ones(len(members), np.uint8)  # at each step
        ended = np.logical_and.accumulate(lacking[:, ::-1] == len(members), axis=1).sum(axis=1)
        unknowns = max(unknowns, int((lacking.sum(axis=1, dtype=int) - ended * len(members)).max()))
        steps = np.pad(lacking.sum(axis=0), (0, SPAN), constant_values=own[:, 0].size)
        cells = max(cells, sum(int(steps[place].sum()) for place in places))
    return Capacity(bucket(unknowns), bucket(cells))


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    values: Tensor
    start: Tensor
    results: list[Result]


class CudaGraphs:
    """Each is checked against the plain pass as it is recorded. If one fails, none is used."""

    def __init__(self, model: GuidedModel) -> None:
        self.model, self.usable = model, True
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._pool, self._lock = torch.cuda.graph_pool_handle(), threading.Lock()

    def estimate(
        self,
        values: Tensor,
        start: Tensor,
        places: Sequence[slice],
        parts: bool,
        capacity: Capacity,
    ) -> list[Result]:
        """As the model's own. Graphs share their memory, so the results are copies."""
        count = len(values)
        key = bucket(count), capacity, parts, *((place.start, place.stop) for place in places)
        with self._lock, torch.cuda.device(values.device), torch.inference_mode():
            if graph := self._graphs.pop(key, None):
                self._graphs[key] = graph
                return self._replay(graph, values, start)
            plain = self.model.estimate(values, start, places, parts)
            if not self.usable:
                return plain
            try:
                graph = self._record(values, start, places, parts, capacity)
                if not all(map(_agree, plain, self._replay(graph, values, start))):
                    raise RuntimeError("its results differ from the plain pass")
            except RuntimeError as error:
                log.warning("going on without CUDA graphs, more slowly: %s", error)
                self.usable, self._graphs = False, {}
                return plain
            self._graphs[key] = graph
            if len(self._graphs) > _KEPT:
                del self._graphs[next(iter(self._graphs))]
            return plain

    def _record(
        self,
        values: Tensor,
        start: Tensor,
        places: Sequence[slice],
        parts: bool,
        capacity: Capacity,
    ) -> _Graph:
        # The padding is spans of zeros with no gap, so it takes none of the capacity.
        padded = values.new_zeros(bucket(len(values)), *values.shape[1:])
        starts, graph = start.new_zeros(len(padded)), torch.cuda.CUDAGraph()
        self.model.estimate(padded, starts, places, parts, capacity=capacity)  # libraries set up
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            results = self.model.estimate(padded, starts, places, parts, capacity=capacity)
        return _Graph(graph, padded, starts, results)

    def _replay(self, graph: _Graph, values: Tensor, start: Tensor) -> list[Result]:
        count = len(values)
        graph.values[:count], graph.start[:count] = values, start
        graph.values[count:].zero_()
        graph.graph.replay()
        return [result.first(count) for result in graph.results]


def _agree(plain: Result, recorded: Result) -> bool:
    """Whether the mean difference is a small share of the mean interval, in each channel."""
    difference = (plain.bands - recorded.bands).abs().nan_to_num(0, 0).sum((0, 1, 3)) / 3
    width = (plain.bands[2] - plain.bands[1]).nan_to_num(0, 0).sum((0, 2))
    lost = plain.bands.isfinite() & ~recorded.bands.isfinite()
    return bool((difference <= _TOLERANCE * width).all() & ~lost.any())
