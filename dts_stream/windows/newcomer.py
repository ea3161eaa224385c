"""A series' first readings, held until they show its step and its channels."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Protocol

import msgspec
import numpy as np

from dts_stream.windows.readings import DeviceKind, Fields, Readings, Schema
from dts_stream.windows.rules import Rules
from dts_stream.windows.step import is_regular, usual_step

# Readings of one channel. No window closes on fewer than the first, so waiting for them costs no
# time. If they are irregular, twice as many are waited for, and if shuffled too, up to the last.
FIRST_LOOK, LAST_LOOK = 17, 1088
MOST_READINGS = 100_000
_SHUFFLED = 0.2  # of the readings, at least, go against the order of the rest


class Newcomer(msgspec.Struct, array_like=True):
    readings: list[tuple[int, int, Fields]] = []  # each with its time, and its message's
    counts: dict[str, int] = {}  # by field
    look_at: int = FIRST_LOOK
    moved_ms: float = 0  # on the silence clock
    # Of its first field: the last time, and the shortest interval so far.
    last_ms: int | None = None
    apart_ms: int = 0
    # By place among the readings, the times of the messages that repeated it. They say nothing of
    # the series, but can count toward a revision.
    repeats: list[tuple[int, int]] = []

    def add(self, time_ms: int, sent_ms: int, fields: Fields, arrival_ms: float) -> bool:
        """Returns whether there are now enough."""
        for place in range(len(self.readings))[-FIRST_LOOK:]:
            if self.readings[place][::2] == (time_ms, fields):
                self.repeats.append((place, sent_ms))
                return len(self.repeats) >= MOST_READINGS
        self.readings.append((time_ms, sent_ms, fields))
        self.moved_ms, most = arrival_ms, 0
        for name in fields:
            self.counts[name] = count = self.counts.get(name, 0) + 1
            most = max(most, count)
        if next(iter(self.counts)) in fields:
            if self.last_ms is not None and (apart_ms := abs(time_ms - self.last_ms)):
                self.apart_ms = min(self.apart_ms or apart_ms, apart_ms)
            self.last_ms = time_ms
        if most < self.look_at:
            return len(self.readings) >= MOST_READINGS
        self.look_at *= 2
        if (step_ms := self.step_ms()) and is_regular(self._times(), step_ms):
            return True
        backward = np.mean(np.diff([at for at, _, _ in self.readings]) < 0)
        shuffled = _SHUFFLED < backward < 1 - _SHUFFLED
        return most >= LAST_LOOK or bool(step_ms and most > FIRST_LOOK and not shuffled)

    def wake_ms(self, step_ms: int) -> float:
        """When it has been silent for as long as a first look would take. The step is a guess."""
        return self.moved_ms + (self.apart_ms or step_ms) * FIRST_LOOK

    def step_ms(self) -> int:
        """0 if all are of one time."""
        return usual_step(np.diff(times)) if len(times := self._times()) > 1 else 0

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A field's times, in order, and its values."""
        pairs = sorted((at, fields[name]) for at, _, fields in self.readings if name in fields)
        return np.array([at for at, _ in pairs], np.int64), np.array([v for _, v in pairs])

    def as_readings(self, series: str) -> Readings:
        own = [(place, sent_ms) for place, (_, sent_ms, _) in enumerate(self.readings)]
        places, sent_ms = zip(*sorted(own + self.repeats, key=itemgetter(0)), strict=True)
        time_ms, _, fields = zip(*map(self.readings.__getitem__, places), strict=True)
        count, times = len(fields), (np.array(each, np.int64) for each in (time_ms, sent_ms))
        return Readings(
            [series] * count,
            next(times),
            np.empty((count, 0)),
            np.zeros(count, int),
            next(times),
            list(fields),
        )

    def _times(self) -> np.ndarray:
        """Of its commonest field, since each message may bring only a few of a step's."""
        if not self.counts:
            return np.empty(0, np.int64)
        return np.unique(self.column(max(self.counts, key=self.counts.__getitem__))[0])


class Catalogue(Protocol):
    """Says of which kind of device a series is. The windows know models only through this."""

    columns: tuple[str, ...]  # of the readings' `values`
    given: list[DeviceKind]  # the models' own
    shortest_step_ms: int  # to expect of a series that has shown none
    in_use: Callable[[], Iterable[DeviceKind]]  # set by the windower

    def rules(self, kind: DeviceKind) -> Rules: ...

    def at_once(self, series: str, names: list[str]) -> DeviceKind | None:
        """Where these fields leave no doubt."""

    def settle(self, series: str, newcomer: Newcomer) -> tuple[DeviceKind, set[str]]:
        """The kind, and the fields that are no channels."""

    def resume(self, series: str, schema: Schema) -> DeviceKind:
        """Of a series whose step and channels are known."""

    def is_label(self, series: str, name: str, time_ms: int, value: float) -> bool:
        """Whether a field that a series brings later is an id, a time or the like."""
