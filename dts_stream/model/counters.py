"""A counter across one gap: its rise spread by its likely rate, and its scheduled resets."""

from itertools import pairwise

import numpy as np

from dts_stream.model.variograms import DAY_MS, WEEK_MS

Schedule = tuple[int, int]  # a period in steps, and one step that is the first after a reset

_HOUR_MS = DAY_MS // 24
_ON_TIME, _KEPT = 0.9, 0.7  # the shares of resets that are scheduled, and of those due that came
_COHERENCE = 0.7  # a rate's errors at different steps partly cancel in their sum


def find_schedule(
    column: np.ndarray, step: np.ndarray, series: np.ndarray, step_ms: int
) -> Schedule | None:
    """Hourly, daily or weekly resets, at the time of the latest. Clocks may move by an hour."""
    rows = ~np.isnan(column)
    column, step, series = column[rows], step[rows], series[rows]
    counting = (np.diff(series) == 0) & (column[:-1] > 0)
    before, after = step[:-1][counting], step[1:][counting]
    fell = (column[1:] <= column[:-1] / 2)[counting]
    exact = after[fell & (after - before == 1)]
    if fell.sum() < 2 or not len(exact):
        return None
    for period_ms in (_HOUR_MS, DAY_MS, WEEK_MS):
        if period_ms % step_ms or period_ms == step_ms:
            continue
        period, phase, hour = period_ms // step_ms, int(exact.max()), _HOUR_MS // step_ms
        due = np.array(
            [(after - at) // period > (before - at) // period for at in phase + hour * np.r_[-1:2]]
        )
        if due[:, fell].any(axis=0).mean() >= _ON_TIME and fell.sum() >= _KEPT * due[1].sum():
            return period, phase % period
    return None


def resets_in(schedule: Schedule | None, first: int, last: int) -> range:
    """The scheduled resets from the step `first` to `last`, inclusive."""
    if schedule is None:
        return range(0)
    period, phase = schedule
    return range(first + (phase - first) % period, last + 1, period)


def likely_resets(
    column: np.ndarray, first: int, gap: slice, step_ms: int, schedule: Schedule | None
) -> np.ndarray:
    """The resets in a gap or at its far end, counted from its start. `column` begins at `first`."""
    step, left = first + np.arange(len(column)), column[gap.start - 1]
    right = column[gap.stop] if gap.stop < len(column) else np.nan
    schedule = find_schedule(column, step, np.zeros(len(step)), step_ms) or schedule
    if schedule is None and right <= left / 2 and DAY_MS % step_ms == 0 and step_ms < DAY_MS:
        # It was reset, and most likely at the hour of the last time, or else at midnight.
        seen = step[1:][column[1:] < column[:-1] / 2]
        schedule = DAY_MS // step_ms, int(seen[-1]) if len(seen) else 0
    if schedule and right > left and 2 * (gap.stop - gap.start) < schedule[0]:
        schedule = None  # it cannot have caught up so soon
    start = first + gap.start
    return np.array(resets_in(schedule, start, first + gap.stop), int) - start


def count(
    left: float, right: float, rate: np.ndarray, reach: np.ndarray, resets: np.ndarray, rises: bool
) -> np.ndarray:
    """Value, lo and hi over a gap from `left` to `right`, which is NaN if unknown.

    `rate` and its `reach` are of the rise into each step, the far end included. With no end to
    meet, any rise might overshoot, so the value holds still unless it `rises`.
    """
    rate = rate.clip(0)
    bands, edges = np.empty((3, len(rate))), np.r_[0, resets, len(rate)]
    for number, (begin, end) in enumerate(pairwise(edges)):
        if begin == end:
            continue
        base, skipped = (0.0, 1) if number else (left, 0)  # a reset's own step reads 0
        own = np.arange(end - begin) >= skipped
        rise, doubt = (np.cumsum(part[begin:end] * own) for part in (rate, _COHERENCE * reach))
        last, most = end == len(rate), np.inf
        if last and right >= base and own.any():
            most, along = right - base, np.cumsum(own) / own.sum()
            surplus = most - rise[-1]  # spread evenly; a shortfall is taken from where the rise is
            rise = rise + surplus * along if surplus >= 0 else rise * (most / rise[-1])
            # Errors before a step and after it pull opposite ways, once their sum is known.
            doubt = np.hypot((1 - along) * doubt, along * (doubt[-1] - doubt))
            doubt = np.hypot(doubt, along * (1 - along) * surplus)
        value = rise * (rises or not np.isnan(right))
        spread = np.stack([value, np.minimum(rise - doubt, value), rise + doubt]).clip(0, most)
        bands[:, begin:end] = np.minimum(base + spread, right if most < np.inf else np.inf)
        if last and right < base:  # it was reset, and nothing says when
            bands[1, begin:end] = min(right, 0)
    return bands[:, :-1]
