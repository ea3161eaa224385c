"""The `[channels.NAME]` sections: what training is told about a channel, and the model keeps."""

from math import inf, nan
from typing import Literal

from dts_stream.config.base import Section
from dts_stream.errors import DtsError


class ChannelConfig(Section, frozen=True):
    """`min` and `max` bound estimates, never measurements. `period` is an angle's full turn."""

    kind: Literal["gauge", "counter", "state", "angle", "held"] = "gauge"
    min: float | None = None
    max: float | None = None
    period: float = 360.0

    @property
    def bounds(self) -> tuple[float, float]:
        return -inf if self.min is None else self.min, inf if self.max is None else self.max

    @property
    def turn(self) -> float:
        """An angle's period, and NaN for any other kind."""
        return self.period if self.kind == "angle" else nan

    def __post_init__(self) -> None:
        if not self.bounds[0] < self.bounds[1]:
            raise DtsError(f"min is {self.min}, but must be below max, {self.max}")
        if not self.period > 0:
            raise DtsError(f"period is {self.period}, but must be above 0")
