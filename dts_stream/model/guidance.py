"""Reconstruction guidance: two rules that pull a prediction toward the measured values."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import embedding, pad

from dts_stream.model.diffusion import add_noise
from dts_stream.model.prior import Operators, by_channel, by_time

_JITTER = 1e-5  # keeps the factorisation of a very smooth prior sound in float32
_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 28}  # of one batched product
_UNKNOWNS_A_SLAB = 20


class _System(NamedTuple):
    cells: Tensor  # (window, unknown), as positions in the flattened rows
    root: Tensor  # (window, unknown, unknown): R with R'R the covariance; zero for padding


class PriorGuidance:
    """The gradient of the reconstruction error, preconditioned by a Gaussian prior.

    With covariance S, precision Q and error e on the measured cells o, the correction
    S H' (H S H')^-1 e is e there, and -Q_mm^-1 Q_mo e on the missing cells m. Each window is
    factorised once, for all steps. Steps after its last measurement need no solve, because the
    prior runs forward in time. Tensors are (batch, channel, time) outside, and rows inside.
    """

    def __init__(self, prior: Operators, sigma: Tensor, observed: Tensor) -> None:
        """`sigma` is the size of each cell's innovation."""
        self.channels, self.sigma, observed = sigma.shape[1], by_time(sigma), by_time(observed)
        place = torch.arange(observed.shape[1], dtype=torch.float32, device=sigma.device)
        reach = (observed.view(torch.uint8) * (place // self.channels + 1)).amax(1) * self.channels
        self.live = (reach[:, None] - place).clamp_(0, 1)
        # No window ends before the cell `first`, and none has a measurement from `stop` on.
        self.first, self.stop = first, stop = torch.stack(reach.aminmax()).long().tolist()
        self.whiten, self.dead = prior.whiten[:stop, :stop], 1 - self.live[:, first:]
        self.push, self.colour = prior.whiten[:stop, first:], prior.colour[first:, first:]
        self.weight = self.live[:, :stop] / self.sigma[:, :stop].square()
        self.systems = self._factorise(self.live[:, :stop] - observed[:, :stop].view(torch.uint8))

    def guide(self, prediction: Tensor, start: Tensor) -> Tensor:
        """The correction. `start` holds the measurements, and any guess between."""
        error = by_time((start - prediction)[..., : self.stop // self.channels])
        if torch.is_grad_enabled():
            # From the solution a further step is zero, but has the solution's gradient in sigma.
            with torch.no_grad():
                step = self._step(error)
            error = error - step
        return self._run_on(error - self._step(error))

    @torch.no_grad()
    def deviation(self) -> Tensor:
        """Each missing cell's standard deviation, nearly: a last gap's ignores earlier gaps."""
        shocks = self.sigma[:, self.first :].square() * self.dead
        variance = pad(shocks @ self.colour.square(), (self.first, 0))
        variance[:, : self.stop] += self._spread([root.square().sum(1) for _, root in self.systems])
        return by_channel(variance.sqrt_(), self.channels)

    @torch.no_grad()
    def noise(self, white: Tensor) -> Tensor:
        """A draw from the prior given the measurements, less its mean: zero where measured."""
        white = by_time(white)
        inner = self._solve(white[:, : self.stop], half=True)
        return self._run_on(inner, (white * self.sigma)[:, self.first :])

    def _run_on(self, departure: Tensor, shocks: Tensor | float = 0) -> Tensor:
        """Carry a departure from the prior's mean on past the last measurement."""
        departure = departure * self.live[:, : self.stop]
        carried = (shocks - departure @ self.push) * self.dead @ self.colour
        whole = pad(departure, (0, self.live.shape[1] - self.stop)) + pad(carried, (self.first, 0))
        return by_channel(whole, self.channels)

    def _step(self, error: Tensor) -> Tensor:
        """Newton's step on the missing cells."""
        if not self.systems:
            return torch.zeros_like(error)
        return self._solve(error @ self.whiten * self.weight @ self.whiten.T)

    @torch.no_grad()
    def _factorise(self, missing: Tensor) -> list[_System]:
        """Windows with about as many unknowns share a batched factorisation."""
        length, device = self.stop, missing.device
        rank = missing.cumsum(1).long()
        counts = missing.sum(1).long()
        # Each window's missing cells in order, and then its first cell as padding.
        ranked = rank.new_zeros(len(rank), length + 1)
        ranked.scatter_(
            1, rank * missing.long(), torch.arange(length, device=device).expand_as(rank)
        )
        grain = 2 ** counts.clamp(min=32).log2().floor().long() // 4
        sizes = ((counts + grain - 1) // grain * grain).clamp(max=length)
        scale, systems = self.weight.sqrt(), []
        for size in sizes[sizes > 0].unique().tolist():
            slabs = max(size // _UNKNOWNS_A_SLAB, 1)
            most = max(_ELEMENTS[device.type] * slabs // (size * length), 1)
            for rows in (sizes == size).nonzero()[:, 0].split(most):
                index = ranked[rows, 1 : size + 1]
                real = (torch.arange(size, device=device) < counts[rows, None]).float()
                precision = self._precision(index, scale[rows], rank[rows], slabs)
                precision.mul_(real[:, None]).mul_(real[:, :, None])
                precision.diagonal(dim1=1, dim2=2).mul_(1 + _JITTER).add_(1 - real)
                factor = torch.linalg.cholesky_ex(precision).L
                root = solve_triangular(factor, real.diag_embed(), upper=False, left=False)
                systems.append(_System(rows[:, None] * length + index, root))
        return systems

    def _precision(self, index: Tensor, scale: Tensor, rank: Tensor, slabs: int) -> Tensor:
        """Summed over slabs of time, since no cell bears on the innovations before it."""
        span = -(-self.stop // self.channels // slabs) * self.channels
        edges = [*range(0, self.stop, span), self.stop]
        counts = rank[:, [edge - 1 for edge in edges[1:]]].amax(0).tolist()
        precision = scale.new_zeros(*index.shape, index.shape[1])
        for (first, stop), count in zip(pairwise(edges), counts, strict=True):
            effects = embedding(index[:, :count], self.whiten[:, first:stop])
            effects *= scale[:, None, first:stop]
            precision[:, :count, :count] += effects @ effects.mT
        return precision

    def _solve(self, right: Tensor, half: bool = False) -> Tensor:
        """Multiply the missing cells by their covariance, or by a root of it."""
        right, solved = right.flatten(), []
        for cells, root in self.systems:
            side = right.index_select(0, cells.flatten()).view(len(root), 1, -1)
            solved.append((side if half else side @ root.mT) @ root)
        return self._spread(solved)

    def _spread(self, unknowns: list[Tensor]) -> Tensor:
        """Each system's values for its unknowns, as rows that are zero elsewhere."""
        rows = self.live.new_zeros(self.weight.numel())
        if unknowns:
            cells = torch.cat([system.cells.flatten() for system in self.systems])
            rows.index_add_(0, cells, torch.cat([values.flatten() for values in unknowns]))
        return rows.view_as(self.weight)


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
