"""The `[input]`, `[output]`, `[kafka]` and `[limits]` sections."""

from dts_stream.config.base import Section


class InputConfig(Section, frozen=True):
    topic: str = "sensor-readings"


class OutputConfig(Section, frozen=True):
    topic: str = "filled-series"
    dead_letter_topic: str = "dead-letters"
    parts: bool = False


class KafkaConfig(Section, frozen=True):
    bootstrap_servers: str = ""
    group: str = "dts-stream"


class LimitsConfig(Section, frozen=True):
    message_bytes: int = 1_000_000
