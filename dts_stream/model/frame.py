"""Spans in the model's local units, with what can be read off them before any denoising."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

# A span is the past and the core. The core's first LIVE steps may have measurements: a lead, the
# window and a margin. Its last AHEAD steps never do, and hold the forecast.
PAST, LEAD, WINDOW, MARGIN, AHEAD = 144, 8, 32, 16, 16
LIVE = LEAD + WINDOW + MARGIN
CORE = LIVE + AHEAD
SPAN = PAST + CORE
DAY_MS = 86_400_000
WEEK_MS = 7 * DAY_MS
PROFILE_BINS = 10_080
CLOCK_FEATURES = 6


@dataclass(frozen=True)
class Frame:
    """Tensors are (batch, channel, time). A value is `origin + unit * x` in the channel's units."""

    origin: Tensor  # (batch, channel, 1) float64, as is unit
    unit: Tensor
    observed: Tensor  # over the span, as are line, travel, before and after
    line: Tensor  # the measurements, joined by straight lines
    travel: Tensor  # the line's summed absolute change
    before: Tensor  # the index of the measurement at or before, or -1
    after: Tensor  # that of the measurement at or after, or SPAN
    core: Tensor  # `line` over the core
    seen: Tensor  # `observed` over the core, as 1 and 0
    volatility: Tensor  # (batch, channel, 1) mean absolute change per step
    spread: Tensor  # (batch, channel, 1) the network's unit
    level: Tensor  # (batch, channel, 1) `origin` among the training values, in deviations
    echo: Tensor  # over the core: the mean of the span's earlier cycles
    profile: Tensor  # over the core: the training history's mean at this time of day and week
    steps: Tensor  # (batch, CORE)

    def to_local(self, values: Tensor) -> Tensor:
        return ((values - self.origin) / self.unit).float()

    def to_real(self, local: Tensor) -> Tensor:
        return torch.addcmul(self.origin, local.double(), self.unit)


class Framer(nn.Module):
    """Holds what training learned of a group's scales and calendar."""

    centre: Tensor
    scale: Tensor
    calm: Tensor
    busy: Tensor
    typical: Tensor
    profile: Tensor
    calendar: Tensor
    harmonics: Tensor

    def __init__(self, centre: list[float], scale: list[float], step_ms: int) -> None:
        super().__init__()
        count, self.step_ms = len(centre), step_ms
        for name, values in (("centre", centre), ("scale", scale)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64)[:, None], False)
        # The range of volatility that training saw, and its mean.
        self.register_buffer("calm", torch.zeros(count, 1))
        self.register_buffer("busy", torch.full((count, 1), torch.inf))
        self.register_buffer("typical", torch.zeros(count, 1))
        self.register_buffer("profile", torch.zeros(min(PROFILE_BINS, self.week_steps), count))
        self.register_buffer("calendar", torch.zeros(CLOCK_FEATURES))
        self.register_buffer("harmonics", torch.tensor([7.0, 14.0, 1.0]), False)  # of the week
        cycle = DAY_MS / step_ms if step_ms < DAY_MS else WEEK_MS / step_ms
        self.cycle = int(cycle) if cycle.is_integer() and 2 <= cycle <= PAST else 0

    @property
    def week_steps(self) -> int:
        return max(WEEK_MS // self.step_ms, 1)

    def week_bin(self, step: Tensor) -> Tensor:
        return step * self.step_ms % WEEK_MS * len(self.profile) // WEEK_MS

    def forward(self, values: Tensor, start: Tensor) -> Frame:
        """`values` is (batch, channel, SPAN) float64 with NaN for gaps; `start` its first step."""
        observed = ~values.isnan()
        time = torch.arange(SPAN, dtype=torch.int16, device=values.device)
        before, after = _neighbours(observed)
        # Past its first and last measurements the line is level.
        left = before.maximum(after[..., :1].clamp(max=SPAN - 1))
        right = after.minimum(left[..., -1:])
        along = (time - left).float() / (right - left).clamp_(min=1).float()
        left, right = left.long(), right.long()
        # Centred in float64, so that a high level costs no precision.
        origin = values.gather(-1, left[..., PAST + LIVE // 2, None])
        origin = origin.where(~origin.isnan(), self.centre)
        scaled = (values - origin).div_(self.scale).float().nan_to_num_(0)
        line = scaled.gather(-1, left).lerp_(scaled.gather(-1, right), along)
        travel = line.diff(prepend=line[..., :1]).abs_().cumsum_(-1)
        pace = travel[..., -1:] / (right[..., -1:] - left[..., :1]).clamp(min=1)
        # A channel busier or calmer than any in training is rescaled into the range seen there.
        stretch = (pace / pace.clamp(self.calm, self.busy)).where(pace > 0, 1)
        volatility = pace / stretch + 0.02 * self.typical + 1e-12
        core = line.div_(stretch)[..., PAST:].contiguous()
        steps = start[:, None] + time[PAST:]
        return Frame(
            origin=origin,
            unit=self.scale * stretch,
            observed=observed,
            line=line,
            travel=travel.div_(stretch),
            before=before,
            after=after,
            core=core,
            seen=observed[..., PAST:].view(torch.uint8).float(),
            volatility=volatility,
            spread=volatility + 0.25 * (core.amax(-1, True) - core.amin(-1, True)),
            level=((origin - self.centre) / self.scale).float(),
            echo=self._echo(line),
            profile=embedding(self.week_bin(steps), self.profile).mT.contiguous(),
            steps=steps,
        )

    def clock(self, steps: Tensor) -> Tensor:
        """CLOCK_FEATURES for each step."""
        week = (steps * self.step_ms % WEEK_MS / WEEK_MS)[..., None]
        angle = 2 * torch.pi * week * self.harmonics
        return torch.cat([angle.sin(), angle.cos()], -1) * self.calendar

    def _echo(self, line: Tensor) -> Tensor:
        if not self.cycle:
            return torch.zeros_like(line[..., PAST:])
        cycles = line[..., PAST % self.cycle : SPAN - self.cycle].unfold(-1, CORE, self.cycle)
        return cycles.mean(-2)


def _neighbours(observed: Tensor) -> tuple[Tensor, Tensor]:
    """`before` and `after`, by running maxima over a doubling reach: quicker than `cummax`."""
    count = torch.arange(1, SPAN + 1, dtype=torch.uint8, device=observed.device)
    newest = torch.stack([observed, observed.flip(-1)]).view(torch.uint8) * count
    for doublings in range((SPAN - 1).bit_length()):
        later = newest[..., 1 << doublings :]
        later.copy_(later.maximum(newest[..., : later.shape[-1]]))
    return newest[0].short() - 1, SPAN - newest[1].flip(-1).short()
