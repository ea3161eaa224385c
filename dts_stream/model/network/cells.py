"""What the residual head knows about each missing cell that it must estimate."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dts_stream.model.network.conditioning import Conditioning
from dts_stream.model.span import CORE, LIVE, PAST, SPAN
from dts_stream.model.tensors import pick, positions

CANDIDATES = 18
ANCHORS = 5
FEATURES = 19
# Gaps are classed by how far a cell is from a measurement, and by whether one follows it.
_DISTANCES = 5  # up to 1, 2, 4, 8 and 16 steps
GAP_CLASSES = 2 * (_DISTANCES + 1)
_SIDE = 8  # steps beside a gap from which its ends' levels and slopes are read


@dataclass(frozen=True)
class Cells:
    """Cells lie along the last axis, where arithmetic is quickest."""

    index: Tensor  # position in the flattened (batch, channel, CORE)
    row: Tensor  # position in the flattened (batch, channel)
    real: Tensor  # False for padding
    candidates: Tensor  # (CANDIDATES, cell) ways to depart from the straight line
    features: Tensor  # (FEATURES, cell)
    anchors: Tensor  # (ANCHORS, cell) levels that the truth may well reach, from the line
    unit: Tensor  # the volatility around the gap
    gap_class: Tensor
    stuck: Tensor  # in a gap of a channel that has not moved in the whole span

    def scatter(self, values: Tensor, like: Tensor) -> Tensor:
        """The cells' values (..., cell) in their places, and zero elsewhere."""
        dense = values.new_zeros(*values.shape[:-1], like.numel())
        dense = dense.index_add_(-1, self.index, values.where(self.real, 0))
        return dense.unflatten(-1, like.shape)


class _Gaps:
    """Where each cell lies in its gap. An axis `end` is the gap's start, then its finish."""

    def __init__(self, given: Conditioning, index: Tensor) -> None:
        self.index, self.row = index, index // CORE
        self.first, time = self.row * SPAN, index % CORE + PAST
        frame = given.frame
        before, after = (pick(end, self.first + time) for end in (frame.before, frame.after))
        self.opened, self.closed = (before >= 0).float(), (after < SPAN).float()
        self.since, self.until = (time - before).float(), (after - time).float()
        self.along = self.closed * (1 - self.opened * self.until / (self.since + self.until))
        # A Brownian bridge's variance, in steps.
        self.reach = 1 / (self.opened / self.since + self.closed / self.until).clamp_(min=1 / SPAN)
        self.ends = torch.stack([before, after]).clamp_(0, SPAN - 1).int()
        self.outward = torch.arange(-1, 2, 2, dtype=torch.int32, device=index.device)[:, None]

    def beside(self, signal: Tensor, steps: Tensor) -> Tensor:
        """The signal at so many steps outward from each end: (step, end, cell).

        It covers the last steps of the span, or all of them.
        """
        length = signal.shape[-1]
        at = (self.ends - (SPAN - length) + steps[:, None, None] * self.outward).clamp_(
            0, length - 1
        )
        return pick(signal, at + (self.row * length).int())

    def across(self, ends: Tensor) -> Tensor:
        """The straight line between values (..., end, cell)."""
        return ends[..., 0, :].lerp(ends[..., 1, :], self.along)

    def bulge(self, signals: Tensor) -> Tensor:
        """How far signals (signal, batch, channel, CORE) depart from their own straight lines."""
        ends = self.row * CORE + (self.ends - PAST).clamp_(min=0)
        at = torch.cat([ends, self.index[None]])
        values = torch.stack([pick(signal, at) for signal in signals])
        return values[:, 2] - self.across(values[:, :2])


