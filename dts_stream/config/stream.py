"""The `[input]`, `[output]`, `[kafka]` and `[limits]` sections."""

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


class InputConfig(Section, frozen=True):
    """A path names a field of a message, with dots between the levels."""

    topic: str = "sensor-readings"
    format: Literal["json", "narrow", "telegraf", "influx"] = "json"
    series: str | tuple[str, ...] = ()
    time: str = ""
    fields: dict[str, str] = field(default_factory=dict)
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
        if bool(self.quality) != bool(self.good_quality):
            raise DtsError("quality and good_quality go together: set both or neither")
        for channel, (low, high) in self.valid.items():
            if not low <= high:
                raise DtsError(f"valid.{channel} is [{low}, {high}], but must be [low, high]")
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise DtsError(f"timezone is {self.timezone!r}, not a name like Europe/Oslo") from None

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
    format: Literal["window", "rows"] = "window"
    key: Literal["series", "id"] = "series"
    parts: bool = False
    coalesce_s: Seconds = 1.0

    def __post_init__(self) -> None:
        check_topic(self.topic)
        check_topic(self.dead_letter_topic)


class Secret(Section, frozen=True):
    """Where a worker finds a secret. The secret itself is never part of the config."""

    env: str = ""
    file: str = ""

    def __post_init__(self) -> None:
        if bool(self.env) == bool(self.file):
            raise DtsError('give either { env = "NAME" } or { file = "PATH" }')


class KafkaConfig(Section, frozen=True):
    bootstrap_servers: str = ""
    group: str = "dts-stream"
    state_topic: str = ""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: Secret | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    username: str | Secret | None = None
    password: Secret | None = None
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "lz4"
    commit_s: Seconds = 5.0
    session_timeout_s: Annotated[float, Meta(ge=1, le=120)] = 10.0

    def __post_init__(self) -> None:
        if not self.group:
            raise DtsError("group is empty, but must name a consumer group")
        if self.state_topic:
            check_topic(self.state_topic)
        sasl, login = "SASL" in self.security_protocol, (self.username, self.password)
        if sasl and not all(login):
            raise DtsError(f"{self.security_protocol} needs a username and a password")
        if any(login) and not sasl:
            raise DtsError('username and password need security_protocol = "SASL_SSL"')
        if (self.ca_file or self.cert_file) and "SSL" not in self.security_protocol:
            raise DtsError('ca_file and cert_file need security_protocol = "SSL" or "SASL_SSL"')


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
