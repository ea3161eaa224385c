"""Which column tells series apart, judged by the times and the values."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import as_floats, is_text, quoted
from dts_stream.formats.files.step import DAY_MS, HOUR_MS, intervals

_SAMPLE_SERIES = 50
# Turns are judged on so many of the earliest rows and of the latest. A table may have hundreds of
# columns of numbers, so those get fewer.
_ROWS_FOR_TEXT, _ROWS_FOR_NUMBERS = 25_000, 1000
_FEWEST_TURNS = 8
_MOSTLY_REPEATS = 0.4  # two series on one clock repeat half of the times, less their gaps
# See `_Turns._roughness`. A smooth curve moves twice as far in two steps, so one series has about
# 0.5; noise has 1; and devices whose values lie apart have far more.
_SMOOTH, _ROUGH = 0.6, 4


def codes(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """A number for each distinct combination of these columns, in order of appearance."""
    if not names:
        return np.zeros(len(frame), np.int64)
    return frame.groupby(names, sort=False, dropna=False, observed=True).ngroup().to_numpy()


def find_key(
    frame: pd.DataFrame,
    labels: list[str],
    numeric: list[str],
    settled: Sequence[str],
    known: np.ndarray,
    time_ms: np.ndarray,
) -> list[str]:
    """The column, if any, that untangles interleaved or repeated times into regular series.

    `labels` are the columns of text or whole numbers, `settled` already have a role, and
    `known` is each row's series so far.
    """
    # A depth or a latitude may tell series apart too, but is never taken for a key unasked.
    decimals = [name for name in numeric if name not in (*labels, *settled)]
    apart = intervals(known, time_ms)
    if not apart.any():
        return []
    repeats = np.mean(apart == 0)
    few = [name for name in decimals if 1 < frame[name].iloc[:1000].nunique() <= _SAMPLE_SERIES]
    if not (labels or few) and repeats <= _MOSTLY_REPEATS:
        return []
    steps = apart[apart > 0] / _shortest_usual(apart)
    on_grid = np.mean(np.abs(steps - steps.round()) < 0.1) > 0.95

    def untangling(names: list[str]) -> list[str]:
        return [name for name in names if _untangles(codes(frame, [name]), known, time_ms, on_grid)]

    # Times on one grid are tangled only if they repeat: a weekday, say, splits them evenly too.
    found, doubtful = [] if on_grid and repeats < 0.01 else untangling(labels), []
    if not found and repeats > _MOSTLY_REPEATS:
        doubtful = [name for name in labels if name not in numeric and frame[name].nunique() > 1]
        doubtful = doubtful or untangling(decimals)
    elif not found:
        turns = cache(partial(_Turns, frame, numeric, known, time_ms))
        most = {n: _ROWS_FOR_NUMBERS if n in numeric else _ROWS_FOR_TEXT for n in (*labels, *few)}
        verdicts = {name: turns(rows).are_of_series(name) for name, rows in most.items()}
        found = [name for name in labels if verdicts[name]]
        doubtful = [] if found else [name for name in verdicts if verdicts[name] is not False]
    if doubtful:
        why = (
            f"{repeats:.0%} of the rows repeat a time"
            if repeats > _MOSTLY_REPEATS
            else "the rows take turns"
        )
        raise DtsError(
            f"{why}, as if of several series; give --key for each of {quoted(doubtful)} "
            "that tells the series apart, or --key '' if there is one series"
        )
    found = [name for name in found if name not in numeric] or found
    if len(found) > 1 and codes(frame, found).max() > codes(frame, found[:1]).max():
        raise DtsError(f"{quoted(found)} could each tell the series apart; choose with --key")
    return found[:1]


class _Turns:
    """Rows at different times, which may be of one device or of several that report in turn."""

    def __init__(
        self,
        frame: pd.DataFrame,
        numeric: list[str],
        known: np.ndarray,
        time_ms: np.ndarray,
        most: int,
    ) -> None:
        rows = np.arange(len(frame))
        if len(rows) > 2 * most:
            rows = np.argpartition(time_ms, [most, -most])
            rows = np.sort(np.r_[rows[:most], rows[-most:]])
        order = rows[np.lexsort((time_ms[rows], known[rows]))]
        self._frame, self._numeric = frame.iloc[order].reset_index(drop=True), numeric
        self._known, self._time = known[order], pd.Series(time_ms[order])
        self._apart = self._time.groupby(self._known).diff()
        self._regular = _near(self._apart, self._apart.median()).mean()

    def are_of_series(self, name: str) -> bool | None:
        """Whether this column's entries are series; None if the evidence is not clear."""
        label, is_number = codes(self._frame, [name]), name in self._numeric
        group = self._known * (label.max() + 1) + label
        own = self._time.groupby(group).diff()
        turns = own > self._apart  # another entry's row came between this and its own last
        if turns.sum() < _FEWEST_TURNS or 4 * label.max() > len(label):
            return False
        usual = own.groupby(group).transform("median")
        steady = _near(own, usual)
        # A status that comes and goes does not keep a clock of its own across the others' rows.
        clocked = steady[turns].mean() > (0.8 if is_number else 0.55)
        if clocked and steady.sum() / own.count() > self._regular + 0.2:
            return True
        if not clocked and (is_number or self._regular > 0.4 or turns.mean() < 0.2):
            return False
        roughness = self._roughness(name, group, turns)
        if not clocked:
            return None if roughness > _ROUGH else False  # devices that report at will, or a status
        if (usual[turns] % DAY_MS == 0).mean() > 0.5:  # such as a weekday, or an hour of the day
            return None if roughness > 2 * _ROUGH and not is_number else False
        if roughness > _ROUGH:
            return None if is_number else True
        # Minutes and sequence numbers cycle too, but within the hour or through many values.
        counts = is_number and (label.max() > 3 or (usual[turns] % HOUR_MS == 0).mean() > 0.5)
        return None if roughness > _SMOOTH and not counts else False

    def _roughness(self, name: str, group: np.ndarray, turns: pd.Series) -> float:
        """How much more a channel jumps from the row before than from its entry's own last."""
        ratios, fixed = [], False
        for channel in (other for other in self._numeric if other != name):
            cells = self._frame[channel]
            if is_text(cells):
                cells = cells.str.replace(r"^([-+]?\d*)[.,]?(\d*).*", r"\1.\2", regex=True)
            values = as_floats(cells)
            across, within = (
                values.groupby(by).diff().abs()[turns].mean() for by in (self._known, group)
            )
            if within > 0:
                ratios.append(across / within)
            fixed |= across > 0 and within == 0
        # A column that is fixed for each entry may be its code, so it counts only if none varies.
        return max(ratios, default=np.inf if fixed else 0)


def _near(apart: pd.Series, usual: pd.Series | float) -> pd.Series:
    return (apart - usual).abs() <= 0.15 * usual


def _shortest_usual(apart: np.ndarray) -> float:
    return np.quantile(apart[apart > 0], 0.25, method="lower")


def _untangles(label: np.ndarray, known: np.ndarray, time_ms: np.ndarray, on_grid: bool) -> bool:
    rows = label < _SAMPLE_SERIES
    label, known, time_ms = label[rows], known[rows], time_ms[rows]
    within = intervals(known * _SAMPLE_SERIES + label, time_ms)
    if 2 * len(within) < len(label) or not within.any():
        return False
    step = _shortest_usual(within)
    close = 1 if on_grid else 0.6 * step
    before, after = (np.mean(apart < close) for apart in (intervals(known, time_ms), within))
    regular = np.mean(np.abs(within - step) < step / 3)
    # The fewer times are tangled, the more regular the series have to be, to rule out chance.
    return bool(before > max(0.01, 10 * after) and regular > (0.3 if before > 0.3 else 0.8))
