"""The `[metrics]` section."""

from dts_stream.config.base import Section


class MetricsConfig(Section, frozen=True):
    host: str = "127.0.0.1"
    port: int = 9464
