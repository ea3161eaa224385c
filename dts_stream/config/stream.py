"""The `[input]`, `[output]` and `[limits]` sections."""

import re
from datetime import date
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta, field

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
RECORD_TIME = "@kafka"  # as `input.time`: the Kafka record's own time
FRAMED_FORMATS = "avro", "protobuf", "json-schema"  # in Confluent's wire format


class InputConfig(Section, frozen=True):
    """A path names a field of a message, with dots between the levels."""

    topic: str = "sensor-readings"
    format: Literal["json", "narrow", "telegraf", "influx", "avro", "protobuf", "json-schema"] = (
        "json"
    )
    series: str | tuple[str, ...] = ()
    time: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    narrow: bool = False  # for the FRAMED_FORMATS: one channel a message, as the format "narrow"
    tag: str = "tag"
    value: str = "value"
    quality: str = ""
    good_quality: tuple[str | bool | int, ...] = ()
    missing: tuple[float | dict[str, float], ...] = ()  # for every channel, or for those named
    valid: dict[str, tuple[float, float]] = field(default_factory=dict)
    time_unit: Literal["auto", "s", "ms", "us", "ns"] = "auto"
    timezone: str = "UTC"
    time_floor: date = date(2000, 1, 1)
    max_ahead_s: Seconds = 86_400

    def __post_init__(self) -> None:
        check_topic(self.topic)
        if self.narrow and self.format in ("telegraf", "influx"):
            raise DtsError(f"narrow does not go with the format {self.format}")
        if bool(self.quality) != bool(self.good_quality):
            raise DtsError("quality and good_quality go together: set both or neither")
        for channel, (low, high) in self.valid.items():
            if not low <= high:
                raise DtsError(f"valid.{channel} is [{low}, {high}], but must be [low, high]")
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise DtsError(f"timezone is {self.timezone!r}, not a name like Europe/Oslo") from None

    @property
    def is_narrow(self) -> bool:
        return self.narrow or self.format == "narrow"

    def named_channels(self) -> dict[str, str]:
        """Each channel that a setting names, with that setting's key."""
        coded = [name for code in self.missing if isinstance(code, dict) for name in code]
        named = {"fields": list(self.fields), "valid": list(self.valid), "missing": coded}
        return {name: key for key, names in named.items() for name in names}

    def missing_in(self, channel: str) -> list[float]:
        codes = (code.get(channel) if isinstance(code, dict) else code for code in self.missing)
        return [code for code in codes if code is not None]

    def quality_path(self, channel: str) -> str:
        path = self.fields.get(channel, channel)
        return self.quality.replace("{parent}", path.rpartition(".")[0]).replace("{path}", path)


class OutputConfig(Section, frozen=True):
    topic: str = "filled-series"
    dead_letter_topic: str = "dead-letters"
    live_topic: str = ""
    format: Literal["window", "rows"] = "window"
    encoding: Literal["json", "avro", "connect"] = "json"
    key: Literal["series", "id"] = "series"
    parts: bool = False
    coalesce_s: Seconds = 1.0

    def __post_init__(self) -> None:
        check_topic(self.topic)
        check_topic(self.dead_letter_topic)
        if self.live_topic:
            check_topic(self.live_topic)

    @property
    def topics(self) -> list[str]:
        return [name for name in (self.topic, self.dead_letter_topic, self.live_topic) if name]


class LimitsConfig(Section, frozen=True):
    message_bytes: Count = 1_000_000
    nesting: Annotated[int, Meta(ge=3, le=200)] = 32
    channels: Count = 4096
    series_channels: Count = 2048
    kinds: Count = 1000
    series: Count = 200_000
    series_bytes: Count = 1024
    memory_mb: Count = 2000
    open_readings: Count = 1_000_000  # has no effect, and is accepted from released settings
    expire_s: Seconds | None = None


def check_topic(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise DtsError(f"the topic {name!r} must be 1 to 249 letters, digits, '.', '_' or '-'")
