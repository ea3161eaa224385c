"""The estimate of one gap that the network cannot see across, whatever its channel's kind."""

from typing import NamedTuple

import numpy as np

from dts_stream.model import counters, kinds, screening
from dts_stream.model.folder import Channel
from dts_stream.model.kriging import Kriged, Stretch, krige
from dts_stream.model.variograms import Variograms
from dts_stream.windows.gaps import LONG, gap_lengths, straight_line

_OPEN_LENGTH = 256  # steps: a gap with no end in sight is fitted as one of this length


class Climate(NamedTuple):
    """What a model knows of one group of channels in the long run."""

    members: tuple[int, ...]
    columns: tuple[Channel, ...]
    step_ms: int
    variograms: Variograms  # of `as_gauges`
    paces: np.ndarray  # (2, channel) the range of mean changes a step that spans had, in scales


def as_gauges(straight: np.ndarray, columns: tuple[Channel, ...]) -> np.ndarray:
    """Straightened values (time, channel) in their scales, with each counter as its rate."""
    gauges = (straight - [column.centre for column in columns]) / _scales(columns)
    for index, column in enumerate(columns):
        if column.kind == "counter":
            counts = gauges[None, :, index, None]
            line = np.where(gap_lengths(counts) <= LONG, straight_line(counts), np.nan)
            gauges[:, index] = np.diff(line[0, :, 0], prepend=np.nan)
    return gauges


def bridge(
    climate: Climate, values: np.ndarray, first: int, channel: int, gap: slice, forecast: bool
) -> np.ndarray:
    """Value, lo, hi and season over `values[gap, channel]`, of the group's (time, channel).

    `values` begins at the step `first`. It ends with the gap if the far end is unknown.
    """
    columns, column = climate.columns, climate.columns[channel]
    values = screening.trusted(kinds.hold(values[None], columns)[0], columns, spare=channel)
    own = values[None, :, channel, None]
    if column.kind == "counter":
        own[:] = kinds.without_glitches(own)
    # Suspects at its ends make the gap longer.
    seen = np.flatnonzero(~np.isnan(own.ravel()))
    after = np.searchsorted(seen, gap.start)
    if not after:
        raise ValueError("no measurement before the gap can be trusted")
    closed = after < len(seen)
    whole = slice(int(seen[after - 1]) + 1, int(seen[after]) if closed else len(values))
    length = whole.stop - whole.start if closed else _OPEN_LENGTH
    gauges = as_gauges(kinds.straighten(values[None], columns)[0], columns)
    stretch = Stretch(gauges, first, climate.step_ms, channel, whole, length)
    if column.kind == "counter":
        bands = _count(climate, stretch, own.ravel(), forecast)
        season = np.zeros(bands.shape[1])
    else:
        value, reach, season = column.scale * np.array(_krige(climate, stretch))
        bands = column.centre + np.stack([value, value - reach, value + reach])
    kinds.constrain_gap(bands[:, None, :, None], own, whole, column)
    return np.vstack([bands, season])[:, gap.start - whole.start : gap.stop - whole.start]


def _count(climate: Climate, stretch: Stretch, counts: np.ndarray, forecast: bool) -> np.ndarray:
    column, gap = climate.columns[stretch.channel], stretch.gap
    # The rise into the far end is unknown too, and an open gap needs a row for it.
    rates = np.pad(stretch.values, ((0, gap.stop == len(counts)), (0, 0)), constant_values=np.nan)
    rises, own = slice(gap.start, gap.stop + 1), rates[:, stretch.channel]
    own[rises] = np.nan
    left, right = counts[gap.start - 1], np.r_[counts, np.nan][gap.stop]
    if len(earlier := np.flatnonzero(~np.isnan(own[: gap.start]))):
        own[gap.start - 1] = own[earlier[-1]]
        rate, reach, _ = column.scale * np.array(
            _krige(climate, stretch._replace(values=rates, gap=rises))
        )
    else:
        rate = reach = np.zeros(rises.stop - rises.start)
    resets = counters.likely_resets(counts, stretch.first, gap, stretch.step_ms, column.resets)
    return counters.count(left, right, rate, reach, resets, forecast)


def _krige(climate: Climate, stretch: Stretch) -> Kriged:
    """A channel that is calmer or busier than any in the history takes the history rescaled."""
    changes = np.abs(np.diff(stretch.values, axis=0))
    pace = np.nansum(changes, axis=0) / (~np.isnan(changes)).sum(axis=0).clip(1)
    kind = np.array([column.kind for column in climate.columns])
    rescaled = (pace > 0) & (kind != "counter")
    unit = np.divide(pace, pace.clip(*climate.paces), out=np.ones(len(pace)), where=rescaled)
    stretch = stretch._replace(values=stretch.values / unit)
    # An unwrapped angle's level says nothing of any other channel.
    helpful = (kind != "angle") & (kind[stretch.channel] != "angle")
    kriged = krige(stretch, climate.variograms, helpful)
    return Kriged(*(part * unit[stretch.channel] for part in kriged))


def _scales(columns: tuple[Channel, ...]) -> np.ndarray:
    return np.array([column.scale for column in columns])
