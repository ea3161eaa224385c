"""Measurements to distrust: wild readings, and a sensor that sticks. Needs no torch.

Arrays are (batch, time, channel). One sort of each span picks the few channels to look at closely.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dts_stream.model.folder import Channel
from dts_stream.model.span import AHEAD, SPAN

_FEWEST = 8  # readings, to judge one of them by
_TAIL = 12  # a span's bulk is all but one in so many of its readings, at each end
_LONGEST_BURST = 3  # readings: whatever lasts longer really happened, unless it is absurd
# A wild reading departs from its neighbours by so many ranges of the rest of its span.
_RANGES, _RANGES_UNAIDED = 1.5, 4.0  # with a history's `leap` to go by, and without
_BURST_FACTOR = 5  # two or three in a row, or one at a start, must depart so much further
# With no history, nothing says how hard it may rain. Only a code such as 9999 is surely wild, or
# so many ranges of the drizzle before.
_CODE, _RANGES_FROM_REST = 9000.0, 200
_ABSURD = 200  # times both a history's `leap` and the span's range, and a code's size too
_IDLE = 0.1  # of the level after a start: the most before it
_BELOW_REST = 10  # below a rest at zero, a departure counts so many times
_LEAP_FACTOR = 3  # on the largest usual departure in a history
_LASTING_SHARE, _BRIEF_SHARE = 0.999, 0.995  # the quantiles of changes that count as usual
_SHORTEST_STILL, _STILL_UNAIDED = 16, 24  # equal readings in a row
_STILL_FACTOR, _STILL_SHARE = 6, 0.995  # on this quantile of a history's runs of equal readings
_RESTS_SEEN, _MOST_RESTS = 3, 16  # a value kept for long so many times is a rest
_LIVELY = 0.85  # with no history, a channel used to move if this share of its last readings did
_OFF = 0.02  # of a channel's largest reading or its scale: so near to zero, it is switched off
_FEWEST_MOVES = 4  # of the other channels, while one sticks
_PROBE = _SHORTEST_STILL // 2
_MOST_LEARNED = 50_000  # readings of a channel
_BLOCK, _OVERLAP = SPAN - AHEAD, 16


class Suspects(NamedTuple):
    wild: np.ndarray
    stuck: np.ndarray


class _Limits(NamedTuple):
    """Each is (channel,). An infinite one turns its test off."""

    leap: np.ndarray
    ranges: np.ndarray
    still: np.ndarray


def screen(values: np.ndarray, channels: tuple[Channel, ...]) -> Suspects:
    found, limits = Suspects(*np.zeros((2, *values.shape), bool)), _limits(channels)
    ordered = values.transpose(0, 2, 1).copy()
    ordered.sort()  # NaN goes last
    count = values.shape[1] - np.isnan(ordered).view(np.uint8).sum(axis=-1, dtype=np.int16)
    tail = np.maximum(count // _TAIL, 1)
    places = np.stack([tail, count - 1 - tail, count - 1], -1).clip(0, values.shape[1] - 1)
    low, high, top = np.moveaxis(np.take_along_axis(ordered, places, -1), -1, 0)
    probes = ordered[..., ::_PROBE]
    repeats = ((probes[..., 1:] == probes[..., :-1]) & (probes[..., 1:] != 0)).sum(axis=-1)
    with np.errstate(all="ignore"):
        beyond = np.maximum(top - high, (low - ordered[..., 0]) * np.where(low, 1, _BELOW_REST))
        odd = 2 * beyond > np.maximum(limits.ranges * (high - low), limits.leap)
        rows, which = np.nonzero(odd & (count >= _FEWEST))
        if len(rows):
            columns, leap = values[rows, :, which], limits.leap[which]
            absurd = _absurd(columns, low[rows, which], high[rows, which], leap)
            found.wild[rows, :, which] = absurd | _wild(columns, leap, limits.ranges[which])
    rows, which = np.nonzero((repeats + 2) * _PROBE > limits.still)
    if len(rows):
        _mark_stuck(found.stuck, values, rows, which, channels)
    return found


def trusted(
    values: np.ndarray, channels: tuple[Channel, ...], spare: int | None = None
) -> np.ndarray:
    """A stretch (time, channel) of any length, less its suspects. One channel may stay stuck."""
    kept = _BLOCK - 2 * _OVERLAP
    ends = _OVERLAP, _OVERLAP + -len(values) % kept
    padded = np.pad(values, (ends, (0, 0)), constant_values=np.nan)
    blocks = sliding_window_view(padded, _BLOCK, axis=0)[::kept].transpose(0, 2, 1)
    wild, stuck = screen(blocks, channels)
    if spare is not None:
        stuck[..., spare] = False
    suspect = (wild | stuck)[:, _OVERLAP:-_OVERLAP].reshape(-1, len(channels))
    return np.where(suspect[: len(values)], np.nan, values)


def usual(column: np.ndarray) -> dict[str, Any]:
    """A `Channel`'s `leap`, `still` and `rests`, from a history that may have suspects itself."""
    readings = column[~np.isnan(column)][-_MOST_LEARNED:]
    if len(readings) < _BLOCK:
        return {}
    level = _levels(readings[None], np.array([len(readings)]))[0]
    lasting = np.abs(level[_LONGEST_BURST:] - level[:-_LONGEST_BURST])
    leap = max(
        np.quantile(lasting, _LASTING_SHARE), np.quantile(np.abs(readings - level), _BRIEF_SHARE)
    )
    if 0 < np.count_nonzero(readings) < len(readings) / 2:  # as rain: the dry steps say nothing
        leap = max(leap, np.quantile(np.abs(readings[readings != 0]), _BRIEF_SHARE))
    first, length = _runs(readings[None])
    value, times = np.unique(readings[first[length >= _SHORTEST_STILL]], return_counts=True)
    rests = value[times >= _RESTS_SEEN]
    # A channel that seldom moves has few runs, and then its longest is the quantile.
    recurring = np.sort(length[~np.isin(readings[first], [0, *rests])])[-_RESTS_SEEN:][:1]
    still = max(
        _STILL_FACTOR * np.quantile(length, _STILL_SHARE, method="higher"), *2 * recurring, 1
    )
    return {
        "leap": float(_LEAP_FACTOR * leap),
        "still": int(max(still, _SHORTEST_STILL)) if len(rests) <= _MOST_RESTS else len(readings),
        "rests": tuple(rests[:_MOST_RESTS].tolist()),
    }


