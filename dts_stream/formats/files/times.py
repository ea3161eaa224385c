"""Find a table's time, in one column or several."""

import re
from typing import Any

import numpy as np
import pandas as pd

from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import (
    CLOCK,
    DATE,
    NAMELESS,
    TIME_NAME,
    as_floats,
    first_cell,
    holds_dates,
    is_text,
    mostly,
    plain,
    quoted,
    require,
    spread,
)
from dts_stream.formats.files.dates import (
    COMPACT,
    is_serial,
    joined,
    milliseconds,
    parse_column,
    parse_formatted,
)
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.settings import NO_SETTINGS

_PARTS = {
    "year": "year|yr|yyyy|yy|jahr",
    "month": "month|mon|mo|mm|monat",
    "day": "day|dy|dd|tag",
    "hour": "hour|hr|hh|stunde",
    "minute": "minute|min|mn|mm",
    "second": "second|sec|ss",
}
_CLOCK_NAME = "time|hhmm(ss)?|hrmn|uhrzeit"
_YEARS, _USUAL_YEARS = (1700, 2250), (1971, 2250)
_WILD_YEAR = r"(?:\d\d?[-/.]\d\d?[-/.])?(?:0\d|1[0-6]|2[3-9]|[3-9]\d)\d\d(?:[-/. T]\d|$)"
# Day zero of spreadsheets and of Unix, give or take a zone: what a clock that was never set shows.
_ZERO_DAYS = (("1899-12-29", "1900-01-02"), ("1969-12-31", "1970-01-02"))


