"""A group's statistics on a device, with the matrices that follow from them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dts_stream.model.prior import autoregression, seasons
from dts_stream.model.prior.autoregression import Operators, by_channel, by_time
from dts_stream.model.prior.statistics import Statistics
from dts_stream.model.span import CORE, PAST
from dts_stream.model.tensors import transform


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
    correlation: Tensor  # (prior, channel, channel) of the changes that the past cannot foretell
    waves: Tensor
    lag: Tensor

    def __init__(self, fitted: Sequence[Statistics]) -> None:
        super().__init__()
        for name, tensors in zip(Statistics._fields, zip(*fitted, strict=True), strict=True):
            self.register_buffer(name, torch.stack(tensors))
        self.harmonics: Tensor
        self.register_buffer("harmonics", torch.tensor(seasons.HARMONICS), persistent=False)

    def prepare(self) -> None:
        mix = self.taps[..., 0].double().inverse()
        mix = mix / mix.norm(dim=-1, keepdim=True)
        derived = autoregression.unroll(self.taps, CORE)._asdict() | {
            "correlation": (mix @ mix.mT).float(),
            "waves": seasons.waves(self.step_ms),
            "lag": torch.stack([seasons.seasonal_lag(ms) for ms in self.step_ms.tolist()]),
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor.to(self.taps.device), persistent=False)

    @property
    def operators(self) -> Operators:
        return Operators(self.whiten, self.colour, self.ahead)

    def each(self, field: Tensor, batch: int) -> Tensor:
        """One of the buffers, for each span of a batch."""
        return field[:, None].expand(-1, batch // len(field), *field.shape[1:]).flatten(0, 1)

    def forecast(self, line: Tensor) -> Tensor:
        """The mean over the core, given the line before it."""
        last = line[..., PAST - 1 : PAST]
        past = by_time(line[..., PAST - autoregression.LAGS - 1 : PAST] - last)
        return by_channel(transform(past, self.ahead), line.shape[1]).add_(last)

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
