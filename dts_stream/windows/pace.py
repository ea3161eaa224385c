"""When a series' readings usually arrive, and how far its live rows have come."""

import msgspec

from dts_stream.windows.rules import NEVER

SAMPLES, FEWEST_SAMPLES = 8, 3
# Of the time that they span, by which the delays of a live series differ. A replay at 1.3 times
# real time or more lies beyond, and a clock that is merely wrong does not.
_DRIFT = 0.2
# Messages of one step that came in one batch may come in two next time, a poll apart.
_LEAST_SPREAD_MS, _SPREAD_KEPT = 100.0, 0.95


class Pace(msgspec.Struct, array_like=True, gc=False):
    """Times are by the wall clock."""

    phase_ms: int
    heard: int  # the newest step that has a reading
    sent: int  # the newest step whose row went out, or was passed over
    since: int = -NEVER  # rows went out for all the steps from here to `sent`
    online: bool = False
    waiting: dict[int, float] = {}  # steps that have a reading to send, and when
    delay_ms: float = 0  # from a step's time to its first message
    samples: list[tuple[int, float]] = []  # of that: a step's time, and its arrival
    # Of the step `heard`:
    first_ms: float = 0
    channels: bytes = b""  # 1 for each that has come
    revision: int = 0  # of its last row
    spread_ms: float = 0  # how long a step's messages take, where they bring a few channels each

    def sample(self, time_ms: int, arrival_ms: float, step_ms: int, fresh_ms: float) -> bool:
        """Learn from a step's arrival. Returns whether the series has moved to another time."""
        samples, before_ms = self.samples, self.delay_ms
        if samples:
            last_ms, waited_ms = samples[-1][0], arrival_ms - samples[-1][1]
            if time_ms < last_ms and waited_ms > fresh_ms:
                samples.clear()  # nothing newer comes, so its clock may have gone back
            elif time_ms <= last_ms or waited_ms < step_ms / 2:  # late, or in the same upload
                return False
        samples.append((time_ms, arrival_ms))
        del samples[:-SAMPLES]
        for first, (then_ms, arrived_ms) in enumerate(samples[: 1 - FEWEST_SAMPLES]):
            if abs(arrival_ms - arrived_ms - (time_ms - then_ms)) <= _DRIFT * (time_ms - then_ms):
                delays = sorted([arrived - at for at, arrived in samples[first:]])
                self.delay_ms = delays[len(delays) * 5 // 8]  # high, but past two stragglers
                break
        return abs(self.delay_ms - before_ms) > fresh_ms

    def begin_step(self, step: int, arrival_ms: float, channels: bytes) -> None:
        self.heard, self.first_ms, self.channels, self.revision = step, arrival_ms, channels, 0
        if self.spread_ms:
            self.spread_ms *= _SPREAD_KEPT * (self.spread_ms > _LEAST_SPREAD_MS / 2)

    def add_channels(self, channels: bytes, arrival_ms: float, step_ms: int) -> bool:
        """Note a further message of the step `heard`. Returns whether it has a new channel."""
        before = int.from_bytes(self.channels, "little")
        if (both := before | int.from_bytes(channels, "little")) == before:
            return False
        self.channels = both.to_bytes(len(channels), "little")
        spread_ms = max(1.5 * (arrival_ms - self.first_ms), _LEAST_SPREAD_MS, self.spread_ms)
        self.spread_ms = min(spread_ms, step_ms / 2)
        return True
