"""Batches for pretraining. Other processes make the tasks, and the device cuts their spans."""

import multiprocessing
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from dts_stream.model.folder import Shape
from dts_stream.model.group import Group
from dts_stream.model.pretraining import tasks
from dts_stream.model.pretraining.tasks import Table, Task
from dts_stream.model.prior.prior import Prior
from dts_stream.model.prior.statistics import Statistics
from dts_stream.model.span import CORE, SPAN
from dts_stream.model.training import masks
from dts_stream.model.training.objective import Batch

CHANNELS = (1, 2, 3, 4, 4, 5, 6, 7, 8, 10, 10, 12)
_USES = 12  # batches from each bundle, by when they have covered its rows a few times
_HELD = 16  # bundles that take turns

_corpus: list[Table] = []


class Bundle:
    """Tasks of as many channels, side by side on the device."""

    def __init__(self, members: Sequence[Task], shape: Shape, device: torch.device) -> None:
        priors, values, start, rows = zip(*members, strict=True)
        prior = Prior([Statistics(*map(torch.as_tensor, fields)) for fields in priors])
        self.group = Group(shape, range(len(values[0])), prior).to(device).requires_grad_(False)
        prior.prepare()
        self.values, self.start, self.rows = (
            torch.from_numpy(np.stack(arrays)).to(device) for arrays in (values, start, rows)
        )

    def batch(self, generator: torch.Generator, rows: int, validation: bool = False) -> Batch:
        """With about `rows` spans times channels from each task."""
        count, channels, _ = self.values.shape
        device = self.values.device
        place = torch.rand(count, max(rows // channels, 1), generator=generator, device=device)
        first = (place * (self.rows[:, None] - SPAN + 1)).long()
        task = torch.arange(count, device=device)[:, None]
        spans = self.values.unfold(-1, SPAN, 1)[task, :, first].flatten(0, 1).contiguous()
        gaps = masks.cut(generator, len(spans), channels, validation)
        usable = torch.ones(len(spans), CORE, dtype=torch.bool, device=device)
        return Batch.of(self.group, spans, (self.start[:, None] + first).flatten(), usable, gaps)


class Feed:
    def __init__(
        self, corpus: list[Table], shape: Shape, device: torch.device, size: int, seed: list[int]
    ) -> None:
        """A bundle has `size` tasks."""
        self.shape, self.device, self.size = shape, device, size
        self.rng = np.random.default_rng(seed)
        workers = max(min(torch.get_num_threads(), os.cpu_count() or 1) - 1, 1)
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pool = ProcessPoolExecutor(workers, spawn, _begin, (corpus,))
        self.coming = deque(self._order() for _ in range(2 * workers))
        self.held, self.turn = deque[Bundle](maxlen=_HELD), 0

    def bundle(self) -> Bundle:
        """If no new one is ready, the old ones serve again: the device never stands idle."""
        self.turn += 1
        due = self.turn >= _USES or len(self.held) < _HELD
        if not self.held or (due and self.coming[0].done()):
            self.held.append(Bundle(self.coming.popleft().result(), self.shape, self.device))
            self.coming.append(self._order())
            self.turn = 0
        return self.held[self.rng.integers(len(self.held))]

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def _order(self) -> Future[list[Task]]:
        return self.pool.submit(_make, self.rng.spawn(1)[0], self.size)


def _begin(corpus: list[Table]) -> None:
    torch.set_num_threads(1)
    _corpus[:] = corpus


def _make(rng: np.random.Generator, count: int) -> list[Any]:
    """Tasks with arrays for tensors, each of which would take a file descriptor to pass on."""
    channels = int(rng.choice(CHANNELS))
    drawn = (tasks.draw(rng, _corpus, channels) for _ in range(count))
    return [([field.numpy() for field in task.prior], *task[1:]) for task in drawn]
