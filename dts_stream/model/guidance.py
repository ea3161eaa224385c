"""Reconstruction guidance: two rules that pull a prediction toward the measured values."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.diffusion import add_noise

_SLACK = 64


def pad_precision(precision: Tensor) -> Tensor:
    """Append independent dummy cells, with which `PriorGuidance` evens out its systems' sizes."""
    dummy = torch.eye(_SLACK, device=precision.device)
    # The jitter keeps the factorisation of a very smooth prior sound in float32.
    steadied = precision + torch.diag_embed(2e-6 * precision.diagonal(dim1=1, dim2=2))
    return torch.stack([torch.block_diag(matrix, dummy) for matrix in steadied])


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened, padded batch
    factor: Tensor  # (prior, window, unknown, unknown)


class PriorGuidance:
    """The gradient of the reconstruction error, preconditioned by a Gaussian prior.

    With precision Q, the correction S H' (H S H')^-1 e equals e on the measured cells o and
    -Q_mm^-1 Q_mo e on the missing cells m. Each window is factorised once, for all steps.
    """

    def __init__(self, precision: Tensor, observed: Tensor) -> None:
        """`precision` is from `pad_precision`; `observed` is (batch, channel, time)."""
        self.precision, self.observed = precision, observed
        missing = ~observed.flatten(1)
        self.cells, padded = missing.shape[1], precision.shape[1]
        counts = missing.sum(1)
        ranked = missing.argsort(dim=1, descending=True, stable=True)
        # Windows with about as many unknowns share a batched factorisation.
        grain = (2 ** counts.clamp(min=32).log2().floor().long() // 4).clamp(max=_SLACK)
        sizes = (counts + grain - 1) // grain * grain
        self.systems = []
        for size in sizes[sizes > 0].unique().tolist():
            rows = (sizes == size).nonzero()[:, 0]
            slot = torch.arange(size, device=rows.device)
            index = ranked[rows[:, None], slot.clamp(max=self.cells - 1)]
            index = index.where(slot < counts[rows, None], self.cells + slot % _SLACK)
            pairs = (index[:, :, None] * padded + index[:, None, :]).flatten()
            blocks = precision.flatten(1).gather(1, pairs.expand(len(precision), -1))
            factor = torch.linalg.cholesky_ex(blocks.view(-1, len(rows), size, size)).L
            self.systems.append(_System(rows[:, None] * padded + index, factor))

    def correction(self, error: Tensor) -> Tensor:
        """Spread the error on measured cells to all, under each prior: (prior, *observed.shape)."""
        error = error * self.observed
        pull = error.flatten(-2) @ self.precision[:, : self.cells]
        return error - self._solve(pull, whole=True)

    def noise(self, white: Tensor) -> Tensor:
        """Draws from each prior given the measurements, less their mean: zero where measured."""
        white = torch.nn.functional.pad(white.flatten(1), (0, _SLACK))
        return self._solve(white.expand(len(self.precision), -1, -1), whole=False)

    def _solve(self, right: Tensor, whole: bool) -> Tensor:
        flat = right.flatten(1)
        result = torch.zeros_like(flat)
        if self.systems:
            cells = torch.cat([system.cells.flatten() for system in self.systems])
            sides = flat[:, cells].split([system.cells.numel() for system in self.systems], 1)
            solved = []
            for system, side in zip(self.systems, sides, strict=True):
                side = side.reshape(-1, *system.cells.shape, 1)
                if whole:
                    side = torch.linalg.solve_triangular(system.factor, side, upper=False)
                side = torch.linalg.solve_triangular(system.factor.mT, side, upper=True)
                solved.append(side.flatten(1))
            result = result.index_copy(1, cells, torch.cat(solved, 1))
        return result.view(right.shape)[..., : self.cells].unflatten(-1, self.observed.shape[1:])


class GradientGuidance:
    """The paper's rule: descend, through the denoiser, on the error plus gamma times the move."""

    def __init__(
        self,
        denoise: Callable[[Tensor, Tensor], Tensor],
        measured: Tensor,
        observed: Tensor,
        noise: Callable[[], Tensor],
        eta: float,
        gamma: float,
    ) -> None:
        self.denoise, self.measured, self.observed = denoise, measured, observed
        self.noise, self.eta, self.gamma = noise, eta, gamma
        self.moved = torch.zeros_like(measured)

    def __call__(self, state: Tensor, level: Tensor) -> Tensor:
        updates, rate = self._stage(float(level))
        guided, history = state, torch.zeros_like(state)
        for _ in range(updates):
            with torch.enable_grad():
                guided = guided.detach().requires_grad_()
                error = (self.denoise(guided, level) - self.measured) * self.observed
                # A sum, not a mean, so that a window's gradient ignores its batch neighbours.
                cost = error.square().sum() + self.gamma * (guided - state).square().sum()
                (gradient,) = torch.autograd.grad(cost, guided)
            history += gradient.square()
            guided = guided.detach() - rate * gradient / (history.sqrt() + 1e-2)
        self.moved += guided - state
        return add_noise(self.measured, self.noise(), level).where(self.observed, guided)

    def _stage(self, level: float) -> tuple[int, float]:
        """More and larger updates while the noise is high, and none at the end."""
        for above, updates, share in ((0.9, 3, 1.0), (0.75, 2, 0.5), (0.05, 1, 0.25)):
            if level > above and self.eta:
                return updates, share * self.eta
        return 0, 0.0
