"""What the nowcaster knows of each channel that it must estimate, all of it in closed form.

A case is one channel of one span. Its targets are the newest step and the AHEAD after it, and
every estimate of them is a departure from the channel's last measurement.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.frame import Frame
from dts_stream.model.network.posterior import Posterior
from dts_stream.model.prior.prior import Prior
from dts_stream.model.prior.ties import find_ties
from dts_stream.model.products import transform
from dts_stream.model.span import AHEAD, CORE, HISTORY, LIVE, RECENT, SPAN
from dts_stream.model.tensors import squash

TARGETS = 1 + AHEAD
# The signals that a channel may follow: the prior's mean, what the other channels imply at each of
# these lags, the span's earlier days, and the history's profile.
_TIE_LAGS = (1, 4, 12)
SIGNALS = 3 + len(_TIE_LAGS)
_SOLVED = slice(0, 1 + len(_TIE_LAGS))  # those that the other channels' measurements move
_BACK = 25  # steps up to the last measurement from which leads are read
# A lead is how far a signal stands, at that measurement, from its mean over earlier steps.
_OWN_LEADS = (1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 16, 20, 24, _BACK)  # the edges of those stretches
_LEADS = (1, 2, 4, 9, _BACK)
_PACES = (1, 2, 4, 9, _BACK)
_SHOWN = (0, 1, 3, 7, 12)  # the targets at which the network reads each signal
_SIZED = [0, 1, 3, 8, 13, 14, 15, 18, 19, 22, 23, 44, 47, 48]  # candidates whose size it reads too
CANDIDATES, FEATURES, ANCHORS = 53, 138, 3
# Among the inputs: those that have a sign, and those of the span's lowest and highest values.
_SIGNED = [*range(CANDIDATES + SIGNALS * len(_SHOWN)), 131, 132, 142]
_LOWS, _HIGHS = [47, 108], [48, 109]
_OPEN_GAP_WEIGHT = 0.15  # a step's weight in the ties falls so far for each channel silent since
_ALONE = 0.05  # a squared correlation so small makes a channel no neighbour
_ENOUGH_ROWS = 4096  # the longest history in pretraining: a longer one counts as this
_NOW = LIVE - 1  # in a signal, which covers the last CORE steps


class Evidence(NamedTuple):
    """A row for each case. The first two are in units of `unit`, which is in the frame's."""

    inputs: Tensor  # (case, CANDIDATES + FEATURES): first the ways to depart that suit any target
    curves: Tensor  # (case, SIGNALS, TARGETS) each signal's change; the ties' less the prior's
    anchors: Tensor  # (case, ANCHORS) levels that the truth may well reach, in the frame's units
    unit: Tensor  # (case, TARGETS)

    def mirrored(self) -> "Evidence":
        """That of the same channels upside down."""
        inputs = self.inputs.clone()
        inputs[:, _LOWS + _HIGHS] = inputs[:, _HIGHS + _LOWS]
        sign = inputs.new_ones(inputs.shape[1])
        sign[_SIGNED] = -1
        return Evidence(inputs.mul_(sign), -self.curves, -self.anchors[:, [0, 2, 1]], self.unit)