@torch.no_grad()
def describe(given: Conditioning, wanted: Tensor, most: int | None = None) -> Cells:
    """`wanted` (batch, channel, CORE) marks missing cells. `most` pads them to a fixed number."""
    frame, flat = given.frame, wanted.flatten()
    index = flat.nonzero()[:, 0] if most is None else positions(flat, most)
    gaps = _Gaps(given, index)
    steps = torch.arange(_SIDE, dtype=torch.int32, device=index.device)
    line, sides = pick(frame.core, index), gaps.beside(frame.line, steps)
    levels = [frame.line.amin(-1), frame.line.amax(-1), frame.line[..., : PAST + LIVE].mean(-1)]
    low, high, mean = (pick(level, gaps.row) - line for level in levels)
    jump = sides[0, 1] - sides[0, 0]
    implied = gaps.beside(given.covariates[2], steps[:4])
    candidates = [
        *_leads(sides, gaps.along),
        *gaps.bulge(given.covariates),
        gaps.across(implied[0] - implied[1:].mean(0)),
        pick(given.covariates[0], index) - line,
        pick(given.climate, index) - line,
        jump,
        mean,
        low,
    ]
    unit, sizes = _sizes(given, gaps, jump, steps)
    distance = gaps.since.minimum(gaps.until + SPAN * (1 - gaps.closed))
    octave = (distance - 0.5).log2_().ceil_().clamp_(0, _DISTANCES).long()
    return Cells(
        index=index,
        row=gaps.row,
        real=torch.arange(len(index), device=index.device) < flat.sum(),
        candidates=torch.stack(candidates),
        features=torch.cat([_place(given, gaps), sizes]),
        anchors=torch.stack([*(sides[0] - line), torch.zeros_like(line), low, high]),
        unit=unit,
        gap_class=2 * octave + (gaps.closed == 0),
        stuck=(low == high) & (gaps.closed > 0),
    )


def _leads(sides: Tensor, along: Tensor) -> Tensor:
    """How far each end stands out from the steps beyond it, weighted by the end's nearness.

    To add a lead carries a slope on, and to subtract it takes the end for noise.
    """
    median = sides[0].maximum(sides[1]).minimum(sides[2]).maximum(sides[0].minimum(sides[1]))
    beyond = torch.stack([sides[1], median, sides[1:4].mean(0), sides[1:].mean(0)])
    return ((sides[0] - beyond) * torch.stack([1 - along, along])).flatten(0, 1)


def _sizes(given: Conditioning, gaps: _Gaps, jump: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's unit, and the logarithms of the lengths and volatilities behind it."""
    volatility, root = pick(given.frame.volatility, gaps.row), gaps.reach.sqrt()
    lengths = steps[:3].square() * 6  # 0, 6 and 24 steps
    travel = gaps.beside(given.frame.travel, lengths)
    paces = ((travel[1:] - travel[0]).abs_() / lengths[1:, None, None]).flatten(0, 1)
    slope = jump.abs() / (gaps.since + gaps.until)
    # How far a random walk at the nearby pace strays, and the prior's deviation beside that.
    stride = (paces.mean(0) + slope / 2 + 0.1 * volatility) * root
    ratio = (pick(given.deviation, gaps.index) / stride).clamp_(0.01, 10)
    sizes = [gaps.since, (gaps.until - 1) * gaps.closed + 1, gaps.reach, stride / volatility]
    sizes += [ratio.square(), *(paces * (root / stride) + 0.02)]
    return stride * ratio.sqrt(), torch.stack(sizes).log_().div_(2)


def _place(given: Conditioning, gaps: _Gaps) -> Tensor:
    """Where each cell lies in its gap, and what the other channels do at its step."""
    frame = given.frame
    activity = frame.travel[..., PAST - 1 :].diff().div_(frame.volatility)
    activity = (activity + pad(activity[..., 1:], (0, 1)) + 1).log_()
    others = given.neighbours @ frame.seen, given.neighbours @ activity
    step = gaps.row // frame.seen.shape[1] * CORE + gaps.index % CORE
    return torch.stack(
        [
            gaps.opened,
            gaps.closed,
            gaps.along,
            1 / gaps.since,
            gaps.closed / gaps.until,
            (pick(frame.core, gaps.index) / pick(frame.spread, gaps.row)).clamp_(-4, 4) / 2,
            *(pick(signal, gaps.index) for signal in others),
            *(pick(signal.mean(1), step) for signal in (frame.seen, activity)),
        ]
    )
