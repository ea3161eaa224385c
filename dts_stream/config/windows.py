"""The `[windows]` section. Every length is in grid steps, and `max_gap` may be a duration."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

MAX_STEPS = 4096
MAX_LATENESS = 1_000_000
MAX_GAP = 48
OTHERS = "*"  # in a table of `max_gap`, the channels that it does not name
_ENDLESS = 2**48  # steps: more than any series has, and safe to add to a step
_UNIT_MS = {"ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_LENGTH = re.compile(rf"([0-9]+)|([0-9]+(?:\.[0-9]+)?) ?({'|'.join(_UNIT_MS)})")

Length = int | str


class WindowConfig(Section, frozen=True):
    window: int = 32
    lookahead: int = 16
    lateness: int | None = None  # by default it follows from each series' step
    horizon: int = 12
    max_gap: Length | dict[str, Length] = MAX_GAP

    def __post_init__(self) -> None:
        if self.lateness is not None and not 0 <= self.lateness <= MAX_LATENESS:
            raise DtsError(f"lateness is {self.lateness}, but must be from 0 to {MAX_LATENESS:,}")
        for key in ("window", "lookahead", "horizon"):
            value, least = getattr(self, key), 1 if key == "window" else 0
            if not least <= value <= MAX_STEPS:
                raise DtsError(f"{key} is {value}, but must be from {least} to {MAX_STEPS} steps")
        for length in self.gap_table.values():
            _steps(length, 1)

    @property
    def gap_table(self) -> dict[str, Length]:
        """`max_gap` by channel, always with an entry for the OTHERS."""
        given = self.max_gap if isinstance(self.max_gap, dict) else {OTHERS: self.max_gap}
        return {OTHERS: MAX_GAP, **given}

    def with_gaps(self, lengths: Mapping[str, Length]) -> "WindowConfig":
        """With these entries laid on the `gap_table`."""
        table = self.gap_table | dict(lengths)
        replaced = replace(self, max_gap=table if len(table) > 1 else table[OTHERS])
        replaced.__post_init__()  # older versions of msgspec skip it
        return replaced

    def check_channels(self, channels: Sequence[str]) -> None:
        if unknown := [name for name in self.gap_table if name not in (OTHERS, *channels)]:
            named, present = (", ".join(map(repr, names)) for names in (unknown, channels))
            raise DtsError(f"max_gap names {named}, but the channels are {present}")

    def max_gaps(self, channels: Sequence[str], step_ms: int) -> tuple[int, ...]:
        """Each channel's `max_gap`, in whole steps."""
        steps = {name: _steps(length, step_ms) for name, length in self.gap_table.items()}
        return tuple(steps.get(name, steps[OTHERS]) for name in channels)


def _steps(length: Length, step_ms: int) -> int:
    if not (match := _LENGTH.fullmatch(str(length))):
        raise DtsError(
            f"max_gap is {length!r}, but must be 0 or more steps, or a duration such as 90min or 2d"
        )
    steps, amount, unit = match.groups()
    return min(int(steps) if steps else Fraction(amount) * _UNIT_MS[unit] // step_ms, _ENDLESS)


def duration_ms(text: str) -> int:
    """0 for what is no duration."""
    return _steps(text, 1) if (match := _LENGTH.fullmatch(text)) and match[2] else 0
