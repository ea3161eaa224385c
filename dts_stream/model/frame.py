"""Spans in the model's local units, with the straight line through their measurements."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dts_stream.model.prior.prior import Prior
from dts_stream.model.span import AHEAD, CORE

_QUIET = 0.02  # of the history's typical pace: the volatility of a span that does not move


@dataclass(frozen=True)
class Frame:
    """Tensors are (batch, channel, time). A value is `origin + unit * x` in the channel's units."""

    start: Tensor  # (batch,) the span's first step
    origin: Tensor  # (batch, channel, 1) float64, as is unit
    unit: Tensor
    observed: Tensor  # over the span, as are line, travel, before and after
    line: Tensor  # the measurements, joined by straight lines
    travel: Tensor  # the line's summed absolute change
    before: Tensor  # the index of the measurement at or before, or -1
    after: Tensor  # that of the measurement at or after, or the span's length
    core: Tensor  # `line` over the core
    seen: Tensor  # `observed` over the core, as 1 and 0
    volatility: Tensor  # (batch, channel, 1) mean absolute change per step
    spread: Tensor  # (batch, channel, 1) the network's unit
    centre: Tensor  # (batch, channel, 1) the history's median

    @classmethod
    def of(cls, values: Tensor, start: Tensor, prior: Prior, core_steps: int = CORE) -> "Frame":
        """`values` is (batch, channel, time) float64 with NaN for gaps, and under 256 steps."""
        span, past = values.shape[-1], values.shape[-1] - core_steps
        centre, scale, calm, busy, typical = (
            prior.each(field, len(values))
            for field in (prior.centre, prior.scale, prior.calm, prior.busy, prior.typical)
        )
        observed = ~values.isnan()
        time = torch.arange(span, dtype=torch.int16, device=values.device)
        before, after = _neighbours(observed)
        # Past its first and last measurements the line is level.
        left = before.maximum(after[..., :1].clamp(max=span - 1))
        right = after.minimum(left[..., -1:])
        along = (time - left).float() / (right - left).clamp_(min=1).float()
        left, right = left.long(), right.long()
        # Centred in float64, so that a high level costs no precision.
        origin = values.gather(-1, left[..., past + (core_steps - AHEAD) // 2, None])
        origin = origin.where(~origin.isnan(), centre)
        scaled = (values - origin).div_(scale).float().nan_to_num_(0)
        line = scaled.gather(-1, left).lerp_(scaled.gather(-1, right), along)
        travel = line.diff(prepend=line[..., :1]).abs_().cumsum_(-1)
        pace = travel[..., -1:] / (right[..., -1:] - left[..., :1]).clamp(min=1)
        # A channel busier or calmer than any in the history is rescaled into the range seen there.
        stretch = (pace / pace.clamp(calm, busy)).where(pace > 0, 1)
        volatility = pace / stretch + _QUIET * typical + 1e-12
        core, unit = line.div_(stretch)[..., past:].contiguous(), scale * stretch
        return cls(
            start=start,
            origin=origin,
            unit=unit,
            observed=observed,
            line=line,
            travel=travel.div_(stretch),
            before=before,
            after=after,
            core=core,
            seen=observed[..., past:].view(torch.uint8).float(),
            volatility=volatility,
            spread=volatility + (core.amax(-1, True) - core.amin(-1, True)) / 4,
            centre=((centre - origin) / unit).float().clamp_(-1e6, 1e6),
        )

    @property
    def past(self) -> int:
        """The steps before the core."""
        return self.line.shape[-1] - self.core.shape[-1]

    def to_local(self, values: Tensor) -> Tensor:
        return ((values - self.origin) / self.unit).float()

    def to_real(self, local: Tensor) -> Tensor:
        return torch.addcmul(self.origin, local.double(), self.unit)


def _neighbours(observed: Tensor) -> tuple[Tensor, Tensor]:
    """`before` and `after`, by running maxima over a doubling reach: quicker than `cummax`."""
    span = observed.shape[-1]
    count = torch.arange(1, span + 1, dtype=torch.uint8, device=observed.device)
    newest = torch.stack([observed, observed.flip(-1)]).view(torch.uint8) * count
    # With enough zeros before each row, all rows shift as one.
    reach = (1 << (span - 1).bit_length()) - 1
    flat = pad(newest, (reach, 0)).flatten()
    for doublings in range(reach.bit_length()):
        flat = flat[1 << doublings :].maximum(flat[: -(1 << doublings)])
    newest = pad(flat, (reach, 0)).view(*newest.shape[:-1], -1)[..., reach:]
    return newest[0].short() - 1, span - newest[1].flip(-1).short()
