"""One shard of series: a windower, and what it has heard from the source. Knows no Beam."""

from collections.abc import Iterator, Sequence

import msgspec

from dts_stream.beam.elements import Progress, Work
from dts_stream.beam.slices import Slice
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream import steps
from dts_stream.windows.track import Tombstone
from dts_stream.windows.windower import Windower

TICK_MS = 5000  # the longest wait for a timer, or for word from the Kafka reader
MIN_TICK_MS = 50
MIN_LOG_BYTES = 65_536


class Head(msgspec.Struct):
    """The small part of a shard's state, which is read and written whole."""

    shards: int
    token: str = ""  # new with each write
    writes: int = 0
    next: int = 0  # the number of the batch whose turn it is
    waiting: int = 0  # slices that came before their turn
    caught_up: bool = False
    heard_ms: float = 0
    turn_ms: float = 0
    expired: dict[str, Tombstone | None] = {}  # since the last barrier
    spare_bytes: int = 0  # how much more the log may grow before it is written anew


class Shard:
    def __init__(self, number: int, head: Head, windower: Windower) -> None:
        self.number, self.head, self.windower = number, head, windower
        self._counted_ms = 0.0

    def take(self, piece: Slice) -> Iterator[Work]:
        stamp, head, windower = piece.stamp, self.head, self.windower
        head.next += stamp.number is not None
        head.caught_up, head.heard_ms = stamp.caught_up, stamp.read_ms
        self._advance(stamp.read_ms, stamp.caught_up)
        readings = piece.readings(windower.rules.channels)
        if stamp.rebuild == windower.shape:
            if piece.tombstones:
                windower.bury(piece.tombstones.items())
                head.spare_bytes = 0  # only a whole dump has these
            yield from _dead_letters(piece.records, steps.rebuild(windower, readings))
            windower.skip(flush=stamp.flush)
            return
        yield from _dead_letters(piece.records, steps.add(windower, readings) | piece.refused)
        flush = stamp.flush and stamp.rebuild is None
        yield from self._ready(revisions=stamp.barrier is not None, flush=flush)
        if stamp.barrier:
            oldest = min(windower.oldest_marks().values(), default=None)
            expired, head.expired = head.expired, {}
            where = self.number, head.shards, windower.shape
            yield Work(progress=Progress(stamp.barrier, *where, oldest, expired))

    def tick(self, now_ms: float) -> Iterator[Work]:
        """Send what the passing of time has made due."""
        head = self.head
        quiet = now_ms - head.heard_ms > 2 * TICK_MS
        # The Kafka reader reports even when idle, so its silence is a stall. Any other source
        # that has stopped sending has worked off its backlog.
        caught_up = (head.caught_up and not quiet) if head.next else (head.caught_up or quiet)
        self._advance(now_ms, caught_up)
        yield from self._ready()

    def finish(self, now_ms: float) -> Iterator[Work]:
        self._advance(now_ms, False)
        yield from self._ready(flush=True)

    def next_tick_ms(self, now_ms: float) -> float | None:
        due_ms = self.windower.next_due_ms()
        return due_ms and min(max(due_ms, now_ms + MIN_TICK_MS), now_ms + TICK_MS)

    def dump(self) -> tuple[bytes, bool]:
        """An entry for the log, and whether it replaces the log.

        Changes are appended until they outweigh the whole, so a write costs what changed.
        """
        whole = self.head.spare_bytes <= 0
        entry = self.windower.dump(changes=not whole)
        spare = self.head.spare_bytes - len(entry)
        self.head.spare_bytes = max(len(entry), MIN_LOG_BYTES) if whole else spare
        return entry, whole

    def _advance(self, now_ms: float, caught_up: bool) -> None:
        # A stall of the pipeline is no sensor's silence.
        if now_ms - self.head.turn_ms > 3 * TICK_MS:
            self.windower.advance(now_ms, False)
        self.windower.advance(now_ms, caught_up)
        self.head.turn_ms = now_ms

    def _ready(self, revisions: bool = False, flush: bool = False) -> Iterator[Work]:
        windower, head = self.windower, self.head
        yield from map(Work, windower.ready(revisions=revisions, flush=flush))
        if head.next:
            head.expired |= windower.expired
        if head.turn_ms - self._counted_ms >= 1000 or not len(windower):
            metrics.series(self.number, *windower.census())
            self._counted_ms = head.turn_ms


def _dead_letters(records: Sequence[Record], refused: dict[int, str]) -> Iterator[Work]:
    if refused:
        yield Work(dead_letters=steps.dead_letters(records, refused))
