"""Rows that sum up other rows, though they have a time like any reading."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import holds_dates
from dts_stream.formats.files.channels import Measurements
from dts_stream.formats.files.dates import milliseconds, parse_column
from dts_stream.formats.files.options import ReadOptions, numbers_in
from dts_stream.formats.files.sentinels import spelt
from dts_stream.formats.files.step import intervals

_FEWEST_TERMS = 6  # fewer readings may add up to another by chance
_TOWERS = 3  # even a week's total is over so many times its highest day
_SUM_TOLERANCE = 0.002  # the total was taken before its terms were rounded


def find_totals(
    frame: pd.DataFrame,
    times: pd.Series,
    source: np.ndarray,
    values: np.ndarray,
    options: ReadOptions,
) -> np.ndarray:
    """Which rows are totals. `frame` has the columns beside the time; `source` is each row's."""
    found, time_ms = np.zeros(len(frame), bool), milliseconds(times)
    for name in filter(lambda name: holds_dates(frame[name]), frame):
        with suppress(DtsError):  # then it is not the other end of a period
            other = parse_column(frame[name], replace(options, time_format=None))
            other_ms = np.where(other.isna(), time_ms, milliseconds(other))
            found |= _span_others(source, time_ms, other_ms)
    return found | _add_up_others(source, values, found)


def refuse_subtotals(
    read: Measurements, source: np.ndarray, time_ms: np.ndarray, options: ReadOptions
) -> None:
    """Stop where two rows have one time, and the larger, which would be kept, is like no other."""
    shared = pd.DataFrame({"source": source, "time": time_ms}).duplicated(keep=False).to_numpy()
    if not 0 < shared.mean() < 0.5:
        return
    for i, column in enumerate(read.values.T):
        alone = pd.Series(np.where(shared, np.nan, column)).groupby(source)
        low, high = (alone.transform(end).to_numpy() for end in ("min", "max"))
        # A week's total, the smallest that exports have, is several times the highest day.
        wild = shared & (column > high + 2 * np.maximum(abs(high), high - low)) & (high > 0)
        rivals = pd.Series(column[shared]).groupby([source[shared], time_ms[shared]])
        wild[shared] &= rivals.transform("min").to_numpy() <= 2 * high[shared]
        wild &= (alone.transform("count").to_numpy() >= _FEWEST_TERMS) & ~np.isin(
            column, numbers_in(options.keep)
        )
        if wild.any():
            row = wild.argmax()
            name, value = read.names[i if read.channel is None else read.channel[row]], column[row]
            raise DtsError(
                f"{name!r} has two values at {time_ms[row].astype('datetime64[ms]')}, and "
                f"{spelt(value)} is far above all others, like a total; remove such rows, or give "
                f"--missing {f'{name}={spelt(value)}'!r}, or --keep {spelt(value)} if it is real"
            )


def _span_others(source: np.ndarray, time_ms: np.ndarray, other_ms: np.ndarray) -> np.ndarray:
    """Where rows are periods with two ends: those whose period takes in other rows'."""
    start, length = np.minimum(time_ms, other_ms), np.abs(other_ms - time_ms)
    apart, usual = intervals(source, start), np.median(length)
    step = np.median(apart[apart > 0]) if apart.any() else 0
    # A period lasts a step, or a last second or day less. A time of receipt is no period's end.
    abutting = abs(usual - step) <= 0.1 * step
    long = length > 1.5 * step
    if not (abutting or usual == 0) or np.mean(length == usual) < 0.6 or not long.any():
        return np.zeros(len(start), bool)
    rows = pd.DataFrame({"source": source, "start": start, "end": start + length})
    ordered = rows.sort_values(["source", "start", "end"], ascending=[True, True, False])
    following = ordered.groupby("source")["end"].shift(-1).sort_index()
    covers = long & (following < rows["end"]).to_numpy()
    return covers & (abutting | rows.duplicated(["source", "start"], keep=False).to_numpy())


@np.errstate(over="ignore", invalid="ignore")
def _add_up_others(source: np.ndarray, values: np.ndarray, skipped: np.ndarray) -> np.ndarray:
    """Each source's first or last row, if it holds the sum of the rest."""
    found = np.zeros(len(source), bool)
    if source.any():
        own = pd.Series(source)
        ends = np.flatnonzero(~own.duplicated() | ~own.duplicated(keep="last"))
    else:
        ends = np.array([0, len(source) - 1])
    for column in values.T:
        highest = np.fmax.reduce(column[1:-1][:50], initial=0)
        if len(ends) == 2 and not (column[ends] > _TOWERS * highest).any():
            continue  # the usual case, seen with no pass over the column
        terms = np.where(skipped | np.isnan(column), 0, column)
        total, at = terms[ends], source[ends]
        rest = (np.bincount(source, terms)[at] if source.any() else terms.sum()) - total
        for row in ends[(total > 0) & (np.abs(rest - total) <= _SUM_TOLERANCE * total)]:
            others = terms[(source == source[row]) & (np.arange(len(source)) != row)]
            # Readings of both signs may add up to anything, and a total towers over its terms.
            towers = others.min() >= 0 and terms[row] > _TOWERS * others.max()
            found[row] |= towers and np.count_nonzero(others) >= _FEWEST_TERMS
    return found
