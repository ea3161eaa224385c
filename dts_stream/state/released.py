"""What release 0.1.0 stored, and how it becomes today's state.

It kept no readings in Kafka. A commit's offset was the oldest record that an open window needed,
and its metadata said up to where the output had been sent. That stretch is read again.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.state.packing import unpack
from dts_stream.windows import intervals
from dts_stream.windows.grid import snap
from dts_stream.windows.readings import DeviceKind, Readings
from dts_stream.windows.rows import Rows, merge, ranks
from dts_stream.windows.rules import NEVER
from dts_stream.windows.track import Track
from dts_stream.windows.windower import Windower

LATENESS = 48  # its default
_SEALED = -1

Shape = list[int]  # the step in ms, the number of channels, the context, window and lookahead


class Commit(msgspec.Struct):
    sent: int
    shape: Shape = []
    since_ms: int = 0


class Tombstone(msgspec.Struct, array_like=True):
    """An expired series had measurements in the windows before `floor`, and in those sealed."""

    floor: int
    sent: dict[int, int]


class _Expired(msgspec.Struct):
    series: str
    shape: Shape
    at_ms: int
    tombstone: Tombstone


@dataclass
class Line:
    """Where the earlier release stopped."""

    sent: dict[int, int]  # by partition
    shape: Shape
    whole: bool  # the topic is read again from its very first record
    cut: bool  # retention has deleted records that open windows needed
    tombstones: dict[str, Tombstone]


def tombstones(
    records: Iterable[tuple[bytes, Any]], shape: Shape, since_ms: int
) -> dict[str, Tombstone]:
    found: dict[str, Tombstone] = {}
    for key, record in records:
        if key.startswith(b"expired/"):
            found.pop(key.removeprefix(b"expired/").decode(errors="replace"), None)
            with suppress(msgspec.DecodeError):
                entry = msgspec.json.decode(record.value or b"", type=_Expired)
                if entry.shape == shape and entry.at_ms >= since_ms:
                    found[entry.series] = entry.tombstone
    return found


@dataclass
class Upgrade:
    line: Line
    windower: Windower
    kind: DeviceKind
    lateness: int
    ours: Callable[[str], bool]
    # Each series' oldest step, and its two newest: the second of those was its progress.
    steps: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, line: Line, windower: Windower, config: Config, ours: Callable[[str], bool]
    ) -> "Upgrade | None":
        """None where the windows are others than before, since then none has been sent."""
        if not (kind := _kind_of(line.shape, windower)):
            return None
        lateness = config.windows.lateness
        return cls(line, windower, kind, LATENESS if lateness is None else lateness, ours)

    def add(self, readings: Readings) -> None:
        steps = snap(readings.time_ms, self.kind.schema.step_ms)[0].tolist()
        for series, step in zip(readings.series, steps, strict=True):
            if not (known := self.steps.get(series)):
                _admit(self.windower, self.kind, series, step)
                self.steps[series] = [step, NEVER, step]
            elif step not in known[1:]:
                known[:] = min(known[0], step), *sorted([*known[1:], step])[1:]
        self.windower.add(readings)
        self.windower.roster.relieve()

    def finish(self) -> None:
        """Seal what had measurements that were not read again. Only open windows go out anew."""
        windower, line, (*_, size, lookahead) = self.windower, self.line, self.line.shape
        for series, (oldest, progress, _) in self.steps.items():
            track = windower.roster.active[series]
            if track.log:
                windower.roster.fold(track)
            first_open = (max(progress, oldest) - self.lateness - lookahead) // size
            track.head.pending = {window for window in track.head.pending if window >= first_open}
            # No reading from before the stretch lay this far beyond the stretch's oldest.
            floor = min(first_open, -(-(oldest + self.lateness + size + lookahead) // size))
            if line.cut:
                floor = max(floor, min(oldest // size + 1, (progress - lookahead) // size))
            _seal(track, Tombstone(NEVER if line.whole else floor, {}))
        stones = {name: stone for name, stone in line.tombstones.items() if self.ours(name)}
        _bury(windower, self.kind, stones)


class _Store(msgspec.Struct, array_like=True):
    step: bytes
    readings: bytes
    mark: bytes
    offset: bytes
    values: bytes


class _Track(msgspec.Struct, array_like=True):
    partition: int
    oldest_mark: int
    store: _Store | None
    log: bytes  # (reading, 4 + channel) int64: step, digest, offset, mark and the values' bits
    progress: int
    last: int
    head: int
    closes_at: int
    revises_below: int
    first_open: int


class _Dump(msgspec.Struct, array_like=True):
    shape: Shape
    clock: Any
    closing: Any
    revising: Any
    tracks: dict[str, _Track | None]
    tombstones: dict[str, Tombstone | None]


def load_dumps(windower: Windower, dumps: Iterable[bytes]) -> None:
    """Take a shard's Beam state: a whole dump, and then its changes."""
    tracks, stones = dict[str, _Track | None](), dict[str, Tombstone | None]()
    kind = None
    for dump in (unpack(blob, _Dump, version=1) for blob in dumps):
        kind = _kind_of(dump.shape, windower)
        if not kind or dump.shape[1] != len(kind.schema.channels):
            raise DtsError("the saved state has other windows or channels; start without it")
        for series, track in dump.tracks.items():
            if track and not track.store and (before := tracks.get(series)):
                track.store = before.store
        tracks, stones = tracks | dump.tracks, stones | dump.tombstones
    if not kind:
        return
    for series, old in tracks.items():
        if old:
            _load_track(windower, kind, series, old)
    _bury(windower, kind, {series: stone for series, stone in stones.items() if stone})