def find_time(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """The columns of the date, which may be year, month and day, then those of the time of day."""
    if given := listed(options.time):
        split = given[0].split(",") if len(given) == 1 and given[0] not in frame else given
        return require(frame, split, "--time")
    dates = [name for name in frame if holds_dates(frame[name])]
    # 18.10.00 may be a date or a time of day; beside another date it is the latter.
    dates = [name for name in dates if not mostly(frame[name], CLOCK)] or dates[:1]
    parts = _parts(frame)
    if not dates and {"year", "month", "day"} <= set(parts):
        dates = list(parts.values())[:3]
    else:
        dates = dates or [name for name in frame if _is_numeric_time(frame[name])]
        dates = [_choose(frame, dates or _unnamed_epochs(frame))]
        if spread(frame[dates[0]]).astype(str).str.contains(r"[1-9]0?:\d\d|:0?[1-9]|^\d{9}").any():
            return dates
    others = [name for name in frame if name not in dates]
    clock = [name for name in others if mostly(frame[name], CLOCK)][:1]
    digits = [name for name in others if re.fullmatch(_CLOCK_NAME, plain(name))][:1]
    return dates + (
        clock or [parts[u] for u in ("hour", "minute", "second") if u in parts] or digits
    )


def has_time(frame: pd.DataFrame) -> bool:
    """Whether any column looks like a time, by its cells or by its name."""
    dated = any(holds_dates(frame[name]) or _is_numeric_time(frame[name]) for name in frame)
    return dated or {"year", "month", "day"} <= set(_parts(frame))


def calendar_columns(frame: pd.DataFrame) -> list[str]:
    """Columns that only repeat the time in numbers."""
    parts = _parts(frame)
    repeats = [name for unit, name in parts.items() if plain(name) == unit or "month" in parts]
    return repeats + [name for name in frame if _is_numeric_time(frame[name])]


def parse_time(
    frame: pd.DataFrame, names: list[str], options: ReadOptions, source: InputConfig = NO_SETTINGS
) -> pd.Series:
    """The rows' times as written: with a zone only if the table gives one.

    Rows whose time cannot be a reading's, such as the year 1 of an unset clock, are left out.
    """
    frame = frame[names]
    if is_text(frame[names[0]]) and mostly(frame[names[0]], DATE):
        frame = _without(frame, frame[names[0]].str.match(_WILD_YEAR, na=False))
    first, times = _assemble(frame, options, source.time_unit)
    wall = times.dt.tz_localize(None)
    if wall.hasnans or not _USUAL_YEARS[0] <= wall.min().year <= wall.max().year <= _USUAL_YEARS[1]:
        times = _without(times, _is_unset(wall))
        if (wrong := ~times.dt.year.between(*_YEARS)).any():
            raise DtsError(
                f"{first_cell(first, wrong)} is not a time; "
                "correct it, or give --time or --time-format"
            )
    if source.time_floor != NO_SETTINGS.time_floor:
        times = times[milliseconds(times) >= pd.Timestamp(source.time_floor).timestamp() * 1000]
        if times.empty:
            raise DtsError(f"all of its times are before input.time_floor, {source.time_floor}")
    return times


def _is_unset(wall: pd.Series) -> pd.Series:
    unset = wall.notna() & ~wall.dt.year.between(*_YEARS)
    for start, stop in _ZERO_DAYS:
        zero, year = wall.between(start, stop), pd.Timestamp(start).year
        # A history that does begin there goes on from there.
        if not wall[~zero].dt.year.between(year - 1, year + 2).any():
            unset |= zero
    return unset


def _without(rows: Any, unset: pd.Series) -> Any:
    """If most times are so, the fault is in how they are read."""
    return rows[~unset] if 0 < unset.mean() < 0.5 else rows


def _assemble(frame: pd.DataFrame, options: ReadOptions, unit: str) -> tuple[pd.Series, pd.Series]:
    """The cells to quote in an error, and the times, from all of the frame's columns."""
    first, *rest = (frame[name] for name in frame)
    if options.time_format and rest:
        return joined(first, *rest), parse_formatted([first, *rest], options.time_format)
    if len(rest) >= 2 and as_floats(first).between(0, 9999).all():
        year, month, day = map(as_floats, (first, *rest[:2]))
        year += np.select([year < 70, year < 100], [2000, 1900], 0)
        days = pd.to_datetime({"year": year, "month": month, "day": day}, errors="coerce")
        first, rest = days.rename(first.name), rest[2:]
    if len(rest) == 1 and (clock := _as_clock(rest[0])) is not None:
        first, rest = (
            joined(first.astype(str).str.replace(r"[T ]00:00.*", "", regex=True), clock),
            [],
        )
    times = parse_column(first, options, unit)
    for column, (part, most) in zip(rest, (("h", 24), ("min", 60), ("s", 60)), strict=False):
        if (wrong := ~as_floats(column).between(0, most)).any():
            raise DtsError(f"{first_cell(column, wrong)} is not part of a time; see --time")
        times = times + pd.to_timedelta(as_floats(column), unit=part)
    return first, times


def _choose(frame: pd.DataFrame, dates: list[str]) -> str:
    if not dates:
        raise DtsError(
            f"none of the columns {quoted(list(frame))} holds dates; name one with --time"
        )
    if len(dates) > 1:
        # A date of installation or export hardly varies.
        variety = {name: frame[name].nunique() for name in dates}
        dates = [name for name in dates if 2 * variety[name] >= max(variety.values())]
    usual = [name for name in dates if re.search("^(date)?time(stamp)?$|utc", plain(name))]
    if len(dates) > 1 and len(usual) != 1:
        raise DtsError(f"{quoted(dates)} could each be the time; choose one with --time")
    return (usual or dates)[0]


def _as_clock(column: pd.Series) -> pd.Series | None:
    """A time of day as 09:30:00, from that, 09.30.00, 930 or 93000. None for plain hours."""
    if mostly(column, CLOCK):
        return column.str.replace(r"^(\d+)\.(\d\d)\.", r"\1:\2:", regex=True)
    if not (latest := as_floats(column).max()) > 24:
        return None
    digits = column.astype(str).str.zfill(6 if latest > 2400 else 4)
    return digits.str.replace(r"^(\d\d)(\d\d)(\d\d)?$", r"\1:\2:\3", regex=True).str.rstrip(":")


def _parts(frame: pd.DataFrame) -> dict[str, str]:
    """The columns named for a unit of time. `min` alone is as likely a minimum."""
    found: dict[str, str] = {}
    for unit, pattern in _PARTS.items():
        names = [n for n in frame if re.fullmatch(pattern, plain(n)) and n not in found.values()]
        larger = {"minute": "hour", "second": "minute"}.get(unit)
        if names and (larger is None or larger in found):
            found[unit] = names[0]
    return found


def _is_numeric_time(column: pd.Series) -> bool:
    """Whether its name says time, and its numbers are an epoch's or a spreadsheet's."""
    name = str(column.name)
    if column.dtype.kind == "M" or not re.search(TIME_NAME, plain(name)):
        return False
    numbers = as_floats(spread(column))
    if is_serial(numbers):
        return bool(re.fullmatch("(date)?(time)?(stamp)?", plain(name)))
    return _is_epoch(numbers)


def _unnamed_epochs(frame: pd.DataFrame) -> list[str]:
    """The first column, and any with no name, if its numbers are an epoch's and tick steadily."""
    found = []
    for i, name in enumerate(frame):
        if (i == 0 or re.fullmatch(NAMELESS, name)) and _is_epoch(as_floats(spread(frame[name]))):
            ticks = np.diff(np.unique(as_floats(frame[name]).dropna()))
            if len(ticks) and np.mean(np.abs(ticks / np.median(ticks) - 1) < 0.05) >= 0.4:
                found.append(name)
    return found


def _is_epoch(numbers: pd.Series) -> bool:
    middle = numbers.quantile(0.5, "lower")
    epoch = any(3e8 < middle / 1000**power < 4e9 for power in range(4))
    return epoch or bool(re.fullmatch(COMPACT, f"{middle:.0f}"))
