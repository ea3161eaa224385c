"""What the residual head knows about each missing cell that it must estimate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dts_stream.model.frame import CORE, PAST, SPAN, Frame

MOVES = 11
MARKS = 5
FACTS = 27
# Gaps are classed by how far a cell is from a measurement, and by whether one follows it.
_DISTANCES = (1, 2, 4, 8, 16)
CLASSES = 2 * (len(_DISTANCES) + 1)


@dataclass(frozen=True)
class Cells:
    """Each tensor has a row for each cell."""

    index: Tensor  # position in the flattened (batch, channel, CORE)
    moves: Tensor  # (cell, MOVES) ways to depart from the straight line
    facts: Tensor  # (cell, FACTS)
    marks: Tensor  # (cell, MARKS) levels that the truth may well reach, from the straight line
    unit: Tensor  # the volatility around the gap
    gap_class: Tensor


def describe(frame: Frame, wanted: Tensor, deviation: Tensor, kin: Tensor) -> Cells:
    """`wanted` (batch, channel, CORE) marks missing cells.

    `deviation` is the prior's doubt of each, and `kin` weighs the ties between channels.
    """
    index = wanted.flatten().nonzero()[:, 0]
    row, time = index // CORE, index % CORE + PAST
    before, after = frame.before.take(index), frame.after.take(index)
    opened, closed = before >= 0, after < SPAN
    since, until = (time - before).float(), (after - time).float()
    along = torch.where(closed, (since / (since + until)).where(opened, 1), 0)
    left, right = before.clamp(min=0), after.clamp(max=SPAN - 1)

    def beside(signal: Tensor, *steps: int) -> tuple[Tensor, Tensor]:
        """The signal at so many steps outward from each end of the gap."""
        out = index.new_tensor(steps)
        places = ((left[:, None] - out).clamp(min=0), (right[:, None] + out).clamp(max=SPAN - 1))
        first, second = (signal.take(row[:, None] * SPAN + place) for place in places)
        return first, second

    def bulge(signal: Tensor) -> Tensor:
        """How far a signal over the core departs from its own straight line across the gap."""
        ends = (signal.take(row * CORE + (end - PAST).clamp(min=0)) for end in (left, right))
        return signal.take(index) - torch.lerp(next(ends), next(ends), along)

    line = frame.line.take(row * SPAN + time)
    early, late = beside(frame.line, 0, 1, 2, 3, 4, 5, 6, 7)
    reach = 1 / (opened / since + closed / until).clamp(min=1 / SPAN)
    lean = torch.stack([1 - along, along], 1)
    slopes = torch.stack([side[:, 0] - side[:, 1] for side in (early, late)], 1)
    near, far = (
        torch.stack([side[:, 0] - side[:, 1:count].mean(1) for side in (early, late)], 1)
        for count in (4, 8)
    )
    others = [
        late[:, 0] - early[:, 0],
        frame.line.mean(-1).take(row) - line,
        frame.line.amin(-1).take(row) - line,
        bulge(frame.echo),
        bulge(frame.profile),
    ]
    moves = torch.cat([slopes * lean, near * lean, far * lean, torch.stack(others, 1)], 1)

    levels = [
        early[:, 0],
        late[:, 0],
        line,
        frame.line.amin(-1).take(row),
        frame.line.amax(-1).take(row),
    ]
    marks = torch.stack(levels, 1) - line[:, None]

    volatility = frame.volatility.take(row)
    behind, ahead = beside(frame.travel, 0, 6, 24)
    walked = torch.cat([behind[:, :1] - behind[:, 1:], ahead[:, 1:] - ahead[:, :1]], 1)
    walked = walked.clamp(min=0) / walked.new_tensor([6, 24, 6, 24])
    across = others[0].abs() / (since + until)
    stride = (walked.mean(1) + across / 2 + 0.1 * volatility) * reach.sqrt()
    doubt = (deviation.take(index) / stride).clamp(0.01, 10)
    unit = stride * doubt.sqrt()

    seen = frame.observed[..., PAST:].float()
    stir = frame.travel[..., PAST - 1 :].diff() / frame.volatility
    stir = (stir + torch.nn.functional.pad(stir[..., 1:], (0, 1))).log1p()
    facts = [
        opened.float(),
        closed.float(),
        along,
        since.log() / 2,
        until.log() * closed / 2,
        reach.log() / 2,
        1 / since,
        closed / until,
        (stride / volatility).log() / 2,
        doubt.log(),
        (doubt * stride / volatility).log() / 2,
        (line / frame.spread.take(row)).clamp(-4, 4) / 2,
        (kin @ seen).take(index),
        (kin @ stir).take(index),
        seen.mean(1).take(row // seen.shape[1] * CORE + time - PAST),
        seen.mean(-1).take(row),
    ]
    activity = (walked * (reach.sqrt() / stride)[:, None] + 0.02).log() / 2
    distance = torch.where(closed, torch.minimum(since, until), since)
    gap_class = torch.bucketize(distance, distance.new_tensor(_DISTANCES)) * 2 + ~closed
    return Cells(
        index,
        moves,
        torch.cat([torch.stack(facts, 1), activity, _habits(frame).index_select(0, row)], 1),
        marks,
        unit,
        gap_class,
    )


def _habits(frame: Frame) -> Tensor:
    """For each channel of each span: how smooth it is, and how well it follows its cycles."""
    line, seen = frame.line[..., PAST:], frame.observed[..., PAST:]
    sizes = [
        ((line[..., lag:] - line[..., :-lag]).abs().mean(-1) + 1e-12).log() for lag in (1, 3, 12)
    ]
    habits = [sizes[1] - sizes[0] - 0.5, sizes[2] - sizes[1] - 0.5]
    habits.append((sizes[0] - frame.volatility[..., 0].log()).clamp(min=-5) / 2)
    both = seen[..., 4:] & seen[..., :-4]
    change = (line[..., 4:] - line[..., :-4]) * both
    for cycle in (frame.echo, frame.profile):
        expected = (cycle[..., 4:] - cycle[..., :-4]) * both
        size, other = change.norm(dim=-1) + 1e-12, expected.norm(dim=-1) + 1e-12
        habits += [(change * expected).sum(-1) / size / other, (size - other) / (size + other)]
    return torch.stack(habits, -1).flatten(0, 1)
