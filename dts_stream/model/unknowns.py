"""The prior's covariance over each window's missing cells, factorised once for all steps.

Tensors are rows, (window, cell), in the order of `prior.by_time`.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

_JITTER = 1e-5  # keeps the factorisation of a very smooth prior sound in float32
_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 28}  # of one batched product
_UNKNOWNS_A_SLAB, _MOST_SLABS = 20, 5


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened rows
    root: Tensor  # (window, unknown, unknown): R with R'R the covariance; zero for padding


class Unknowns:
    """Windows with about as many missing cells share a batched factorisation."""

    @torch.no_grad()
    def __init__(self, missing: Tensor, whiten: Tensor, weight: Tensor, channels: int) -> None:
        """`missing` is 1 or 0, and `weight` is the precision of each cell's innovation."""
        self.missing, self.whiten, self.channels = missing, whiten, channels
        length, device = missing.shape[1], missing.device
        rank, counts = missing.cumsum(1).long(), missing.sum(1).long()
        # From column 1, each window's missing cells in order, and then its first cell as padding.
        place, ranked = torch.arange(length, device=device), rank.new_zeros(len(rank), length + 1)
        ranked.scatter_(1, rank * missing.long(), place.expand_as(rank))
        grain = 2 ** counts.clamp(min=32).log2().floor().long() // 4
        sizes = ((counts + grain - 1) // grain * grain).clamp(max=length)
        scale, self.systems = weight.sqrt(), list[_System]()
        for size in sizes[sizes > 0].unique().tolist():
            slabs = min(max(size // _UNKNOWNS_A_SLAB, 1), _MOST_SLABS)
            most = max(_ELEMENTS[device.type] * slabs // (size * length), 1)
            for rows in (sizes == size).nonzero()[:, 0].split(most):
                index, real = (
                    ranked[rows, 1 : size + 1],
                    (place[:size] < counts[rows, None]).float(),
                )
                precision = self._precision(index, scale[rows], rank[rows], slabs)
                precision.mul_(real[:, None]).mul_(real[:, :, None])
                precision.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(1 - real)
                factor, sides = torch.linalg.cholesky_ex(precision).L, real.diag_embed()
                root = torch.linalg.solve_triangular(factor, sides, upper=False, left=False)
                self.systems.append(_System(rows[:, None] * length + index, root))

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

    def _precision(self, index: Tensor, scale: Tensor, rank: Tensor, slabs: int) -> Tensor:
        """Summed over slabs of time, since no cell bears on the innovations before it."""
        length = len(self.whiten)
        edges = [*range(0, length, -(-length // self.channels // slabs) * self.channels), length]
        counts = rank[:, [edge - 1 for edge in edges[1:]]].amax(0).tolist()
        precision = scale.new_zeros(*index.shape, index.shape[1])
        for (first, stop), count in zip(pairwise(edges), counts, strict=True):
            effects = embedding(index[:, :count], self.whiten[:, first:stop])
            effects *= scale[:, None, first:stop]
            precision[:, :count, :count] += effects @ effects.mT
        return precision

    def _spread(self, values: list[Tensor]) -> Tensor:
        """Each system's values for its unknowns, as rows that are zero elsewhere."""
        rows = self.missing.new_zeros(self.missing.numel())
        if values:
            cells = torch.cat([system.cells.flatten() for system in self.systems])
            rows.index_add_(0, cells, torch.cat([part.flatten() for part in values]))
        return rows.view_as(self.missing)
