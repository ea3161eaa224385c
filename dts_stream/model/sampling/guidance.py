"""Reconstruction guidance: two rules that pull a prediction toward the measured values."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from dts_stream.model.prior.autoregression import Operators, by_channel, by_time
from dts_stream.model.products import transform
from dts_stream.model.sampling.diffusion import add_noise
from dts_stream.model.sampling.unknowns import Unknowns


class PriorGuidance:
    """The gradient of the reconstruction error, preconditioned by a Gaussian prior.

    With covariance S, precision Q and error e on the measured cells o, the correction
    S H' (H S H')^-1 e is e there, and -Q_mm^-1 Q_mo e on the missing cells m. Steps after a
    window's last measurement need no solve, because the prior runs forward in time. Tensors are
    (batch, channel, time) outside, and rows inside.
    """

    def __init__(
        self, prior: Operators, sigma: Tensor, observed: Tensor, most: int | None = None
    ) -> None:
        """`sigma` is the size of each cell's innovation. `observed` lacks the last steps.

        Given the `most` cells that any window lacks before its last measurement, no shape depends
        on the data.
        """
        self.channels, self.sigma, observed = sigma.shape[1], by_time(sigma), by_time(observed)
        place = torch.arange(self.sigma.shape[1], dtype=torch.float32, device=sigma.device)
        # No window ends before the cell `first`, and none has a measurement from `stop` on.
        self.stop = stop = observed.shape[1]
        ends = (observed.view(torch.uint8) * (place[:stop] // self.channels + 1)).amax(1)
        self.first = first = int(ends.min()) * self.channels if most is None else 0
        live = (ends[:, None] * self.channels - place).clamp_(0, 1)
        self.live, self.dead = live[:, :stop], 1 - live[:, first:]
        self.whiten = prior.whiten[:, :stop, :stop].contiguous()
        self.push = prior.whiten[:, :stop, first:].contiguous()
        self.colour = prior.colour[:, first:, first:].contiguous()
        self.weight = self.live / self.sigma[:, :stop].square()
        missing = self.live - observed.view(torch.uint8)
        self.unknowns = Unknowns(missing, prior.whiten, self.weight, self.channels, most)

    def guide(self, prediction: Tensor, start: Tensor) -> Tensor:
        """The correction. `start` holds the measurements, and any guess between."""
        error = self._rows(start - prediction)
        if torch.is_grad_enabled():
            # From the solution a further step is zero, but has the solution's gradient in sigma.
            with torch.no_grad():
                step = self._newton_step(error)
            error = error - step
        return self._run_on(error - self._newton_step(error))

    @torch.no_grad()
    def deviation(self) -> Tensor:
        """Each missing cell's posterior deviation, nearly: a last gap's ignores earlier gaps."""
        shocks = self.sigma[:, self.first :].square() * self.dead
        variance = pad(transform(shocks, self.colour.square()), (self.first, 0))
        variance[:, : self.stop] += self.unknowns.variance()
        return by_channel(variance.sqrt_(), self.channels)

    @torch.no_grad()
    def left_out_error(self, departure: Tensor) -> Tensor:
        """Each cell of a departure from the prior's mean, less what all the others imply of it."""
        precision = transform(self.weight, self.whiten.square().mT) + 1e-30
        return by_channel(self._gradient(self._rows(departure)) / precision, self.channels)

    @torch.no_grad()
    def noise(self, white: Tensor) -> Tensor:
        """A draw from the prior given the measurements, less its mean: zero where measured."""
        white = by_time(white)
        inner = self.unknowns.solve(white[:, : self.stop], half=True)
        return self._run_on(inner, (white * self.sigma)[:, self.first :])

    def _rows(self, cells: Tensor) -> Tensor:
        return by_time(cells[..., : self.stop // self.channels])

    def _run_on(self, departure: Tensor, shocks: Tensor | float = 0) -> Tensor:
        """Carry a departure from the prior's mean on past the last measurement."""
        departure = departure * self.live
        carried = transform((shocks - transform(departure, self.push)) * self.dead, self.colour)
        whole = pad(departure, (0, self.sigma.shape[1] - self.stop))
        whole[:, self.first :] += carried
        return by_channel(whole, self.channels)

    def _gradient(self, departure: Tensor) -> Tensor:
        return transform(transform(departure, self.whiten) * self.weight, self.whiten.mT)

    def _newton_step(self, error: Tensor) -> Tensor:
        if not self.unknowns:
            return torch.zeros_like(error)
        return self.unknowns.solve(self._gradient(error))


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
