"""All that the closed form keeps of a group's history, and how it is fitted."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.prior import autoregression, seasons
from dts_stream.model.span import LIVE, PAST
from dts_stream.windows.gaps import next_measured, previous_measured

# With no history, each span is scaled to change by this much a step. It is about what real
# channels do in their own deviations, so guidance figures mean much the same either way.
_UNKNOWN_PACE = 0.1
_HEADROOM = 2  # a span may be this much calmer or busier than any in the history, and not rescaled
_MIXED = 4  # series whose paces differ by this factor are not of one size


class Statistics(NamedTuple):
    """A pace is the mean absolute change per step. Sizes are in units of `scale`."""

    step_ms: Tensor  # () int64
    centre: Tensor  # (channel, 1) float64, as is scale
    scale: Tensor
    calm: Tensor  # (channel, 1) the range of paces that the history's spans had
    busy: Tensor
    typical: Tensor  # (channel, 1) their mean; 0 with no history
    anchored: Tensor  # (channel, 1) 1 where `centre` is a level that every series returns to
    profile: Tensor  # (channel, harmonic, 2)
    taps: Tensor  # (channel, channel, lag)
    levels: Tensor  # (channel, channel) a root of the covariance of the spans' levels
    rows: Tensor  # () how many the taps were fitted to


class Record(NamedTuple):
    """A history as rows: unbroken pieces of series, end to end."""

    values: np.ndarray  # (row, channel), NaN for gaps
    step: np.ndarray  # (row,), as are the rest
    piece: np.ndarray
    series: np.ndarray
    usable: np.ndarray  # False where a row is held out


def blank(channels: int, step_ms: int) -> Statistics:
    """Nothing known: independent random walks."""
    zeros = torch.zeros(channels, 1)
    return Statistics(
        step_ms=torch.tensor(step_ms),
        centre=zeros.double(),
        scale=zeros.double() + 1,
        calm=zeros + _UNKNOWN_PACE,
        busy=zeros + _UNKNOWN_PACE,
        typical=zeros,
        anchored=zeros,
        profile=torch.zeros(channels, len(seasons.HARMONICS), 2),
        taps=autoregression.random_walk(channels, _UNKNOWN_PACE),
        levels=torch.zeros(channels, channels),
        rows=torch.tensor(0.0),
    )


def fit(
    record: Record, centre: np.ndarray, scale: np.ndarray, step_ms: int, most_rows: int
) -> Statistics:
    """`most_rows` bounds the regression, which takes most of the time."""
    scaled = (record.values - centre) / scale
    changes, bridged, measured = _changes(scaled, record.piece)
    # Blocks as long as a span stand for the spans that the model will see.
    starts = np.union1d(_starts(record.piece), np.arange(0, len(scaled), PAST + LIVE))
    pace = _mean_by(np.abs(changes), bridged, starts)
    calm, busy, mixed = _pace_range(
        pace, _mean_by(np.abs(changes), bridged, _starts(record.series))
    )
    kept = np.where(pace > 0, pace.clip(calm, busy), 0)
    shrink = np.divide(kept, pace, out=np.ones_like(pace), where=pace > 0)
    changes *= shrink.repeat(np.diff(starts, append=len(scaled)), axis=0)

    usable = record.usable[:, None]
    rows = np.flatnonzero((measured & usable).any(axis=1))
    rows = rows if len(rows) else np.flatnonzero(usable)
    if len(rows) > most_rows:  # at random, since an even stride could keep step with a cycle
        rows = np.sort(np.random.default_rng(0).choice(rows, most_rows, replace=False))
    padded = torch.from_numpy(np.pad(changes, ((autoregression.LAGS, 0), (0, 0)))).float()
    lagged = padded.unfold(0, autoregression.LAGS + 1, 1)[rows]
    level = np.nan_to_num(_mean_by(np.nan_to_num(scaled), ~np.isnan(scaled), starts))
    sizes, vectors = np.linalg.eigh(np.atleast_2d(np.cov(level.T, bias=True)))

    def column(values: np.ndarray) -> Tensor:
        return torch.tensor(values)[:, None]

    return Statistics(
        step_ms=torch.tensor(step_ms),
        centre=column(centre),
        scale=column(scale),
        calm=column(calm).float(),
        busy=column(busy).float(),
        typical=column(kept.sum(axis=0) / (~np.isnan(pace)).sum(axis=0).clip(1)).float(),
        anchored=column(~mixed).float(),
        profile=seasons.fit_profile(changes, bridged & usable, record.step, step_ms),
        taps=autoregression.fit(lagged, torch.from_numpy(measured[rows])),
        levels=torch.from_numpy(vectors * np.sqrt(sizes.clip(0))).float(),
        rows=torch.tensor(float(len(rows))),
    )


def _changes(values: np.ndarray, piece: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The straight line's change into each cell; where it has one; and where that was measured."""
    observed, last = ~np.isnan(values[None]), len(values) - 1
    before = np.pad(previous_measured(observed)[0, :-1], ((1, 0), (0, 0)), constant_values=-1)
    after = next_measured(observed)[0]
    ends = before.clip(0), after.clip(max=last)
    bridged = (before >= 0) & (after <= last) & (piece[ends[0]] == piece[ends[1]])
    left, right = (np.take_along_axis(values, end, 0) for end in ends)
    changes = np.where(bridged, (right - left) / (after - before), 0)
    return changes, bridged, bridged & (after - before == 1)


def _starts(labels: np.ndarray) -> np.ndarray:
    return np.r_[0, np.flatnonzero(np.diff(labels)) + 1]


def _mean_by(values: np.ndarray, counted: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each stretch's mean, of values that are zero where not `counted`; NaN if none is."""
    count = np.add.reduceat(counted, starts, dtype=int)
    return np.add.reduceat(values, starts) / np.where(count, count, np.nan)


def _pace_range(by_block: np.ndarray, by_series: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each channel's `calm` and `busy`, and whether its series differ much in size.

    Where they do, only a span itself can say how large a change is, so all are scaled alike.
    """

    def quantiles(paces: np.ndarray, shares: list[float]) -> np.ndarray:
        return np.nanquantile(np.where(np.isnan(paces).all(axis=0), 0, paces), shares, axis=0)

    calm, middle, busy = quantiles(by_block, [0.01, 0.5, 0.99])
    low, high = quantiles(by_series, [0.05, 0.95])
    mixed = (high > _MIXED * low) & (middle > 0)
    busy = np.where(busy > 0, busy * _HEADROOM, np.inf)
    return np.where(mixed, middle, calm / _HEADROOM), np.where(mixed, middle, busy), mixed
