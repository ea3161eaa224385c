"""Steps that are absent by habit: the nights of a solar export, a tariff's other hours, weekends.

Nothing was lost there, and the readings around them say nothing of what the value would be.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.step import DAY_MS, HOUR_MS

# In a day and in a week. What comes back more often is a fault that cycles, not a timetable.
_MOST_ABSENCES = {DAY_MS: 3, 7 * DAY_MS: 7}
_SLOT_MS = 600_000  # how finely the usual hours of an absence are kept
_SHORTEST_MS = HOUR_MS  # a briefer absence, such as a nightly restart, is a gap like any other
_FEWEST_PACES = 3  # between the readings around an absence: single ones are lost too often
_DRIFT = 0.15  # of its length: how far an absence's ends may move in a day, as dusk does
_MOST_DRIFT_MS = {DAY_MS: 2 * HOUR_MS, 7 * DAY_MS: 4 * HOUR_MS}  # or long outages would look alike
_MANY = 8  # absences that have their like are a habit, even if no three are in a row
_USUAL = 0.4  # of the days: a tariff changes at weekends, and an outage takes some days whole


class Habit(NamedTuple):
    """One channel of one series."""

    series: int
    channel: int
    first: np.ndarray  # (absence,) steps in order, as is stop; the last follows the last reading
    stop: np.ndarray
    usual: np.ndarray  # (slot,) bool: the part of the day, or of the week, that it is absent in


def find_habits(grid: Grid) -> list[Habit]:
    habits: list[Habit] = []
    ends = grid.step[grid.runs()[1]]
    whole = _Gaps(grid.series, grid.step, grid.step_ms)
    for channel, column in enumerate(grid.values.T):
        rows = ~np.isnan(column)
        gaps = whole if rows.all() else _Gaps(grid.series[rows], grid.step[rows], grid.step_ms)
        for period_ms in _MOST_ABSENCES:
            habits += gaps.habits(channel, period_ms, ends)
    return habits


def absent(habits: Sequence[Habit], grid: Grid, series: np.ndarray, step: np.ndarray) -> np.ndarray:
    """(row, channel): whether these steps, which are in order of series, are absent by habit."""
    found = np.zeros((len(step), grid.values.shape[1]), bool)
    for habit in habits:
        if series[0] <= habit.series <= series[-1]:
            rows = slice(*np.searchsorted(series, [habit.series, habit.series + 1]))
            at = step[rows]
            latest = np.searchsorted(habit.first, at, "right") - 1
            inside = (latest >= 0) & (at < habit.stop[latest])
            ahead = at >= habit.stop[-1]
            usual = habit.usual[at * grid.step_ms // _SLOT_MS % len(habit.usual)]
            found[rows, habit.channel] |= inside | (ahead & usual)
    return found


class _Gaps:
    """A channel's long gaps, each of one series, from `first` up to but not including `stop`."""

    def __init__(self, series: np.ndarray, step: np.ndarray, step_ms: int) -> None:
        self._step_ms, self._readings = step_ms, (series, step)
        apart = np.where(np.diff(series) == 0, np.diff(step), 0)
        at = np.flatnonzero((apart >= _FEWEST_PACES) & ((apart - 1) * step_ms >= _SHORTEST_MS))
        if (
            len(at) > 1
            and (2 * np.bincount(series[:-1], apart > 1) >= np.bincount(series[:-1])).any()
        ):
            # A channel that is read every few steps is slow, and is filled in between.
            pace = pd.Series(apart).groupby(series[:-1]).median()
            at = at[apart[at] >= _FEWEST_PACES * pace[series[at]].to_numpy()]
        self._series, self._first, self._stop = series[at], step[at] + 1, step[at + 1]

    def habits(self, channel: int, period_ms: int, ends: np.ndarray) -> Iterator[Habit]:
        """`ends` has each series' last step."""
        period, length = period_ms / self._step_ms, self._stop - self._first
        if len(length) < 2:
            return
        slack = np.minimum(_DRIFT * length, max(_MOST_DRIFT_MS[period_ms] / self._step_ms, 1))
        earlier, later = self._recur(period, slack)
        alike, thrice = earlier | later, earlier & later
        exact = np.logical_or(*self._recur(period, 0.5))
        for series in np.unique(self._series[alike]):
            own = slice(*np.searchsorted(self._series, [series, series + 1]))
            # Lost readings may recur by chance, but not most of them, and hardly to the step.
            shares = length[own] * (length[own] < period)
            sure = (thrice[own] | (exact[own] & (length[own] > 3))).any()
            sure |= alike[own].sum() >= _MANY
            if not sure or 2 * shares[alike[own]].sum() <= shares.sum():
                continue
            rows = slice(*np.searchsorted(self._readings[0], [series, series + 1]))
            steps, slots = self._readings[1][rows], period_ms // _SLOT_MS
            first, stop = self._first[own], self._stop[own]
            absences = np.zeros(slots)
            for start, end in zip(first[alike[own]], stop[alike[own]], strict=True):
                absences[self._slots(start, end, slots)] += 1
            usual = absences >= max(_USUAL * len(np.unique((steps - steps[0]) // period)), 2)
            if 0 < np.sum(usual & ~np.roll(usual, 1)) <= _MOST_ABSENCES[period_ms]:
                # A gap that runs into the usual hours is left whole, since their ends do move.
                gaps = [*zip(first, stop, strict=True), (steps[-1] + 1, ends[series] + 1)]
                spans = [gap for gap in gaps if usual[self._slots(gap[0], gap[1], slots)].any()]
                first, stop = np.array([*spans, (ends[series] + 1,) * 2]).T
                yield Habit(int(series), channel, first, stop, usual)

    def _recur(self, period: float, slack: np.ndarray | float) -> np.ndarray:
        """(2, gap): which gaps have their like a period earlier, and which a period later."""
        series, first, stop = self._series, self._first, self._stop
        width = stop.max() - first.min() + 2 * period
        order = series * width + (first - first.min())  # by series, then by step
        found = []
        for shift in (-period, period):
            other = np.searchsorted(order, order + (stop - first) / 2 + shift, "right") - 1
            moved = np.maximum(*(abs(end[other] - end - shift) for end in (first, stop)))
            found.append((series[other] == series) & (moved <= slack) & (stop - first < period))
        return np.array(found)

    def _slots(self, first: int, stop: int, slots: int) -> np.ndarray:
        begin, end = (step * self._step_ms // _SLOT_MS for step in (first, stop))
        return np.arange(begin, min(end, begin + slots)) % slots