def _load_track(windower: Windower, kind: DeviceKind, series: str, old: _Track) -> None:
    rules, channels = windower.catalogue.rules(kind), len(kind.schema.channels)
    store, log = old.store or _Store(*[b""] * 5), np.frombuffer(old.log, np.int64)
    log = log.reshape(-1, 4 + channels)
    offsets = np.frombuffer(store.offset.rjust(len(store.values) // 2, b"\0"), np.int32)
    step = np.r_[np.frombuffer(store.step, np.int64), log[:, 0]]
    offset_ms = np.r_[offsets.reshape(-1, channels)[:, 0], log[:, 2]]
    values = np.r_[np.frombuffer(store.values).reshape(-1, channels), log[:, 4:].view(np.float64)]
    if not len(step):
        return
    track = _admit(windower, kind, series, max(old.head, int(step.min())))
    track.rows = merge(Rows.empty(channels), step, ranks(offset_ms, step * 0), values).rows
    track.changed_from = NEVER
    seeing = {window for at in step.tolist() for window in rules.seeing(at, at)}
    track.head.pending = {window for window in seeing if window >= old.first_open}
    _seal(track, Tombstone(old.first_open, {}))
    windower.roster.closing[series] = windower.roster.clock.now_ms


def _kind_of(shape: Shape, windower: Windower) -> DeviceKind | None:
    """The given model that the earlier release ran on. None if the windows are others now."""
    if not (given := windower.catalogue.given):
        raise DtsError(
            "the group is of release 0.1.0: run it once with its --model, or use a new --group"
        )
    same = [
        kind for kind in given if shape[:1] == [kind.schema.step_ms] and shape[3] == windower.window
    ]
    return min(same, key=lambda kind: abs(len(kind.schema.channels) - shape[1]), default=None)


def _admit(windower: Windower, kind: DeviceKind, series: str, step: int) -> Track:
    """On the epoch's grid, as before, so that its windows keep their ids."""
    track = windower.roster.find(series)
    return track or windower.intake.admit(series, kind, step * kind.schema.step_ms, phase_ms=0)


def _seal(track: Track, stone: Tombstone) -> None:
    size = track.rules.layout.window
    if stone.floor > NEVER // size:
        intervals.add(track.head.sealed, NEVER, stone.floor * size)
    for window in (window for window, revision in stone.sent.items() if revision == _SEALED):
        intervals.add(track.head.sealed, window * size, (window + 1) * size)
    track.settle()


def _bury(windower: Windower, kind: DeviceKind, stones: dict[str, Tombstone]) -> None:
    for series, stone in stones.items():
        back = series in windower.roster.active
        track = _admit(windower, kind, series, stone.floor * windower.window - 1)
        _seal(track, stone)
        if not back:
            track.head.resting, track.head.expired_ms = True, windower.roster.clock.now_ms
            windower.roster.place(series, track)
