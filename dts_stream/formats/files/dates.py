"""One column's cells as times. A cell that is none becomes NaT; an unclear order is refused."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import DATE, as_floats, is_text, mostly, spread
from dts_stream.formats.files.options import ReadOptions
from dts_stream.formats.times import per_second

COMPACT = r"(?:19|20)\d\d[01]\d[0-3]\d(?:[0-2]\d(?:[0-5]\d){0,2})?"
_OFFSET = r"(?i):\d\d(?:[.,]\d+)? ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)$"
_ZONE_NAME = r" [A-FH-Z][A-Z]{1,3}T$"
_SHORT_DATE = r"^(\d\d?)[-/. ](\d\d?)[-/. ](\d{4}|\d\d)"
# The lenient parser would swap the day and the month of these.
_UNSURE = r"\d\d?[-/.]\d|\d{4}[-/.](?:1[3-9]|[23]\d)"
_TO_ISO = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2", "ymd": r"\1-\2-\3"}


def parse_column(column: pd.Series, options: ReadOptions, unit: str = "auto") -> pd.Series:
    """`unit` is that of epoch times."""
    if column.dtype.kind == "M":
        return column
    if options.time_format:
        return parse_formatted([column], options.time_format)
    if is_text(column) and as_floats(spread(column)).isna().mean() > 0.5:
        return _parse_text(column.str.strip(), options)
    sample = spread(column).astype(str)
    if unit == "auto" and len(sample) and sample.str.fullmatch(COMPACT).all():
        return _to_datetime(column.astype(str), "%Y%m%d%H%M%S"[: len(sample.iloc[0]) - 2])
    numbers = as_floats(column)
    if serial := unit == "auto" and is_serial(numbers):
        time_ms = ((numbers - 25_569) * 86_400).round() * 1000
    else:
        time_ms = numbers * 1000 / per_second(numbers.median(), unit)
    return pd.to_datetime(time_ms.round().clip(-9e12, 9e12), unit="ms", utc=not serial)


def parse_formatted(columns: list[pd.Series], form: str) -> pd.Series:
    """Columns, joined with spaces, by a strptime format."""
    texts, pieces = [column.astype(str) for column in columns], form.split(" ")
    next_day = pd.Series(False, columns[0].index)
    for i, piece in enumerate(pieces if len(pieces) == len(texts) else ()):
        if re.fullmatch("(%[YymdjHMS])+", piece):
            # A number has lost its leading zeros, and strptime would take 130 for 13:00.
            width = len(piece) + 2 * piece.count("Y") + piece.count("j")
            texts[i] = texts[i].str.removesuffix(".0")
            texts[i] = texts[i].str.zfill(width).where(texts[i] != "", "")
            if piece.startswith("%H"):
                next_day = texts[i].str.fullmatch("240*", na=False)
                texts[i] = texts[i].mask(next_day, "0" * width)
    times = _to_datetime(joined(*texts), form)
    return times + pd.to_timedelta(next_day.astype(int), unit="D") if next_day.any() else times


def joined(first: pd.Series, *rest: pd.Series) -> pd.Series:
    text = first.astype(str)
    for column in rest:
        text = text + " " + column.astype(str)
    return text.rename(first.name)


def written_offsets(column: pd.Series) -> np.ndarray | None:
    """Each cell's UTC offset in ms, if these are times with more than one."""
    if not (is_text(column) and re.search(_OFFSET, str(column.iloc[0]))):
        return None
    codes, endings = pd.factorize(column.str[-6:])
    parts = pd.Series(endings).str.extract(r"([+-])(\d\d):?(\d\d)?$").fillna("0")
    minutes = (parts[1].astype(int) * 60 + parts[2].astype(int)) * np.where(parts[0] == "-", -1, 1)
    return 60_000 * minutes.to_numpy()[codes] if minutes.nunique() > 1 else None


def milliseconds(times: pd.Series) -> np.ndarray:
    return pd.DatetimeIndex(times).as_unit("ms").asi8


