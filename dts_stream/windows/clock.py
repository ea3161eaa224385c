"""How far the source has been read, in time. A sensor is silent only if we would have heard it."""

import msgspec

# A source that reports less often than this, or lies further behind, has stalled or has a backlog.
STALL_MS = 12_000


class Clock(msgspec.Struct, array_like=True):
    now_ms: float = 0
    level_ms: float = 0  # all that was sent before this time has been read
    silence_ms: float = 0  # runs with `level_ms`, but only while that keeps up with `now_ms`

    def advance(self, now_ms: float, level_ms: float) -> None:
        gain_ms, was_level = level_ms - self.level_ms, not self.behind
        self.now_ms, self.level_ms = now_ms, level_ms
        if was_level and not self.behind and 0 < gain_ms <= STALL_MS:
            self.silence_ms += gain_ms

    @property
    def behind(self) -> bool:
        return self.now_ms - self.level_ms > STALL_MS

    @property
    def arrival_ms(self) -> float:
        """The present on the silence clock, which itself is only as far as the level."""
        return self.silence_ms + (0 if self.behind else max(self.now_ms - self.level_ms, 0))
