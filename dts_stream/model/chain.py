"""One batch of one group on its way through the sampler."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from dts_stream.model.estimate import Z90
from dts_stream.model.frame import Frame
from dts_stream.model.group import Group
from dts_stream.model.network.cells import describe
from dts_stream.model.network.conditioning import condition
from dts_stream.model.network.denoiser import Denoiser, Prediction
from dts_stream.model.network.head import Quantiles
from dts_stream.model.network.posterior import posterior
from dts_stream.model.sampling import diffusion
from dts_stream.model.tensors import pick

Noise = Callable[[], Tensor]
_Z50 = 0.6745  # a Gaussian's 75% quantile


class Capacity(NamedTuple):
    """Bounds on a batch, with which no shape depends on its data and the host never waits."""

    unknowns: int  # cells that any one span lacks before its last measurement
    cells: int  # to estimate, in the whole batch


class Chain:
    """Making one takes the first step, from pure noise. That is the whole of a default fill.

    The diffusion's variable is each wanted cell's departure from that first median, in units of
    its first spread. Its noise is the prior's, so it is tied across steps and channels.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        group: Group,
        frame: Frame,
        wanted: Tensor,
        capacity: Capacity | None = None,
    ) -> None:
        prior, (unknowns, cells) = group.prior, capacity or (None, None)
        self.channels = group.channels
        self.guidance, forecast, mean, settled = posterior(
            frame, prior, denoiser.volatility, group.adapter.volatility, unknowns
        )
        given = replace(condition(frame, prior, self.guidance, forecast, mean), mean=mean)
        self.denoiser, self.cells = denoiser, describe(given, wanted & ~settled, cells)
        self.encoding = denoiser.encode(given, self.cells, prior, group.adapter)
        self.first: Prediction = denoiser(self.encoding, self.guidance, mean.new_ones(1), None)

    @property
    def centre(self) -> Tensor:
        return self.first.quantiles.median.detach()

    @property
    def spread(self) -> Tensor:
        return self.first.quantiles.reach.detach().mean(0) / Z90

    def noise(self, white: Tensor) -> Tensor:
        """For each cell, with variance 1, from white noise over the core."""
        index, deviation = self.cells.index, self.encoding.given.deviation
        return pick(self.guidance.noise(white), index) / (pick(deviation, index) + 1e-30)

    def denoise(self, state: Tensor, level: Tensor) -> Quantiles:
        """Of the clean cells, given their noisy `state`. `level` is (1,) or (batch,).

        Were the cells Gaussian, this would be exact with a network that ignored the state. So the
        network learns only how they are not.
        """
        share = diffusion.signal_share(level)
        if len(level) > 1:
            share = share[self.cells.row // self.encoding.given.mean.shape[1]]
        expected, left = share.sqrt() * state, (1 - share).sqrt()
        median, reach, inner = self.denoiser(
            self.encoding, self.guidance, level, expected
        ).quantiles
        median = self.centre + self.spread * expected + left * (median - self.centre)
        return Quantiles(median, left * reach, inner)

    def sample(self, levels: tuple[float, ...], white: Noise) -> Tensor:
        """One joint draw of the cells, as departures from the line. `white` has every channel.

        Each step draws its clean cells from the predicted quantiles. Taking their median, as a
        sampler of hundreds of steps may, would lose variance in so few.
        """

        def predict(state: Tensor, level: Tensor) -> Tensor:
            drawn = _draw(self.denoise(state, level), noise())
            return (drawn - self.centre) / self.spread

        def noise() -> Tensor:
            return self.noise(white()[:, self.channels])

        return self.centre + self.spread * diffusion.sample(predict, noise(), levels, noise)


def _draw(quantiles: Quantiles, gaussian: Tensor) -> Tensor:
    """The quantile at each Gaussian's rank, by straight lines between the five that are known."""
    reach, inner = (pair[0].where(gaussian < 0, pair[1]) for pair in quantiles[1:])
    size = gaussian.abs()
    share = inner * (size / _Z50).clamp(max=1) + (1 - inner) * (size - _Z50).relu() / (Z90 - _Z50)
    return quantiles.median + gaussian.sign() * reach * share
