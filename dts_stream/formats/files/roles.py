"""Which columns tell series apart, and whether channels are columns or rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import as_floats, is_text, plain, quoted, require, spread
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.step import intervals

_THINGS = "series|device|station|site|asset|host|machine|meter|node|sensor|item|entity"
_KEY = re.compile(rf"({_THINGS})s?(id|name|key|no|code)?|key|id|uniqueid")
_TAG = re.compile(
    r"(tag|channel|variable|metric|field|parameter|signal|sensor|quantity)(id|name)?|name|measurement"
)
_VALUE = re.compile("value|val|reading|result")
_ROW_NUMBER = re.compile(
    r"(column|unnamed)\d+|no|nr|n|id|index|idx|row(id|num|number)?|record|seq|"
)
_ANGLE = re.compile(r"(?i)(?<![a-z])wd(?![a-z])|dir(?![a-z])|direction|azimut|heading|bearing")
_ID = re.compile(r"(?i)[_ ]id$")
_SAMPLE_SERIES = 50


@dataclass(frozen=True)
class Roles:
    keys: list[str]
    tag: str | None  # set for a narrow table, whose one column of numbers is `values[0]`
    values: list[str]


def find_roles(
    frame: pd.DataFrame,
    numeric: list[str],
    time_ms: np.ndarray,
    options: ReadOptions,
    channels: Sequence[str],
) -> Roles:
    """Give roles to the columns beside the time. `channels` are those wanted, if known."""
    keys = require(frame, [name for name in listed(options.key) if name], "--key")
    free = [name for name in frame if name not in keys]
    numeric = [name for name in numeric if name in free and not _counts_rows(frame[name])]
    labels = [n for n in free if n not in channels and _is_label(frame[n], n in numeric)]
    tag, value = _narrow(frame, numeric, labels, options, channels)
    labels = [name for name in labels if name not in (tag, value)]
    if not listed(options.key):
        keys = [name for name in labels if _is_named_key(frame[name], name in numeric)]
        known = codes(frame, keys + ([tag] if tag else []))
        keys += _splitting(frame, [n for n in labels if n not in keys], numeric, known, time_ms)
    if value:
        return Roles(keys, tag, [value])
    measured = [name for name in numeric if name not in keys and not _ID.search(name)]
    return Roles(keys, None, list(channels) or measured)


def find_angles(channels: Sequence[str], values: np.ndarray) -> Iterator[str]:
    """Channels named for a direction, whose degrees do pass from 360 to 0."""
    for name, column in zip(channels, values.T, strict=True):
        degrees = column[~np.isnan(column)] if _ANGLE.search(name) else column[:0]
        if (np.abs(np.diff(degrees)) > 300).any() and 0 <= degrees.min() <= degrees.max() <= 360:
            yield name


def codes(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """A number for each distinct combination of these columns, in order of appearance."""
    if not names:
        return np.zeros(len(frame), np.int64)
    return frame.groupby(names, sort=False, dropna=False, observed=True).ngroup().to_numpy()


def _narrow(
    frame: pd.DataFrame,
    numeric: list[str],
    labels: list[str],
    options: ReadOptions,
    channels: Sequence[str],
) -> tuple[str | None, str | None]:
    """The tag and value columns of a narrow table."""
    values = [name for name in numeric if _VALUE.fullmatch(plain(name))]
    values = require(frame, [options.value], "--value") if options.value else values
    if options.tag:
        tags = require(frame, [options.tag], "--tag")
    elif channels:
        wide = any(name in frame for name in channels)
        tags = [] if wide else [n for n in labels if frame[n].astype(str).isin(channels).any()]
    else:
        tags = [name for name in labels if values and _TAG.fullmatch(plain(name))]
        # In `sensor, variable, value` the sensor is the series.
        tags = [name for name in tags if not _KEY.fullmatch(plain(name))] or tags
        tags = [name for name in tags if frame[name].nunique() > 1] or tags[:1]
    if not tags:
        if options.value:
            raise DtsError("--value needs --tag, the column that names each row's channel")
        return None, None
    values = values or [name for name in numeric if name not in tags]
    if len(tags) > 1:
        raise DtsError(f"{quoted(tags)} could each name the channels; choose one with --tag")
    if len(values) != 1:
        raise DtsError(f"{tags[0]!r} names the channels; name the column of numbers with --value")
    return tags[0], values[0]


def _counts_rows(column: pd.Series) -> bool:
    if not _ROW_NUMBER.fullmatch(plain(str(column.name))):
        return False
    numbers = as_floats(column.iloc[:1000])
    rises = numbers.diff().dropna()
    return bool((numbers % 1 == 0).all() and max((rises > 0).mean(), (rises < 0).mean()) > 0.9)


def _is_label(column: pd.Series, numeric: bool) -> bool:
    """Text, or whole numbers."""
    if not is_text(column):
        return column.dtype.kind in "iu"
    sample = spread(column)
    return len(sample) > 0 and not (numeric and sample.str.fullmatch(r"-?\d*[.,]\d+").any())


def _is_named_key(column: pd.Series, numeric: bool) -> bool:
    name = plain(str(column.name))
    # `meter` and `sensor` may as well be what is measured.
    if not _KEY.fullmatch(name) or (numeric and name in ("meter", "sensor")):
        return False
    return name == "series" or 2 * column.nunique() <= len(column)


def _splitting(
    frame: pd.DataFrame,
    labels: list[str],
    numeric: list[str],
    known: np.ndarray,
    time_ms: np.ndarray,
) -> list[str]:
    """The column, if any, that untangles interleaved or repeated times into regular series."""
    if not labels:
        return []
    apart = intervals(known, time_ms)
    if not apart.any():
        return []
    steps = apart[apart > 0] / np.quantile(apart[apart > 0], 0.25, method="lower")
    repeats, on_grid = np.mean(apart == 0), np.mean(np.abs(steps - steps.round()) < 0.1) > 0.95
    # Times on one grid are tangled only if they repeat: a weekday, say, splits them evenly too.
    tried = [] if on_grid and repeats < 0.01 else labels
    found = [name for name in tried if _untangles(codes(frame, [name]), known, time_ms, on_grid)]
    found = [name for name in found if name not in numeric] or found
    if len(found) > 1 and codes(frame, found).max() > codes(frame, found[:1]).max():
        raise DtsError(f"{quoted(found)} could each tell the series apart; choose with --key")
    text = [name for name in labels if name not in numeric and frame[name].nunique() > 1]
    if not found and text and repeats > 0.4:
        raise DtsError(
            f"{repeats:.0%} of the rows repeat a time; give --key for each of {quoted(text)} "
            "that tells the series apart, or --key '' if there is one series"
        )
    return found[:1]


def _untangles(label: np.ndarray, known: np.ndarray, time_ms: np.ndarray, on_grid: bool) -> bool:
    rows = label < _SAMPLE_SERIES
    label, known, time_ms = label[rows], known[rows], time_ms[rows]
    within = intervals(known * _SAMPLE_SERIES + label, time_ms)
    if 2 * len(within) < len(label) or not within.any():
        return False
    step = np.quantile(within[within > 0], 0.25, method="lower")
    close = 1 if on_grid else 0.6 * step
    before, after = (np.mean(apart < close) for apart in (intervals(known, time_ms), within))
    regular = np.mean(np.abs(within - step) < step / 3)
    # The fewer times are tangled, the more regular the series have to be, to rule out chance.
    return bool(before > max(0.01, 10 * after) and regular > (0.3 if before > 0.3 else 0.8))
