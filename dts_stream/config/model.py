"""The `[model]` section, and the default for training. Needs no torch."""

from typing import Literal

from dts_stream.config.base import Section

Device = Literal["auto", "cpu", "cuda"]
BUDGET_S = 30.0  # for fine-tuning: most of the gain comes within it


class ModelConfig(Section, frozen=True):
    device: Device = "auto"
