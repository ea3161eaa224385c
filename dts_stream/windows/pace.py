"""When a series' readings usually arrive, and how far its live rows have come."""

import msgspec

from dts_stream.windows.rules import NEVER

SAMPLES, FEWEST_SAMPLES = 8, 3
# Of the time between two arrivals, by which their delays may differ: for neighbours, where jitter
# counts for much, and over all the samples. A replay or a backlog gains more on real time.
_JITTER, _DRIFT = 0.5, 0.2
# Messages of one step that came in one batch may come in two next time, a poll apart.
_LEAST_SPREAD_MS, _SPREAD_KEPT = 100.0, 0.95

Arrival = tuple[int, float]  # a step's time, and when its first message came


class Pace(msgspec.Struct, array_like=True, gc=False):
    """Times are by the wall clock."""

    phase_ms: int
    heard: int  # the newest step that has a reading
    sent: int  # the newest step whose row went out, or was passed over
    since: int = -NEVER  # rows went out for all the steps from here to `sent`
    online: bool = False
    waiting: dict[int, float] = {}  # steps that have a reading to send, and when
    delay_ms: float = 0  # from a step's time to its first message
    samples: list[Arrival] = []  # of that, from those that kept pace with the one before
    last: Arrival = NEVER, 0
    # Of the step `heard`:
    first_ms: float = 0
    channels: bytes = b""  # 1 for each that has come
    revision: int = 0  # of its last row
    spread_ms: float = 0  # how long a step's messages take, where they bring a few channels each

    def sample(self, time_ms: int, arrival_ms: float, step_ms: int, fresh_ms: float) -> bool:
        """Learn from a step's arrival. Returns whether the series has moved to another time."""
        (last_ms, then_ms), new = self.last, (time_ms, arrival_ms)
        # An older step is only late, unless nothing newer comes: the clock may have gone back.
        if time_ms == last_ms or arrival_ms - then_ms < (step_ms / 2, fresh_ms)[time_ms < last_ms]:
            return False
        keeps_pace, self.last, before_ms = _in_pace(self.last, new, _JITTER), new, self.delay_ms
        if not keeps_pace or last_ms == NEVER:
            return False
        self.samples = samples = [*self.samples[1 - SAMPLES :], new]
        for first, old in enumerate(samples[: 1 - FEWEST_SAMPLES]):
            if _in_pace(old, new, _DRIFT):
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


def _in_pace(old: Arrival, new: Arrival, share: float) -> bool:
    return abs(new[1] - old[1] - (new[0] - old[0])) <= share * (new[0] - old[0])
