"""What a user may say about a table. Whatever is left unsaid is inferred."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from dts_stream.config.faults import find_fault
from dts_stream.errors import DtsError


@dataclass(frozen=True)
class ReadOptions:
    time: str | Sequence[str] = ()  # one column, or the several that the time is split over
    key: str | Sequence[str] = ()  # the columns that tell series apart; "" means none do
    step: str | timedelta | None = None
    timezone: str | None = None
    missing: str | float | Sequence[Any] | Mapping[str, Any] = ()  # VALUE, or CHANNEL=VALUE
    keep: str | float | Sequence[str | float] = ()  # real, though they look like sentinels
    channel: str | Sequence[str] = ()
    tag: str | None = None  # in a narrow table, the column of channel names
    value: str | None = None  # and the column of their numbers
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    habitual: Literal["missing", "fill"] | None = None  # for steps that are absent by habit

    def __post_init__(self) -> None:
        for name in ("date_order", "decimal", "habitual"):
            if fault := find_fault(getattr(self, name), self.__annotations__[name], name):
                raise DtsError(fault)


class MissingCode(NamedTuple):
    channel: str | None  # None for every channel
    text: str
    number: float | None


def listed(option: object) -> list[str]:
    """An option that takes one value or several. A mapping gives `NAME=VALUE` for each."""
    if isinstance(option, Mapping):
        return [f"{name}={value}" for name, values in option.items() for value in listed(values)]
    if isinstance(option, Sequence) and not isinstance(option, str):
        return [text for value in option for text in listed(value)]
    return [str(option)]


def missing_codes(options: ReadOptions) -> list[MissingCode]:
    codes = []
    for given in listed(options.missing):
        channel, _, text = given.rpartition("=")
        channel, text = (channel, text) if channel and text else ("", given)
        codes.append(MissingCode(channel or None, text, next(iter(numbers_in(text)), None)))
    return codes


def numbers_in(option: object) -> list[float]:
    numbers = []
    for text in listed(option):
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".")))
    return numbers
