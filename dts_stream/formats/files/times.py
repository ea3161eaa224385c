"""Find a table's time, in one column or several, and read it without guessing silently."""

import re
import warnings
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import (
    CLOCK,
    DATE,
    TIME_NAME,
    first_cell,
    is_text,
    mostly,
    plain,
    quoted,
    require,
    spread,
)
from dts_stream.formats.files.options import ReadOptions, listed

_PARTS = {
    "year": "year|yr|yyyy|yy|jahr",
    "month": "month|mon|mo|mm|monat",
    "day": "day|dy|dd|tag",
    "hour": "hour|hr|hh|stunde",
    "minute": "minute|min|mn|mm",
    "second": "second|sec|ss",
}
_OFFSET = r"(?i):\d\d(?:[.,]\d+)? ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)$"
_DAY_AND_MONTH = r"^(\d\d?)([-/.])(\d\d?)[-/.]\d\d"
_COMPACT = r"(?:19|20)\d\d[01]\d[0-3]\d(?:[0-2]\d(?:[0-5]\d){0,2})?"


def find_time(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """One column; or a date and a time of day; or year, month, day and so on."""
    if given := listed(options.time):
        split = given[0].split(",") if len(given) == 1 and given[0] not in frame else given
        return require(frame, split, "--time")
    dates = [name for name in frame if frame[name].dtype.kind == "M" or mostly(frame[name], DATE)]
    # 18.10.00 may be a date or a time of day; beside another date it is the latter.
    dates = [name for name in dates if not mostly(frame[name], CLOCK)] or dates[:1]
    parts = _parts(frame)
    if not dates and len(parts) >= 3 and "day" in parts:
        return list(parts.values())
    dates = dates or [name for name in frame if _is_numeric_time(frame[name])]
    if not dates:
        raise DtsError(
            f"none of the columns {quoted(list(frame))} holds dates; name one with --time"
        )
    if len(dates) > 1:
        # A date of installation or export hardly varies.
        variety = {name: frame[name].nunique() for name in dates}
        dates = [name for name in dates if 2 * variety[name] > max(variety.values())]
    if len(dates) > 1:
        usual = [name for name in dates if plain(name) in ("time", "timestamp", "datetime")]
        if len(usual) != 1:
            raise DtsError(f"{quoted(dates)} could each be the time; choose one with --time")
        dates = usual
    sample = spread(frame[dates[0]]).astype(str)
    if sample.str.contains(r"[1-9]\d?:\d\d|:[1-9]|:0[1-9]|^\d{9}").any():
        return dates
    clocks = [name for name in frame if name not in dates and mostly(frame[name], CLOCK)]
    return dates + (clocks[:1] or [parts[unit] for unit in list(_PARTS)[3:] if unit in parts])


def calendar_columns(frame: pd.DataFrame) -> list[str]:
    """Columns that only repeat the time in numbers."""
    parts = _parts(frame)
    repeats = list(parts.values()) if {"year", "month"} <= set(parts) else []
    return repeats + [name for name in frame if _is_numeric_time(frame[name])]


def parse_time(frame: pd.DataFrame, names: list[str], options: ReadOptions) -> pd.Series:
    """The rows' times as written: with a zone only if the table gives one."""
    first, *rest = (frame[name] for name in names)
    if len(rest) >= 2 and first.astype(str).str.fullmatch(r"\d\d(\d\d)?(\.0)?").all():
        year, month, day = (_whole(column) for column in (first, *rest[:2]))
        year += np.select([year < 69, year < 100], [2000, 1900], 0)
        times = pd.to_datetime({"year": year, "month": month, "day": day}, errors="coerce")
        rest = rest[2:]
    elif rest and mostly(rest[0], CLOCK):
        clock = rest.pop(0).str.replace(r"^(\d+)\.(\d\d)\.", r"\1:\2:", regex=True)
        first = (
            first.astype(str).str.replace(r"[T ]00:00.*", "", regex=True) + " " + clock
        ).rename(first.name)
        times = _parse_column(first, options)
    else:
        times = _parse_column(first, options)
    for column, unit in zip(rest, ("h", "min", "s"), strict=False):
        times = times + pd.to_timedelta(_whole(column), unit=unit)
    wrong = times.isna() | ~times.dt.year.between(1700, 2250)
    if wrong.any():
        raise DtsError(
            f"{first_cell(first, wrong)} is not a time; correct it, or give --time or --time-format"
        )
    return times


def localise(times: pd.Series, source: np.ndarray, timezone: str | None) -> pd.Series:
    """Put local times in their zone. `source` tells apart the sensors that each keep a clock."""
    if timezone is None:
        if times.dt.tz is None:
            _refuse_repeated_hour(times, source)
        return times
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DtsError(
            f"--timezone is {timezone!r}, but must be a name such as Europe/Berlin or UTC"
        ) from None
    if times.dt.tz is not None:
        return times.dt.tz_convert(zone)
    # When clocks go back an hour comes twice, and only the order of the rows tells which is which.
    unclear = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").isna()
    twice = pd.DataFrame({"source": source, "time": times})[unclear]
    twice = twice.iloc[:: -1 if times.iloc[0] > times.iloc[-1] else 1]
    newest = twice.groupby(["source", twice["time"].dt.date])["time"].cummax()
    second = (twice.duplicated() | (twice["time"] < newest)).reindex(times.index, fill_value=False)
    local = times.dt.tz_localize(zone, ambiguous=~second.to_numpy(), nonexistent="NaT")
    if local.isna().any():
        raise DtsError(
            f"{first_cell(times, local.isna())} is a time that clocks in {timezone} skipped; "
            "if the logger ignores daylight saving, give a fixed --timezone such as UTC"
        )
    return local


def _refuse_repeated_hour(times: pd.Series, source: np.ndarray) -> None:
    """Stop if times repeat only on the Sunday nights when clocks go back."""
    hour = (times.to_numpy().astype("datetime64[h]").view(np.int64) - 72) % 168  # from Sunday 00:00
    clocks, night = pd.DataFrame({"source": source, "time": times}, copy=False), hour < 4
    again = times[night][clocks[night].duplicated()]
    again = again[again.dt.month.isin([4, 10, 11])]
    if len(again) and len(again) == clocks.duplicated().sum():
        raise DtsError(
            f"the hour of {again.iloc[0]} comes twice, as when daylight saving ends; "
            "give the clock's --timezone, or --timezone UTC if these rows are mere repeats"
        )


def _parts(frame: pd.DataFrame) -> dict[str, str]:
    found: dict[str, str] = {}
    for unit, pattern in _PARTS.items():
        names = [n for n in frame if re.fullmatch(pattern, plain(n)) and n not in found.values()]
        if (
            names
            and (unit != "minute" or "hour" in found)
            and (unit != "second" or "minute" in found)
        ):
            found[unit] = names[0]
    return found


def _whole(column: pd.Series) -> pd.Series:
    return pd.to_numeric(column, errors="coerce").astype(float)


def _is_numeric_time(column: pd.Series) -> bool:
    """Whether its name says time, and its numbers are an epoch's or a spreadsheet's."""
    name = str(column.name)
    if column.dtype.kind == "M" or not re.search(TIME_NAME, plain(name)):
        return False
    numbers = _whole(spread(column))
    if _is_serial(numbers):
        return bool(re.fullmatch("(date)?(time)?(stamp)?", plain(name)))
    middle = numbers.quantile(0.5, "lower")
    epoch = any(3e8 < middle / 1000**power < 4e9 for power in range(4))
    return epoch or bool(re.fullmatch(_COMPACT, f"{middle:.0f}"))


def _is_serial(numbers: pd.Series) -> bool:
    """Whether these could be a spreadsheet's days since 1899-12-30."""
    return 25_000 < numbers.min() <= numbers.max() < 75_000


def _parse_column(column: pd.Series, options: ReadOptions) -> pd.Series:
    if column.dtype.kind == "M":
        return column
    if options.time_format:
        return _to_datetime(column.astype(str).str.strip(), options.time_format)
    if is_text(column) and _whole(spread(column)).isna().mean() > 0.5:
        return _parse_text(column.str.strip(), options.date_order)
    sample = spread(column).astype(str).str.strip()
    if len(sample) and sample.str.fullmatch(_COMPACT).all():
        return _to_datetime(
            column.astype(str).str.strip(), "%Y%m%d%H%M%S"[: len(sample.iloc[0]) - 2]
        )
    numbers = _whole(column)
    size = numbers.median()
    if _is_serial(numbers):
        time_ms, utc = ((numbers - 25_569) * 86_400).round() * 1000, False
    else:
        time_ms, utc = numbers * 1000.0 ** (1 - np.searchsorted([1e11, 1e14, 1e17], size)), True
    return pd.to_datetime(time_ms.round().where(time_ms.abs() < 9e12), unit="ms", utc=utc)


def _parse_text(text: pd.Series, order: str | None) -> pd.Series:
    if not mostly(text, _DAY_AND_MONTH):
        return _parse_dates(text, day_first=False)
    fields = pd.Series(text.str[:10].unique()).str.extract(_DAY_AND_MONTH).dropna()
    left, right = fields[0].astype(int), fields[2].astype(int)
    if order is None and left.max() > 12 and right.max() > 12:
        raise DtsError(f"column {text.name!r} mixes day-first and month-first dates; correct it")
    if order is None and (left.max() > 12 or right.max() > 12 or (fields[1] == ".").all()):
        order = "mdy" if right.max() > 12 else "dmy"
    if order is not None:
        if (right if order == "dmy" else left).max() > 12:
            raise DtsError(f"column {text.name!r} has dates that cannot be in --date-order {order}")
        return _parse_dates(text, day_first=order == "dmy")
    # Readings that run on through midnight settle it: the wrong order makes that night a month.
    short, long = sorted((_parse_dates(text, first) for first in (True, False)), key=_extent)
    if short.equals(long) or (
        short.nunique() > 2 * len(fields)
        and _extent(long) > 5 * _extent(short)
        and text.str.contains(":").any()
    ):
        return short
    raise DtsError(
        f"{first_cell(text, short != long)} may be day first or month first; "
        "give --date-order dmy or --date-order mdy"
    )


def _extent(times: pd.Series) -> pd.Timedelta:
    return times.max() - times.min()


def _parse_dates(text: pd.Series, day_first: bool) -> pd.Series:
    zoned = text.str.contains(_OFFSET, na=False)
    if zoned.any() and not zoned.all():
        odd = zoned != (zoned.mean() > 0.5)
        raise DtsError(f"{first_cell(text, odd)}: only some of the times have a UTC offset")
    midnight = text.str.contains(r"[ T]24:00", na=False)
    if midnight.any():
        text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True)
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(str(text.iloc[len(text) // 2]), dayfirst=day_first)
    iso = mostly(text, r"\d{4}-\d\d-\d\d") and not mostly(text, r".*[a-zA-Z]{2}$")
    times = _to_datetime(text, "ISO8601" if iso else guess or "mixed", day_first)
    # Spreadsheets drop the time at midnight, and loggers the fraction on a whole second.
    odd = times.isna() & text.str.match(DATE, na=False)
    if odd.any():
        times = times.dt.as_unit("us").fillna(_to_datetime(text[odd], "mixed", day_first))
    return times + pd.to_timedelta(midnight.astype(int), unit="D") if midnight.any() else times


def _to_datetime(text: pd.Series, form: str, day_first: bool = False) -> pd.Series:
    """Times with one offset keep it; with several, they become UTC."""
    offsets = text.str[-6:].nunique() > 1 and text.str.contains(r":\d\d.*[+-]\d\d:?\d\d$").any()
    if offsets:
        offsets = text.str.replace(r".*([+-]\d\d:?\d\d|Z)$", r"\1", regex=True).nunique() > 1
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.to_datetime(
                text, format=form, dayfirst=day_first, utc=bool(offsets), errors="coerce"
            )
    except (ValueError, re.error) as error:
        raise DtsError(f"column {text.name!r} cannot be read as times: {error}") from None
