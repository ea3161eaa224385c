"""The prior's covariance over each window's missing cells, factorised once for all steps.

Tensors are rows, (window, cell), in the order of `autoregression.by_time`.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from dts_stream.model.products import batched
from dts_stream.model.tensors import extend_root, positions

_JITTER = 1e-5  # keeps the factorisation of a very smooth prior sound in float32
_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 28}  # of one batched product: a CPU's cache, or 1 GB
_GRAIN = 8  # floats in a vector register: products are a fifth slower on other sizes
_UNKNOWNS_A_BLOCK, _MOST_BLOCKS = 16, 6
_WORTH_A_BATCH = 20_000  # entries of padding that cost as much as one more batch does


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened rows
    root: Tensor  # (window, unknown, unknown): R with R'R the covariance; zero for padding
    variance: Tensor  # (window, unknown)


class Unknowns:
    """Windows with about as many missing cells share a batched factorisation."""

    @torch.no_grad()
    def __init__(
        self, missing: Tensor, whiten: Tensor, weight: Tensor, channels: int, most: int | None
    ) -> None:
        """`missing` is 1 or 0, and `weight` is the precision of each cell's innovation.

        Given the `most` missing cells of any window, no shape depends on the data.
        """
        self.missing, self.whiten, self.scale = missing, whiten, weight.sqrt()
        self.failed = torch.zeros_like(missing[:, 0], dtype=torch.bool)
        self.channels, self.counts = channels, missing.sum(1).long()
        every = torch.arange(len(missing), device=missing.device)
        batches = self._alike() if most is None else [(every, min(most, missing.shape[1]), 1)]
        self.systems = [self._factorise(*batch) for batch in batches if batch[1]]

    def __bool__(self) -> bool:
        return bool(self.systems)

    def variance(self) -> Tensor:
        return self._spread([system.variance for system in self.systems])

    def solve(self, right: Tensor, half: bool = False) -> Tensor:
        """Multiply the missing cells by their covariance, or by a root of it."""
        right, solved = right.flatten(), []
        for cells, root, _ in self.systems:
            side = right.index_select(0, cells.flatten()).view(len(root), 1, -1)
            solved.append(batched(side if half else batched(side, root.mT), root))
        return self._spread(solved)

    def _alike(self) -> Iterator[tuple[Tensor, int, int]]:
        """Windows to solve together, their padded number of unknowns, and its blocks.

        A CPU pays for padding, and a GPU for the number of batches.
        """
        length, counts = self.missing.shape[1], self.counts
        octave = 2 ** counts.clamp(min=32).log2().floor().long()
        grain = (octave // 16).clamp(min=_GRAIN) if counts.is_cpu else octave.clamp(64, 128)
        sizes, order = ((counts + grain - 1) // grain * grain).clamp(max=length).sort(stable=True)
        found, windows = (part.tolist() for part in sizes.unique_consecutive(return_counts=True))
        first = stop = 0
        for size, larger, count in zip(found, [*found[1:], math.inf], windows, strict=True):
            stop += count
            if size and (stop - first) * (larger**2 - size**2) < _WORTH_A_BATCH:
                continue
            if size:
                blocks = (
                    min(max(size // _UNKNOWNS_A_BLOCK, 1), _MOST_BLOCKS) if counts.is_cpu else 1
                )
                most = max(_ELEMENTS[counts.device.type] * blocks // (size * length), 1)
                for rows in order[first:stop].tensor_split(-(-(stop - first) // most)):
                    yield rows, size, blocks
            first = stop

    def _factorise(self, rows: Tensor, size: int, blocks: int) -> _System:
        length = self.missing.shape[1]
        index = positions(self.missing.index_select(0, rows), size)
        real = (torch.arange(size, device=rows.device) < self.counts[rows, None]).float()
        root, variance = real.new_zeros(len(rows), size, size), torch.zeros_like(real)
        failures = []
        for top, stop, columns in self._precision(rows, index.where(real > 0, length), blocks):
            columns.diagonal(-top, 1, 2).mul_(1 + _JITTER).add_(1 - real[:, top:stop])
            failures.append(extend_root(root[:, :stop, :stop], columns))
            variance[:, :stop].add_(root[:, top:stop, :stop].square().sum(1))
        self.failed[rows] = torch.stack(failures).any(0)
        root.diagonal(dim1=1, dim2=2).mul_(real)
        return _System(rows[:, None] * length + index, root, variance * real)

    def _precision(
        self, rows: Tensor, index: Tensor, blocks: int
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Each cell's weighted effects on the innovations, times their transpose.

        It comes in blocks of columns, down to the diagonal. Each is summed from its first cell on,
        since no cell bears on the innovations before it. So padding, which is the first cell of the
        future, gives zeros.
        """
        (priors, cells, _), (count, size) = self.whiten.shape, index.shape
        length, scale = self.missing.shape[1], self.scale.index_select(0, rows)[:, None]
        whiten = self.whiten.flatten(0, 1)[:, :length]
        chosen = index + rows[:, None] // (len(self.missing) // priors) * cells
        grain = min(_GRAIN, size // blocks)
        tops = [size // grain * block // blocks * grain for block in range(blocks)]
        starts = index[:, tops].amin(0).clamp_(max=length - 1).tolist() if blocks > 1 else [0]
        effects = scale.new_empty(count, size, length)
        for (top, stop), cell in zip(pairwise([*tops, size]), starts, strict=True):
            first = cell - cell % self.channels
            own = effects[:, top:stop, first:]
            torch.mul(
                embedding(chosen[:, top:stop], whiten[:, first:]), scale[..., first:], out=own
            )
            yield top, stop, batched(effects[:, :stop, first:], own.mT)

    def _spread(self, values: list[Tensor]) -> Tensor:
        """Each system's values for its unknowns, as rows that are zero elsewhere."""
        rows = self.missing.new_zeros(self.missing.numel())
        if values:
            cells = torch.cat([system.cells.flatten() for system in self.systems])
            rows.index_add_(0, cells, torch.cat([part.flatten() for part in values]))
        return rows.view_as(self.missing)
