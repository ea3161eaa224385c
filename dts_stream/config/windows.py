"""The `[windows]` section. Every length is in grid steps."""

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

MAX_STEPS = 4096


class WindowConfig(Section, frozen=True):
    window: int = 32
    lookahead: int = 16
    lateness: int = 48
    horizon: int = 12
    max_gap: int = 48

    def __post_init__(self) -> None:
        for key in self.__struct_fields__:
            value, least = getattr(self, key), 1 if key == "window" else 0
            if not least <= value <= MAX_STEPS:
                raise DtsError(f"{key} is {value}, but must be from {least} to {MAX_STEPS} steps")
