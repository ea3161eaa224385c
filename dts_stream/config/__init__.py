"""Settings: frozen, checked once, and read from one TOML file."""

from pathlib import Path
from typing import Any

import msgspec

from dts_stream.config.base import Section
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.faults import find_fault
from dts_stream.config.fleet import FleetConfig
from dts_stream.config.kafka import KafkaConfig
from dts_stream.config.metrics import MetricsConfig
from dts_stream.config.model import ModelConfig
from dts_stream.config.registry import RegistryConfig
from dts_stream.config.stream import InputConfig, LimitsConfig, OutputConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.errors import DtsError


class Config(Section, frozen=True):
    windows: WindowConfig = WindowConfig()
    channels: dict[str, ChannelConfig] = msgspec.field(default_factory=dict)
    model: ModelConfig = ModelConfig()
    fleet: FleetConfig = msgspec.field(default_factory=FleetConfig)
    input: InputConfig = msgspec.field(default_factory=InputConfig)
    output: OutputConfig = msgspec.field(default_factory=OutputConfig)
    kafka: KafkaConfig = msgspec.field(default_factory=KafkaConfig)
    limits: LimitsConfig = msgspec.field(default_factory=LimitsConfig)
    metrics: MetricsConfig = msgspec.field(default_factory=MetricsConfig)
    registry: RegistryConfig = RegistryConfig()


def load_config(path: str | Path | None = None, **overrides: dict[str, Any]) -> Config:
    """Read the file, if any, then lay each section's overrides on it. None leaves a key alone."""
    try:
        raw = msgspec.toml.decode(Path(path).read_text("utf-8-sig")) if path else {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DtsError(f"cannot read the config {path}: {error}") from None
    for section, values in overrides.items():
        if isinstance(raw.setdefault(section, {}), dict):
            raw[section] |= {key: value for key, value in values.items() if value is not None}
    try:
        return msgspec.convert(raw, Config)
    except msgspec.ValidationError as error:
        cause = find_fault(raw, Config) or error
        raise DtsError(f"bad setting: {cause}; see docs/configuration.md") from None
