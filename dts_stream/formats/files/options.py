"""What a user may say about a table. Whatever is left unsaid is inferred."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal


@dataclass(frozen=True)
class ReadOptions:
    time: str | Sequence[str] = ()  # one column, or the several that the time is split over
    key: str | Sequence[str] = ()  # the columns that tell series apart; "" means none do
    step: str | timedelta | None = None
    timezone: str | None = None
    missing: str | float | Sequence[str | float] = ()
    keep: str | float | Sequence[str | float] = ()  # real, though they look like sentinels
    channel: str | Sequence[str] = ()
    tag: str | None = None  # in a narrow table, the column of channel names
    value: str | None = None  # and the column of their numbers
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None


def listed(option: object) -> list[str]:
    """An option that takes one value or several."""
    several = isinstance(option, Sequence) and not isinstance(option, str)
    return [str(value) for value in (option if several else [option])]  # type: ignore[attr-defined]
