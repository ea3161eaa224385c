"""The `[windows]` section. Every length is in grid steps."""

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

MAX_STEPS = 4096
MAX_LATENESS = 1_000_000


class WindowConfig(Section, frozen=True):
    window: int = 32
    lookahead: int = 16
    lateness: int | None = None  # by default it follows from each series' step
    horizon: int = 12
    max_gap: int = 48

    def __post_init__(self) -> None:
        if self.lateness is not None and not 0 <= self.lateness <= MAX_LATENESS:
            raise DtsError(f"lateness is {self.lateness}, but must be from 0 to {MAX_LATENESS:,}")
        for key in ("window", "lookahead", "horizon", "max_gap"):
            value, least = getattr(self, key), 1 if key == "window" else 0
            if not least <= value <= MAX_STEPS:
                raise DtsError(f"{key} is {value}, but must be from {least} to {MAX_STEPS} steps")
