"""Reconstruction guidance: two rules that pull a prediction toward the measured values."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from dts_stream.model.diffusion import add_noise
from dts_stream.model.prior import Operators

_JITTER = 1e-5  # keeps the factorisation of a very smooth prior sound in float32
_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 28}  # of one batched product


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened batch
    root: Tensor  # (window, unknown, unknown): R with R'R the covariance; zero for padding


class PriorGuidance:
    """The gradient of the reconstruction error, preconditioned by a Gaussian prior.

    With covariance S, precision Q and error e on the measured cells o, the correction
    S H' (H S H')^-1 e is e there, and -Q_mm^-1 Q_mo e on the missing cells m. Each window is
    factorised once, for all steps. Steps after its last measurement need no solve, because the
    prior runs forward in time. Tensors are (batch, channel, time).
    """

    def __init__(self, prior: Operators, sigma: Tensor, observed: Tensor) -> None:
        """`sigma` is the size of each cell's innovation."""
        self.prior, self.sigma, self.observed = prior, sigma, observed
        self.live = (observed.any(1, keepdim=True).flip(-1).cumsum(-1) > 0).flip(-1)
        self.weight = self.live / sigma.square()
        self.systems = self._factorise((self.live & ~observed).flatten(1))
        # The windows that end in a gap, and the cells that any such gap covers.
        dead = ~self.live.expand_as(observed).flatten(1)
        rows, cells = dead.any(1).nonzero(), dead.any(0).nonzero()[:, 0]
        self.tail_rows, self.tail = rows[:, 0], rows * dead.shape[1] + cells
        self.tail_dead = dead.take(self.tail)
        self.tail_whiten = prior.whiten.index_select(1, cells)
        self.tail_colour = prior.colour[cells[:, None], cells]

    def guide(self, prediction: Tensor, start: Tensor) -> Tensor:
        """The corrected prediction. `start` holds the measurements, and any guess between."""
        if torch.is_grad_enabled():
            # From the solution a further step is zero, but has the solution's gradient in sigma.
            with torch.no_grad():
                start = self._descend(prediction, start)
        guided = self._descend(prediction, start)
        return guided.where(self.live, prediction + self._run_on((guided - prediction) * self.live))

    @torch.no_grad()
    def deviation(self) -> Tensor:
        """Each missing cell's standard deviation, nearly: a last gap's ignores earlier gaps."""
        shocks = self.sigma.take(self.tail).square() * self.tail_dead
        variance = torch.zeros_like(self.sigma).put_(self.tail, shocks @ self.tail_colour.square())
        for cells, root in self.systems:
            variance.view(-1).index_add_(0, cells.flatten(), root.square().sum(1).flatten())
        return variance.sqrt()

    @torch.no_grad()
    def noise(self, white: Tensor) -> Tensor:
        """A draw from the prior given the measurements, less its mean: zero where measured."""
        inner = self._solve(white, half=True)
        return inner + self._run_on(inner, (white * self.sigma).take(self.tail))

    def _run_on(self, departure: Tensor, shocks: Tensor | float = 0) -> Tensor:
        """Carry a departure from the prior's mean on past the last measurement."""
        pushed = departure.flatten(1).index_select(0, self.tail_rows) @ self.tail_whiten
        carried = (shocks - pushed) * self.tail_dead @ self.tail_colour
        return torch.zeros_like(departure).put(self.tail, carried)

    def _descend(self, prediction: Tensor, start: Tensor) -> Tensor:
        innovations = _apply(start - prediction, self.prior.whiten)
        return start - self._solve(_apply(innovations * self.weight, self.prior.whiten.T))

    @torch.no_grad()
    def _factorise(self, missing: Tensor) -> list[_System]:
        """Windows with about as many unknowns share a batched factorisation."""
        length, counts = missing.shape[1], missing.sum(1)
        ranked = missing.argsort(dim=1, descending=True, stable=True)
        grain = 2 ** counts.clamp(min=32).log2().floor().long() // 4
        sizes = ((counts + grain - 1) // grain * grain).clamp(max=length)
        scale, systems = self.weight.sqrt().flatten(1), []
        for size in sizes[sizes > 0].unique().tolist():
            most = max(_ELEMENTS[missing.device.type] // (size * length), 1)
            for rows in (sizes == size).nonzero()[:, 0].split(most):
                index = ranked[rows, :size]
                real = (torch.arange(size, device=rows.device) < counts[rows, None]).float()
                effects = embedding(index, self.prior.whiten).mul_(scale[rows, None])
                precision = (effects @ effects.mT).mul_(real[:, None]).mul_(real[:, :, None])
                precision.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(1 - real)
                factor = torch.linalg.cholesky_ex(precision).L
                root = torch.linalg.solve_triangular(factor, real.diag_embed(), upper=False)
                systems.append(_System(rows[:, None] * length + index, root))
        return systems

    def _solve(self, right: Tensor, half: bool = False) -> Tensor:
        """Multiply the missing cells by their covariance, or by a root of it."""
        if not self.systems:
            return torch.zeros_like(right)
        cells = torch.cat([system.cells.flatten() for system in self.systems])
        sides = right.flatten().index_select(0, cells)
        solved = []
        for (_, root), side in zip(
            self.systems, sides.split([s.cells.numel() for s in self.systems]), strict=True
        ):
            side = side.view(len(root), 1, -1)
            solved.append(((side if half else side @ root.mT) @ root).flatten())
        return right.new_zeros(right.numel()).index_add(0, cells, torch.cat(solved)).view_as(right)


def _apply(cells: Tensor, operator: Tensor) -> Tensor:
    return (cells.flatten(1) @ operator).view_as(cells)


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