@torch.no_grad()
def gather(frame: Frame, prior: Prior, given: Posterior, cases: Tensor) -> Evidence:
    """`cases` are positions in the flattened (batch, channel)."""
    batch, channels, _ = frame.line.shape

    def own(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, cases)

    def shared(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, cases // channels)

    silence = HISTORY - 1 - frame.before[..., HISTORY - 1]
    every, neighbours, unexplained, rows = _signals(frame, prior, given.mean, silence)
    signals = torch.stack([own(signal) for signal in every], 1)
    volatility, since = own(frame.volatility), own(silence).long()[:, None]
    line, seen = own(frame.line)[:, :HISTORY], own(frame.observed).view(torch.uint8).float()
    back = (_NOW - since - torch.arange(_BACK, device=cases.device)).clamp_(min=0)
    earlier = signals.gather(2, back[:, None].expand(-1, SIGNALS, -1))
    curves = signals[..., _NOW:] - earlier[..., :1]
    last, low, high = line[:, -1:], line.amin(1, True), line.amax(1, True)

    # How far a random walk at the nearby pace strays, and the prior's deviation beside that.
    paces = earlier[:, 0].diff().abs_() @ _means(_PACES, cases.device)[1:]
    pace = paces[:, 1:].mean(1, True) + 0.15 * volatility
    steps = (since + torch.arange(TARGETS, device=cases.device)).clamp_(min=1).float()
    stride = pace * steps.sqrt()
    ratio = (own(given.guidance.deviation())[:, RECENT - 1 :] / stride).clamp_(0.01, 10)
    sizes = curves[:, _SOLVED].abs()
    unit = stride * ratio.sqrt() + (sizes[:, 0] + sizes[:, 1:].mean(1)) / 8
    usual = unit[:, :1].where(since > 0, unit[:, 1:2])  # that of the first target not measured

    # Ways to depart from the last measurement: its leads, its errors, and levels to return to.
    left_out = own(given.guidance.left_out_error(given.mean - given.forecast))
    errors = left_out.gather(1, (back[:, :3] - (LIVE - RECENT)).clamp_(min=0))
    anchored = own(prior.each(prior.anchored, batch))
    centre = (own(frame.centre) - last) * anchored
    levels = [low - last, high - last, line.mean(1, True) - last, centre]
    levels += [centre + earlier[:, -1, :1] * anchored, earlier[:, -2, :1] - last]
    levels[-1] *= shared(prior.each(prior.lag[:, :, -1].sum(1), batch))[:, None]
    candidates = torch.cat([*_leads(signals, earlier), errors, *levels], 1).div_(usual)

    # All else only tells the network how far to trust each of those, and each curve.
    curves[:, 1 : _SOLVED.stop] -= curves[:, :1]
    curves.div_(unit[:, None])
    curves[:, _SOLVED.stop :] = squash(curves[:, _SOLVED.stop :])
    shown = squash(curves[..., list(_SHOWN)].flatten(1))
    extent, typical = high - low + volatility, own(prior.each(prior.typical, batch))
    logged = [
        paces / pace + 0.02,
        pace / volatility,
        usual / pace,
        unit[:, 4::8] / usual,
        ratio[:, [0, 1, 8]].square(),
        since + 1,
        extent / (20 * volatility),
        candidates[:, _SIZED].abs() + 0.05,
        curves[:, :, [0, 4]].flatten(1).abs_() + 0.05,
        own(unexplained),
        shared(rows)[:, None] / 50,
        shared(prior.each(prior.rows, batch))[:, None].clamp(max=_ENOUGH_ROWS) / 256 + 0.1,
        torch.full_like(last, channels),
        (volatility / typical).where(typical > 0, 1),
    ]
    features = [
        shown,
        torch.cat(logged, 1).log_().clamp_(-8, 8).div_(2),
        (since == 0).float(),
        anchored,
        (2 * last - low - high) / extent,
        squash(centre / (extent / 2)),
        seen.gather(1, back[:, 1:4] + (HISTORY - LIVE)),
        seen[:, :HISTORY].mean(1, True),
        *_habits(line / volatility, left_out / volatility, seen[:, HISTORY - RECENT : HISTORY]),
        *_agreement(signals[..., :LIVE] / volatility[..., None], seen[:, HISTORY - LIVE : HISTORY]),
        *(own(signal) for signal in _company(frame, neighbours, silence)),
    ]
    inputs = torch.cat([squash(candidates), *features], 1)
    anchors = torch.cat([torch.zeros_like(last), *levels[:2]], 1)
    return Evidence(inputs, curves, anchors, unit)


def _signals(
    frame: Frame, prior: Prior, mean: Tensor, silence: Tensor
) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """Each signal (batch, channel, CORE); and of the ties, each channel's weights on the others,
    the shares that they leave unexplained, and the rows behind them.
    """
    known = torch.cat([frame.line[..., : frame.past], mean], -1)
    paced = known / frame.volatility
    age = torch.arange(HISTORY - 1, -1, -1, dtype=silence.dtype, device=silence.device)
    silent = (silence[..., None] - age).clamp_(0, 1).float().sum(1)
    trust = (silent - silent[:, :1]).mul_(math.log(_OPEN_GAP_WEIGHT)).exp_()
    ties = find_ties(paced[..., :HISTORY], frame.observed[..., :HISTORY], _TIE_LAGS, trust)
    slopes = (ties.slopes * frame.volatility).transpose(0, 1).flatten(1, 2)
    implied = (slopes @ paced[..., -CORE:]).chunk(len(_TIE_LAGS), 1)
    # The steps that a fill's span has before this one's count as level.
    absent = SPAN - known.shape[-1]
    lag = prior.lag[:, absent:].clone()
    lag[:, 0] += prior.lag[:, :absent].sum(1)
    cycles = transform(known, lag), prior.usual(frame.start + (HISTORY - LIVE))
    correlation = prior.each(prior.correlation, len(known))
    strength = ties.correlation.square().maximum(correlation.square())
    strength.diagonal(dim1=1, dim2=2).zero_()
    neighbours = strength / (strength.sum(2, keepdim=True) + _ALONE)
    signals = [known[..., -CORE:], *implied, *cycles]
    return signals, neighbours, ties.unexplained.permute(1, 2, 0), ties.rows[0]


@lru_cache
@torch.inference_mode(False)
def _means(edges: tuple[int, ...], device: torch.device) -> Tensor:
    """(_BACK, stretch): steps back from the last measurement -> the mean of each stretch."""
    back, edge = torch.arange(_BACK)[:, None], torch.tensor(edges)
    inside = ((back >= edge[:-1]) & (back < edge[1:])).float()
    return (inside / inside.sum(0)).to(device)


def _leads(signals: Tensor, earlier: Tensor) -> list[Tensor]:
    """To add a lead carries a slope on, and to subtract it takes the last measurement for noise."""
    falls = earlier[..., :1] - earlier
    first = falls[:, 0]
    median = (
        first[:, 1].maximum(first[:, 2]).clamp_(max=0).maximum(first[:, 1].minimum(first[:, 2]))
    )
    # What a signal does not explain of the channel may fade, and what it just did may yet arrive.
    falls[:, 1 : _SOLVED.stop] -= falls[:, :1]
    newest = signals[:, 1 : _SOLVED.stop, _NOW - 4 : _NOW + 1]
    lags = torch.tensor([0, 2, 3, 4, 6, 7, 8, 10, 11], device=falls.device)  # 4, 2 and 1 of each
    return [
        first @ _means(_OWN_LEADS, falls.device),
        median[:, None],
        (falls @ _means(_LEADS, falls.device))[:, 1:].flatten(1),
        (newest[..., -1:] - newest[..., :-1]).flatten(1).index_select(1, lags),
        signals[:, 0, _NOW, None] - signals[:, 0, _NOW - 1, None],
    ]


def _habits(line: Tensor, left_out: Tensor, seen: Tensor) -> list[Tensor]:
    """How smooth, bursty and lopsided a channel is, and how well the prior follows it.

    The first two change by about 1 a step. The last two cover the RECENT steps.
    """
    changes = line.diff()
    sizes = changes.abs()
    bends = changes[:, -RECENT:].diff().mul_(seen[:, 1:] * seen[:, :-1]).abs_().sum(1)
    far = ((line[:, lag:] - line[:, :-lag]).abs_().mean(1) / lag**0.5 for lag in (2, 4, 12))
    ratios = [
        *(size / (sizes.mean(1) + 1e-3) for size in far),
        changes.square().mean(1),
        ((left_out * seen).abs_().sum(1) + 0.1) / (bends / 2 + 0.1),
    ]
    return [
        (torch.stack(ratios, 1) + 0.05).log_(),
        squash((changes * sizes).mean(1, True)),
        sizes.mul_(100).clamp_(max=1).mean(1, True) * 2 - 1,  # the share of steps that move
    ]


def _agreement(signals: Tensor, seen: Tensor) -> list[Tensor]:
    """The cosine between each signal's measured changes and the channel's, and their sizes."""
    traits = []
    for lag in (1, 6):
        measured = seen[:, None, lag:] * seen[:, None, :-lag]
        changes = (signals[..., lag:] - signals[..., :-lag]).mul_(measured)
        norms = torch.linalg.vector_norm(changes, dim=-1) + 1e-3
        size, others = norms[:, :1], norms[:, 1:]
        cosine = (changes[:, :1] * changes[:, 1:]).sum(-1) / size / others
        traits += [cosine, (size - others) / (size + others), (1.01 - cosine).log_() / 2]
    return traits


def _company(frame: Frame, neighbours: Tensor, silence: Tensor) -> list[Tensor]:
    """How busy the other channels are, and whether they report: (batch, channel, figure)."""
    changes = frame.travel[..., HISTORY - _BACK : HISTORY].diff().div_(frame.volatility).flip(-1)
    means = _means(_PACES, silence.device)[1:]
    busy = (changes @ means).log1p_()
    seen = frame.seen[..., RECENT - _BACK + 1 : RECENT].flip(-1) @ means
    figures = torch.cat([busy, seen], -1)
    shortest = (silence.amin(1, True) + 1).log()[..., None].expand(-1, silence.shape[1], -1)
    return [neighbours @ figures, figures.mean(1, True).expand_as(figures), shortest / 2]
