"""What the residual head knows about each missing cell that it must estimate."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dts_stream.model.frame import CORE, LIVE, PAST, SPAN, Frame

MOVES = 11
MARKS = 5
FACTS = 27
# Gaps are classed by how far a cell is from a measurement, and by whether one follows it.
_DISTANCES = (1, 2, 4, 8, 16)
CLASSES = 2 * (len(_DISTANCES) + 1)


@dataclass(frozen=True)
class Cells:
    """Cells lie along the last axis, where arithmetic is quickest."""

    index: Tensor  # position in the flattened (batch, channel, CORE)
    row: Tensor  # position in the flattened (batch, channel)
    moves: Tensor  # (MOVES, cell) ways to depart from the straight line
    facts: Tensor  # (FACTS, cell)
    marks: Tensor  # (MARKS, cell) levels that the truth may well reach, from the straight line
    unit: Tensor  # the volatility around the gap
    gap_class: Tensor
    stuck: Tensor  # in a gap of a channel that has not moved in the whole span


def pick(signal: Tensor, index: Tensor) -> Tensor:
    """`signal.take(index)`, three times as fast."""
    return signal.flatten().index_select(0, index.flatten()).view(index.shape)


def describe(frame: Frame, wanted: Tensor, deviation: Tensor, kin: Tensor) -> Cells:
    """`wanted` (batch, channel, CORE) marks missing cells.

    `deviation` is the prior's doubt of each, and `kin` weighs the ties between channels.
    """
    row, time = wanted.flatten(0, 1).nonzero().T.contiguous()
    index, first, time = row * CORE + time, row * SPAN, time + PAST
    before, after = (pick(end, first + time) for end in (frame.before, frame.after))
    opened, closed = (before >= 0).float(), (after < SPAN).float()
    since, until = (time - before).float(), (after - time).float()
    along = closed * (1 - opened * until / (since + until))
    ends = torch.stack([before, after]).clamp_(0, SPAN - 1)
    outward = torch.arange(25, device=row.device, dtype=ends.dtype)[:, None, None]
    outward = torch.cat([-outward, outward], 1)

    def beside(signal: Tensor, steps: Tensor) -> Tensor:
        """The signal at so many steps outward from each end of the gap: (step, end, cell)."""
        return pick(signal, (ends + steps).clamp_(0, SPAN - 1).int() + first.int())

    def bulge(signal: Tensor) -> Tensor:
        """How far a signal over the core departs from its own straight line across the gap."""
        early, late = pick(signal, row * CORE + (ends - PAST).clamp_(min=0))
        return pick(signal, index) - early.lerp(late, along)

    line, sides = pick(frame.core, index), beside(frame.line, outward[:8])
    volatility, spread, mean, low, high, share, *habits = (
        pick(trait, row) for trait in _traits(frame)
    )
    reach = 1 / (opened / since + closed / until).clamp_(min=1 / SPAN)
    means = torch.stack([sides[1], sides[1:4].mean(0), sides[1:].mean(0)])
    leads = (sides[0] - means) * torch.stack([1 - along, along])
    jump = sides[0, 1] - sides[0, 0]
    marks = torch.stack([*sides[0], line, low, high]) - line
    others = [jump, mean - line, marks[3], bulge(frame.echo), bulge(frame.profile)]

    travel, root = beside(frame.travel, outward[[0, 6, 24]]), reach.sqrt()
    walked = ((travel[1:] - travel[0]).abs_() / outward[[6, 24], 1:]).flatten(0, 1)
    stride = (walked.mean(0) + jump.abs() / (since + until) / 2 + 0.1 * volatility) * root
    doubt = (pick(deviation, index) / stride).clamp_(0.01, 10)

    stir = frame.travel[..., PAST - 1 :].diff() / frame.volatility
    stir = (stir + pad(stir[..., 1:], (0, 1)) + 1).log_()
    sizes = [
        since,
        (until - 1) * closed + 1,
        reach,
        stride / volatility,
        doubt * stride / volatility,
    ]
    sizes += [doubt.square(), *(walked * (root / stride) + 0.02)]
    facts = [
        opened,
        closed,
        along,
        1 / since,
        closed / until,
        (line / spread).clamp_(-4, 4) / 2,
        pick(kin @ frame.seen, index),
        pick(kin @ stir, index),
        pick(frame.seen.mean(1, keepdim=True).expand_as(stir), index),
        share,
        *habits,
    ]
    distance = since.minimum(until + SPAN * (1 - closed))
    return Cells(
        index,
        row,
        torch.cat([leads.flatten(0, 1), torch.stack(others)]),
        torch.cat([torch.stack(facts), torch.stack(sizes).log_().div_(2)]),
        marks,
        stride * doubt.sqrt(),
        torch.bucketize(distance, distance.new_tensor(_DISTANCES)) * 2 + (after == SPAN),
        (low == high) & (after < SPAN),
    )


def _traits(frame: Frame) -> list[Tensor]:
    """For each channel of each span: its sizes, its smoothness, and how it follows its cycles."""
    line, seen = frame.core[..., :LIVE], frame.seen[..., :LIVE]
    traits = [frame.volatility, frame.spread, frame.line[..., : PAST + LIVE].mean(-1)]
    traits += [frame.line.amin(-1), frame.line.amax(-1), seen.mean(-1)]
    sizes = [(line[..., lag:] - line[..., :-lag]).abs_().mean(-1) for lag in (1, 3, 12)]
    logs = (torch.stack(sizes) + 1e-12).log_()
    traits += [*(logs.diff(dim=0) - 0.5)]
    traits.append((logs[0] - frame.volatility[..., 0].log()).clamp_(min=-5) / 2)
    signals = torch.stack([frame.core, frame.echo, frame.profile])
    changes = (signals[..., 4:LIVE] - signals[..., : LIVE - 4]).mul_(seen[..., 4:] * seen[..., :-4])
    norms = changes.square().sum(-1).sqrt_() + 1e-12
    size, others = norms[0], norms[1:]
    traits += [*((changes[0] * changes[1:]).sum(-1) / size / others)]
    return [*traits, *((size - others) / (size + others))]