@lru_cache(256)
def _limits(channels: tuple[Channel, ...]) -> _Limits:
    def of(channel: Channel) -> tuple[float, float, float]:
        leaps = {"held": np.inf, "angle": 2 * channel.period, "state": channel.leap or _CODE}
        moves = channel.kind in ("gauge", "angle") and len(channels) > 1
        return (
            leaps.get(channel.kind, channel.leap),
            _RANGES if channel.leap else _RANGES_UNAIDED,
            (channel.still or _STILL_UNAIDED) if moves else np.inf,
        )

    return _Limits(*np.array([of(channel) for channel in channels]).T)


def _packed(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(row, time) with each row's readings moved to its front, and where they came from."""
    order = np.isnan(columns).argsort(axis=1, kind="stable")
    return np.take_along_axis(columns, order, 1), order


def _levels(readings: np.ndarray, count: np.ndarray) -> np.ndarray:
    """A running median of each row's first `count`, which follows a step and ignores a burst.

    At either end, two readings that agree are a step.
    """
    rows, time = np.arange(len(readings))[:, None], np.arange(readings.shape[1])
    head, tail = (
        np.sort(readings[rows, first + np.arange(3)])[:, 1:2] for first in (0, count[:, None] - 3)
    )
    filled = np.where(time < count[:, None], readings, tail)
    padded = np.hstack([*[head] * _LONGEST_BURST, filled, *[tail] * _LONGEST_BURST])
    return np.sort(sliding_window_view(padded, 2 * _LONGEST_BURST + 1, 1))[..., _LONGEST_BURST]


def _wild(columns: np.ndarray, leap: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Of (row, time), with each row's limits."""
    readings, order = _packed(columns)
    rows, count = np.arange(len(columns)), (~np.isnan(columns)).sum(axis=1)
    level = _levels(readings, count)
    departure = np.abs(readings - level)
    noise = np.sort(departure)[rows, count - 1 - np.maximum(count // _TAIL, 1)]
    size = np.ptp(level, axis=1) + 2 * noise
    # A channel that mostly keeps one value shows little of how far it can go.
    middle = np.sort(readings)[rows, count // 2]
    resting = 2 * (readings == middle[:, None]).sum(axis=1) > count
    from_zero = np.where(size > 0, np.minimum(_RANGES_FROM_REST * size, _CODE), _CODE)
    unaided = resting * np.where(middle == 0, from_zero, np.abs(middle))
    excess = departure / np.maximum(ranges * size, np.where(leap > 0, leap, unaided))[:, None]
    excess *= np.where((readings < 0) & (level.min(axis=1) == 0)[:, None], _BELOW_REST, 1)
    beyond = np.pad(excess > 1, ((0, 0), (1, 1)))
    side = np.pad(np.sign(readings - level), ((0, 0), (1, 1))) * beyond
    burst = (side[:, 1:-1] == side[:, 2:]) | (side[:, 1:-1] == side[:, :-2])
    around = np.pad(level, ((0, 0), (2, 2)), "edge")
    off, on = np.abs(around[:, :-4]), around[:, 4:]
    burst |= (2 * on > size[:, None]) & (off < _IDLE * on) & (readings > on)  # a start's inrush
    wild = np.empty(columns.shape, bool)
    np.put_along_axis(wild, order, excess > np.where(burst, _BURST_FACTOR, 1), 1)
    return wild


def _absurd(columns: np.ndarray, low: np.ndarray, high: np.ndarray, leap: np.ndarray) -> np.ndarray:
    """Longer bursts far outside the bulk, once they are over.

    Only a history tells them from a machine's short run, so none is found without its `leap`.
    """
    beyond = np.maximum(columns - high[:, None], low[:, None] - columns)
    far = np.maximum(_ABSURD * np.maximum(leap, high - low), _CODE)[:, None]
    is_over = np.logical_or.accumulate((beyond <= far)[:, ::-1], axis=1)[:, ::-1]
    return (beyond > far) & is_over & (leap > 0)[:, None]


def _runs(readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs of equal readings in (row, time): each one's flat index, and its length."""
    begins = np.ones(readings.shape, bool)
    begins[:, 1:] = readings[:, 1:] != readings[:, :-1]
    first = np.flatnonzero(begins)
    return first, np.diff(first, append=readings.size)


def _mark_stuck(
    stuck: np.ndarray,
    values: np.ndarray,
    rows: np.ndarray,
    which: np.ndarray,
    channels: Sequence[Channel],
) -> None:
    """Look at these rows' channels. The first reading of a run was a real one."""
    readings, order = _packed(values[rows, :, which])
    first, length = _runs(readings)
    limits, width = _limits(channels), readings.shape[1]
    long = np.flatnonzero(length >= limits.still[which][first // width])
    pairs, begins = np.divmod(first[long], width)
    changes = long - np.searchsorted(first, first[long] - _STILL_UNAIDED)
    lively = (begins >= _STILL_UNAIDED) & (changes >= _LIVELY * _STILL_UNAIDED)
    known = np.array([channel.still > 0 for channel in channels])[which[pairs]]
    found = np.stack([pairs, begins, begins + length[long]], 1)[lively | known]
    for pair, begin, end in found.tolist():
        row, channel, steps = rows[pair], channels[which[pair]], order[pair, begin + 1 : end]
        value, size = readings[pair, begin], np.fmax.reduce(np.abs(readings[pair]))
        off = abs(value) <= _OFF * max(size, channel.scale * bool(channel.still))
        if not off and value not in (100, *channel.bounds, *channel.rests):  # nor saturated
            during = values[row, steps[0] : steps[-1] + 1]
            moves = ((during[1:] > during[:-1]) | (during[1:] < during[:-1])).any(axis=1)
            stuck[row, steps, which[pair]] = moves.sum() >= _FEWEST_MOVES
