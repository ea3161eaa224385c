"""The `[fleet]` section: which series are filled, and how. A pattern has `*`, `?` and `[abc]`."""

from fnmatch import fnmatchcase

from msgspec import field

from dts_stream.config.base import Section
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.stream import check_topic
from dts_stream.config.windows import duration_ms
from dts_stream.errors import DtsError


class Pin(Section, frozen=True):
    """What is not left to discovery, for the series whose names match."""

    match: str = "*"
    step: str = ""
    channels: tuple[str, ...] = ()
    kinds: dict[str, ChannelConfig] = field(default_factory=dict)
    model: str = ""

    @property
    def step_ms(self) -> int:
        return duration_ms(self.step) if self.step else 0

    def __post_init__(self) -> None:
        if self.step and not self.step_ms:
            raise DtsError(f"step is {self.step!r}, but must be a duration such as 500ms or 10min")
        if self.model and (self.step or self.channels or self.kinds):
            raise DtsError("a model has its own step, channels and kinds, so pin it alone")


class FleetConfig(Section, frozen=True):
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    pin: tuple[Pin, ...] = ()
    learn: bool = True
    model_topic: str = ""

    def __post_init__(self) -> None:
        if self.model_topic:
            check_topic(self.model_topic)

    def takes(self, series: str) -> bool:
        wanted = any(fnmatchcase(series, pattern) for pattern in self.include)
        return wanted and not any(fnmatchcase(series, pattern) for pattern in self.exclude)

    def pin_of(self, series: str) -> Pin:
        """The first that matches."""
        return next((pin for pin in self.pin if fnmatchcase(series, pin.match)), _FREE)


_FREE = Pin()
