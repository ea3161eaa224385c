"""The prior's covariance over each window's missing cells, factorised once for all steps.

Tensors are rows, (window, cell), in the order of `autoregression.by_time`.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from dts_stream.model.tensors import inverse_root, positions

_JITTER = 1e-5  # keeps the factorisation of a very smooth prior sound in float32
_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 28}  # of one batched product: a CPU's cache, or 1 GB
_UNKNOWNS_A_SLAB, _MOST_SLABS = 20, 5


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened rows
    root: Tensor  # (window, unknown, unknown): R with R'R the covariance; zero for padding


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
        return self._spread([root.square().sum(1) for _, root in self.systems])

    def solve(self, right: Tensor, half: bool = False) -> Tensor:
        """Multiply the missing cells by their covariance, or by a root of it."""
        right, solved = right.flatten(), []
        for cells, root in self.systems:
            side = right.index_select(0, cells.flatten()).view(len(root), 1, -1)
            solved.append((side if half else side @ root.mT) @ root)
        return self._spread(solved)

    def _alike(self) -> Iterator[tuple[Tensor, int, int]]:
        """Windows to solve together, their padded number of unknowns, and their slabs of time.

        A CPU pays for padding, and a GPU for the number of batches.
        """
        length, counts = self.missing.shape[1], self.counts
        octave = 2 ** counts.clamp(min=32).log2().floor().long()
        grain = octave // 4 if counts.is_cpu else octave.clamp(64, 128)
        sizes = ((counts + grain - 1) // grain * grain).clamp(max=length)
        for size in sizes[sizes > 0].unique().tolist():
            slabs = min(max(size // _UNKNOWNS_A_SLAB, 1), _MOST_SLABS) if counts.is_cpu else 1
            windows = max(_ELEMENTS[counts.device.type] * slabs // (size * length), 1)
            for rows in (sizes == size).nonzero()[:, 0].split(windows):
                yield rows, size, slabs

    def _factorise(self, rows: Tensor, size: int, slabs: int) -> _System:
        missing = self.missing[rows]
        index = positions(missing, size)
        real = (torch.arange(size, device=rows.device) < self.counts[rows, None]).float()
        precision = self._precision(rows, index, missing, slabs)
        precision.mul_(real[:, None]).mul_(real[:, :, None])
        precision.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(1 - real)
        root, self.failed[rows] = inverse_root(precision)
        root.diagonal(dim1=1, dim2=2).mul_(real)
        return _System(rows[:, None] * missing.shape[1] + index, root)

    def _precision(self, rows: Tensor, index: Tensor, missing: Tensor, slabs: int) -> Tensor:
        """Each cell's weighted effects on the innovations, times their transpose.

        It is summed over slabs of time, since no cell bears on the innovations before it.
        """
        (priors, cells, _), length = self.whiten.shape, missing.shape[1]
        whiten, scale = self.whiten.flatten(0, 1), self.scale[rows, None]
        index = index + rows[:, None] // (len(self.missing) // priors) * cells

        def slab(first: int, stop: int, count: int) -> Tensor:
            effects = embedding(index[:, :count], whiten[:, first:stop]).mul_(
                scale[..., first:stop]
            )
            return effects @ effects.mT

        if slabs == 1:
            return slab(0, length, index.shape[1])
        edges = [*range(0, length, -(-length // self.channels // slabs) * self.channels), length]
        counts = missing.cumsum(1)[:, [edge - 1 for edge in edges[1:]]].amax(0).long().tolist()
        precision = scale.new_zeros(*index.shape, index.shape[1])
        for (first, stop), count in zip(pairwise(edges), counts, strict=True):
            precision[:, :count, :count] += slab(first, stop, count)
        return precision

    def _spread(self, values: list[Tensor]) -> Tensor:
        """Each system's values for its unknowns, as rows that are zero elsewhere."""
        rows = self.missing.new_zeros(self.missing.numel())
        if values:
            cells = torch.cat([system.cells.flatten() for system in self.systems])
            rows.index_add_(0, cells, torch.cat([part.flatten() for part in values]))
        return rows.view_as(self.missing)
