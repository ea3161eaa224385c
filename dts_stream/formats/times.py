"""A message's time as epoch milliseconds, and back to text."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_TEXT = 64
_FOLD_REACH_MS = 1_500_000


class Refused(Exception):
    """A message or reading that goes to the dead letters. The argument is the reason's code."""


def parse_time(raw: object, unit: str, zone: ZoneInfo, record_ms: int) -> int:
    """Read an epoch number, ISO 8601 text or a datetime. One with no offset is in `zone`."""
    try:
        if type(raw) is str and len(raw) <= _MAX_TEXT:
            first, second = _from_text(raw, unit, zone)
        elif type(raw) is int or type(raw) is float:
            return _from_number(raw, unit)
        elif isinstance(raw, datetime):
            first, second = _from_datetime(raw, zone)
        else:
            raise Refused("no_time" if raw is None else "bad_time")
    except (ValueError, OverflowError):
        raise Refused("bad_time") from None
    if first == second:
        return first
    # The hour that repeats when clocks go back. Only the record's own time tells which is meant.
    for time_ms in (first, second):
        if abs(time_ms - record_ms) < min(_FOLD_REACH_MS, (second - first) / 2):
            return time_ms
    raise Refused("ambiguous_time")


@lru_cache(maxsize=4096)
def format_time(time_ms: int) -> str:
    text = (_EPOCH + time_ms * _MS).isoformat("T", "milliseconds" if time_ms % 1000 else "seconds")
    return text.removesuffix("+00:00") + "Z"


@lru_cache(maxsize=4096)
def epoch_ms(text: str) -> int:
    """The inverse of `format_time`."""
    return (datetime.fromisoformat(text) - _EPOCH) // _MS


def per_second(number: float, unit: str) -> int:
    """How many of an epoch time's units make a second."""
    if unit == "auto":
        # From 1973 to 5138 the four units do not overlap.
        unit = "s" if number < 1e11 else "ms" if number < 1e14 else "us" if number < 1e17 else "ns"
    return _PER_SECOND[unit]


def _from_number(number: float, unit: str) -> int:
    units = per_second(number, unit)
    return int((number * 2000 + units) // (2 * units))


@lru_cache(maxsize=4096)
def _from_text(text: str, unit: str, zone: ZoneInfo) -> tuple[int, int]:
    # Eight digits are a date.
    if len(text) != 8 and text.replace(".", "", 1).isdigit():
        return (_from_number(float(text) if "." in text else int(text), unit),) * 2
    return _from_datetime(datetime.fromisoformat(text.upper()), zone)


def _from_datetime(time: datetime, zone: ZoneInfo) -> tuple[int, int]:
    """The two instants that a time may mean. They differ only where the clocks change."""
    if time.tzinfo:
        return ((time - _EPOCH + _MS / 2) // _MS,) * 2
    first, second = (_from_datetime(time.replace(tzinfo=zone, fold=f), zone)[0] for f in (0, 1))
    if first > second:
        raise ValueError("the clocks skipped this time")
    return first, second
