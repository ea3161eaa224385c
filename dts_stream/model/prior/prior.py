"""A group's statistics on a device, with the matrices that follow from them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dts_stream.model.prior import autoregression, seasons
from dts_stream.model.prior.autoregression import Operators, by_channel, by_time
from dts_stream.model.prior.statistics import Statistics
from dts_stream.model.products import transform
from dts_stream.model.span import CORE, SHORT_CORE


class Prior(nn.Module):
    """One prior, or several of as many channels, which share a batch evenly and in order.

    Each field of `Statistics` is a buffer, with the priors along a first axis.
    """

    step_ms: Tensor
    centre: Tensor
    scale: Tensor
    calm: Tensor
    busy: Tensor
    typical: Tensor
    anchored: Tensor
    profile: Tensor
    taps: Tensor
    levels: Tensor
    rows: Tensor
    # Derived by `prepare`, and too large to store.
    whiten: Tensor
    colour: Tensor
    ahead: Tensor
    short_whiten: Tensor  # a corner of `whiten`, kept whole since its rows are gathered
    correlation: Tensor  # (prior, channel, channel) of the changes that the past cannot foretell
    waves: Tensor
    lag: Tensor

    def __init__(self, fitted: Sequence[Statistics]) -> None:
        super().__init__()
        for name, tensors in zip(Statistics._fields, zip(*fitted, strict=True), strict=True):
            self.register_buffer(name, torch.stack(tensors))
        self.harmonics: Tensor
        self.register_buffer("harmonics", torch.tensor(seasons.HARMONICS), persistent=False)

    def prepare(self, steps: int = CORE) -> None:
        """For cores of up to so many steps."""
        operators, short = autoregression.unroll(self.taps, steps), SHORT_CORE * self.taps.shape[1]
        mix = self.taps[..., 0].double().inverse()
        mix = mix / mix.norm(dim=-1, keepdim=True)
        derived = operators._asdict() | {
            "short_whiten": operators.whiten[:, :short, :short].contiguous(),
            "correlation": (mix @ mix.mT).float(),
            "waves": seasons.waves(self.step_ms),
            "lag": torch.stack([seasons.seasonal_lag(ms) for ms in self.step_ms.tolist()]),
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor.to(self.taps.device), persistent=False)

    def operators(self, steps: int = CORE) -> Operators:
        """Over a core of so many steps."""
        cells = steps * self.taps.shape[1]
        whiten = self.short_whiten if steps == SHORT_CORE else self.whiten
        square = whiten[:, :cells, :cells], self.colour[:, :cells, :cells]
        return Operators(*square, self.ahead[..., :cells])

    def each(self, field: Tensor, batch: int) -> Tensor:
        """One of the buffers, for each span of a batch."""
        return field[:, None].expand(-1, batch // len(field), *field.shape[1:]).flatten(0, 1)

    def forecast(self, before: Tensor, steps: int) -> Tensor:
        """The mean over a core of so many steps, given the line before it."""
        last = before[..., -1:]
        past = by_time(before[..., -autoregression.LAGS - 1 :] - last)
        return by_channel(transform(past, self.operators(steps).ahead), before.shape[1]).add_(last)

    def innovations(self, departure: Tensor) -> Tensor:
        """Those of a departure from that mean, over the core's first steps."""
        rows = by_time(departure)
        whiten = self.whiten[:, : rows.shape[1], : rows.shape[1]]
        return by_channel(transform(rows, whiten), departure.shape[1])

    def week_angle(self, step: Tensor) -> Tensor:
        """Where in the week these steps (batch, ...) lie."""
        return seasons.week_angle(step, self.each(self.step_ms, len(step))[:, None])

    def usual(self, first: Tensor) -> Tensor:
        """The history's mean profile over the cores that begin at the steps `first`."""
        angle = (self.week_angle(first[:, None]) * self.harmonics)[:, None]
        cos, sin = angle.cos(), angle.sin()
        real, imaginary = self.each(self.profile, len(first)).unbind(-1)
        turned = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
        return transform(turned, self.waves)