def is_serial(numbers: pd.Series) -> bool:
    """Whether these could be a spreadsheet's days since 1899-12-30."""
    return 25_000 < numbers.min() <= numbers.max() < 75_000


def _parse_text(text: pd.Series, options: ReadOptions) -> pd.Series:
    if mostly(text, ".*" + _ZONE_NAME):
        if not options.timezone:
            raise DtsError(f"{text.iloc[0]!r} abbreviates its zone; name that with --timezone")
        text = text.str.replace(_ZONE_NAME, "", regex=True)
    zoned = text.str.contains(_OFFSET, na=False)
    if zoned.any() and not zoned.all():
        odd = text[zoned != (zoned.mean() > 0.5)].iloc[0]
        raise DtsError(f"only some of the times have a UTC offset; see {odd!r}")
    if mostly(text, _SHORT_DATE):
        text = _to_iso(text, options.date_order or _date_order(text))
    midnight = text.str.contains(r"[ T]24:00", na=False)
    text = text.str.replace(r"([ T])24:00", r"\g<1>00:00", regex=True) if midnight.any() else text
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(str(text.iloc[len(text) // 2]))
    iso = mostly(text, r"\d{4}-[-+\d:.TZ ]+$")
    times = _to_datetime(text, "ISO8601" if iso else guess or "mixed")
    # Spreadsheets drop the time at midnight, and loggers the fraction on a whole second.
    odd = times.isna() & text.str.match(DATE, na=False) & ~text.str.match(_UNSURE, na=False)
    if odd.any():
        times = times.dt.as_unit("us").fillna(_to_datetime(text[odd], "mixed"))
    return times + pd.to_timedelta(midnight.astype(int), unit="D") if midnight.any() else times


def _date_order(text: pd.Series) -> str:
    """The only order in which all are dates, or the only one in which the days follow on."""
    days = text.str[:10].drop_duplicates().str.extract(f"({_SHORT_DATE})")[0].dropna()
    days = days.drop_duplicates()
    read = {order: _to_datetime(_to_iso(days, order), "%Y-%m-%d").dropna() for order in _TO_ISO}
    # The wrong order turns a night into a month or a year, and so stretches the dates out.
    span = {order: (d.max() - d.min()).days + 1 if len(d) else np.inf for order, d in read.items()}
    best, other = sorted(("dmy", "mdy"), key=lambda order: (-len(read[order]), span[order]))
    if len(read["ymd"]) == len(days) and 5 * span["ymd"] < span[best]:
        return "ymd"
    if len(read[other]) < len(days) or read[other].equals(read[best]):
        return best
    if days.str.contains(".", regex=False).all():
        return "dmy"
    if text.nunique() > 2 * len(days) and 5 * span[best] < span[other]:
        return best
    raise DtsError(
        f"{days.iloc[-1]!r} in column {text.name!r} may be day first or month first; "
        "give --date-order dmy or --date-order mdy"
    )


def _to_iso(text: pd.Series, order: str) -> pd.Series:
    iso = text.str.replace(_SHORT_DATE, _TO_ISO[order], regex=True)
    iso = iso.str.replace(r"^([7-9]\d-)", r"19\1", regex=True)
    return iso.str.replace(r"^(\d\d-)", r"20\1", regex=True)


def _to_datetime(text: pd.Series, form: str) -> pd.Series:
    """Times with one offset keep it; with several, they become UTC."""
    zoned = text[text.str.contains(_OFFSET, na=False)]
    several = zoned.str.replace(r".*\d ?([-+][\d:]+|[a-zA-Z]+)$", r"\1", regex=True).nunique() > 1
    try:
        with warnings.catch_warnings(action="ignore"):
            return pd.to_datetime(text, format=form, utc=several, errors="coerce")
    except (ValueError, re.error) as error:
        raise DtsError(f"column {text.name!r} cannot be read as times: {error}") from None
