"""The nowcaster's examples and loss, which pretraining and fine-tuning share."""

from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.frame import Frame
from dts_stream.model.group import Group
from dts_stream.model.live.cases import Cases
from dts_stream.model.live.evidence import Evidence
from dts_stream.model.live.network import Nowcast
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.span import AHEAD, HISTORY, SHORT_CORE
from dts_stream.model.training.masks import Pattern
from dts_stream.model.training.objective import pace_of

LENGTH = HISTORY + AHEAD
# Each pattern's share of the spans, and of the loss. Every span has a forecast too.
_SPANS = {Pattern.SCATTER: 0.42, Pattern.OUTAGE: 0.42, Pattern.BLACKOUT: 0.16}
_LOSS = {Pattern.SCATTER: 0.24, Pattern.OUTAGE: 0.24, Pattern.BLACKOUT: 0.2, Pattern.FORECAST: 0.32}
_MEASURED_CASES = 0.15  # the share of the channels measured now whose forecast is learned
_RELATIVE = 0.25  # how far the weights lie from plain absolute error toward relative error


class Examples(NamedTuple):
    """A row for each case. The first four are its `Evidence`. The unit is its channel's pace."""

    inputs: Tensor
    curves: Tensor
    anchors: Tensor
    unit: Tensor
    truth: Tensor  # (case, TARGETS) as a departure from the last measurement
    weight: Tensor  # (case, TARGETS) in the loss; zero where the truth is unknown, or measured
    waves: Tensor
    channel: Tensor
    step: Tensor

    @property
    def evidence(self) -> Evidence:
        return Evidence(*self[:4])

    def take(self, rows: Tensor) -> "Examples":
        return Examples(*(field.index_select(0, rows) for field in self))


def cut(generator: torch.Generator, count: int, channels: int) -> tuple[Tensor, Tensor]:
    """Gaps that are open at the newest step, (batch, channel, LENGTH), and each span's pattern."""
    device = generator.device
    age = HISTORY - 1 - torch.arange(LENGTH, device=device)

    def uniform(low: float = 0, high: float = 1, rows: int = 1, steps: int = 1) -> Tensor:
        drawn = torch.rand(count, rows, steps, generator=generator, device=device)
        return low + (high - low) * drawn

    def runs(rows: int, longest: Tensor) -> Tensor:
        """Earlier gaps: at most one in each row."""
        half, middle = 1 + uniform(rows=rows) * longest / 2, uniform(0, 1.5 * HISTORY, rows)
        return (age - middle).abs() < half

    def silent(rows: int, longest: Tensor) -> Tensor:
        """The newest step lies anywhere in a gap, so short silences are the most common."""
        return age < 1 + (1 - uniform(rows=rows).sqrt()) * longest

    def some(share: Tensor) -> Tensor:
        lots = uniform(rows=channels)
        return (lots < share) | (lots == lots.amin(1, True))

    shares = torch.tensor([*_SPANS.values()], device=device).cumsum(0)[:-1]
    pattern = torch.tensor([*_SPANS], device=device)[torch.bucketize(uniform(), shares)]
    longest = 28 + 100 * uniform().square() * (uniform() < 0.25)
    rate = uniform(0.02, 0.25).where(uniform() < 0.85, uniform(0.25, 0.6))
    rate = rate.where(pattern == Pattern.SCATTER, uniform(0, 0.2) * (uniform() < 0.2))
    gaps = {
        Pattern.SCATTER: (age == 0) & some(uniform(0, 0.6).square()),
        Pattern.OUTAGE: runs(channels, longest)
        | runs(channels, longest)
        | silent(channels, longest) & some(uniform(0.05, 0.45)),
        Pattern.BLACKOUT: runs(1, longest / 2) | runs(1, longest / 2) | silent(1, longest / 2),
    }
    hidden = (uniform(rows=channels, steps=LENGTH) < rate) | (age < 0)
    for kind, own in gaps.items():
        hidden |= own & (pattern == kind)
    # Some series are young, and some lack a channel throughout.
    hidden |= (age > uniform().square() * HISTORY) & (uniform() < 0.08)
    return hidden | (uniform(rows=channels) < 0.01), pattern[:, 0, 0]


@torch.no_grad()
def examples(
    volatility: Volatility,
    group: Group,
    values: Tensor,
    start: Tensor,
    generator: torch.Generator,
    usable: Tensor | None = None,
) -> Examples:
    """From whole spans (batch, channel, LENGTH). `usable` (batch, TARGETS) are those to score."""
    batch, channels, _ = values.shape
    hidden, pattern = cut(generator, batch, channels)
    frame = Frame.of(values.masked_fill(hidden, torch.nan), start, group.prior, SHORT_CORE)
    truth = frame.to_local(values[..., HISTORY - 1 :]) - frame.line[..., -1:]
    if usable is not None:
        truth.masked_fill_(~usable[:, None], torch.nan)
    measured = frame.observed[..., HISTORY - 1]
    truth[..., 0].masked_fill_(measured, torch.nan)
    lots = torch.rand(batch, channels, generator=generator, device=values.device)
    chosen = (~measured | (lots < _MEASURED_CASES)) & (frame.before[..., -1] >= 0)
    index = chosen.flatten().nonzero()[:, 0]
    evidence, waves, channel, failed = Cases.of(frame, group, volatility, index)
    pace = pace_of(frame, group.prior).flatten()[index, None]
    truth, unit = truth.flatten(0, 1)[index] / pace, evidence.unit / pace
    kind = torch.full_like(truth, Pattern.FORECAST, dtype=torch.long)
    kind[:, 0] = pattern[index // channels]
    # As in a fill's loss, each pattern has its share, and no weight depends on the truth.
    size = unit + 0.1
    weight = (size**-_RELATIVE).where(truth.isfinite() & ~failed[:, None], 0)
    total = weight.new_zeros(len(Pattern)).index_add_(0, kind.flatten(), (weight * size).flatten())
    shares = weight.new_tensor([_LOSS.get(kind, 0) for kind in Pattern])
    weight *= (shares * len(index) / total.clamp(min=1))[kind]
    fields = *evidence[:2], evidence.anchors / pace, unit, truth.where(weight > 0, 0), weight
    return Examples(*fields, waves, channel, start[index // channels])


def loss(nowcast: Nowcast, truth: Tensor, weight: Tensor) -> Tensor:
    """Absolute error of the median, and the pinball loss of the interval about it."""
    error = truth - nowcast.median.detach()
    beyond = torch.stack([-error, error]) - nowcast.reach
    cost = (nowcast.median - truth).abs() + (beyond.relu() - 0.05 * beyond).sum(0)
    return (cost * weight).sum() / len(truth)
