"""Which columns tell series apart, and whether channels are columns or rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import as_floats, is_text, plain, quoted, require, spread
from dts_stream.formats.files.keys import codes, find_key
from dts_stream.formats.files.options import ReadOptions, listed

_THINGS = "series|device|station|site|asset|host|machine|meter|node|sensor|item|entity"
_KEY = re.compile(rf"({_THINGS})s?(id|name|key|no|code)?|key|id|uniqueid")
_TAG = re.compile(
    r"(tag|channel|variable|metric|field|parameter|signal|sensor|quantity)(id|name)?|name|measurement"
)
_VALUE = re.compile("value|val|reading|result")
_ROW_NUMBER = re.compile(
    r"(column|unnamed)\d+|no|nr|n|id|index|idx|row(id|num|number)?|record|seq|"
)
_ID = re.compile(r"(?i)[_ ]id$")
_SERIAL_RANGE = 1e11, 1e24  # from a UPC's 12 digits to an ICCID's 22


@dataclass(frozen=True)
class Roles:
    keys: list[str]
    tag: str | None  # set for a narrow table, whose one column of numbers is `values[0]`
    values: list[str]

    @property
    def read(self) -> list[str]:
        return [*self.keys, *([self.tag] if self.tag else []), *self.values]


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
        labels, settled = [n for n in labels if n not in keys], [*channels, *keys, value or ""]
        keys += find_key(frame, labels, numeric, settled, known, time_ms)
    if value:
        return Roles(keys, tag, [value])
    if channels:
        return Roles(keys, None, list(channels))
    measured = [name for name in numeric if name not in keys and not _ID.search(name)]
    series = codes(frame, keys)
    measured = [name for name in measured if not _is_serial_number(frame[name], series)]
    return Roles(keys, None, measured)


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


def _is_serial_number(column: pd.Series, series: np.ndarray) -> bool:
    """Long whole numbers that a series keeps, or that are too long to be held exactly."""
    if (as_floats(column.iloc[:100]) < _SERIAL_RANGE[0]).any():
        return False
    sample = as_floats(spread(column)).dropna()
    if sample.empty or not (sample.between(*_SERIAL_RANGE) & (sample % 1 == 0)).all():
        return False
    if column.dtype.kind != "f" and spread(column).astype(str).str.fullmatch(r"\d{17,}").all():
        return True
    # A meter may be exchanged now and then; a count changes all the time.
    changes = pd.Series(pd.factorize(column)[0]).groupby(series).nunique().sum() - series.max() - 1
    return bool(changes <= min(len(column) / 20, 3 * (series.max() + 1)))
