"""One shard of series: a windower, and how far it has come in each partition.

The embedded worker and Beam both run this. Neither need deliver slices in order, or only once.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from dts_stream.config import Config
from dts_stream.formats.encode import Message
from dts_stream.state import journal
from dts_stream.state.released import Upgrade
from dts_stream.stream import steps
from dts_stream.stream.group import Origin
from dts_stream.stream.roots import Progress, Root
from dts_stream.stream.slices import Cover, Position, Slice, shard_of
from dts_stream.windows import intervals
from dts_stream.windows.live_spans import LiveReady
from dts_stream.windows.readings import Ready
from dts_stream.windows.windower import Windower

QUIET_MS = 10_000  # a source other than Kafka that sends nothing for so long has no backlog


class Shard:
    """`root` is the last one saved, but for its progress, which moves on."""

    def __init__(self, windower: Windower, root: Root) -> None:
        self.windower, self.root = windower, root
        self._upgrade: Upgrade | None = None
        self._held: list[Slice] = []  # what came from beyond the upgrade's line, before its end

    @classmethod
    def resume(cls, windower: Windower, root: Root) -> "Shard":
        """Go on from a root of this very shard."""
        windower.roster.clock = msgspec.structs.replace(root.journal.clock)
        if not journal.restore(windower, root.journal, lambda _: True):
            root.journal.spare_bytes = 0
        return cls(windower, root)

    @classmethod
    def begin(cls, windower: Windower, root: Root, origin: Origin, config: Config) -> "Shard":
        """Start a run from the group's checkpoint, which may have had another number of shards."""
        saved, shard = origin.checkpoint.roots if origin.checkpoint else [], cls(windower, root)

        def ours(series: str) -> bool:
            return shard_of(series, root.shards) == root.shard

        if len(saved) == root.shards:
            own = saved[root.shard]
            root.journal, root.progress, root.garbage = own.journal, own.progress, own.garbage
            shard = cls.resume(windower, root)
        else:
            for other in saved:
                journal.restore(windower, other.journal, ours)
                root.garbage += other.journal.entries + other.garbage if not root.shard else []
            windower.roster.clock.level_ms = 0  # each old shard had its own
        if origin.anew:
            windower.clear()
            root.journal.spare_bytes, root.progress = 0, {}
        root.number, root.seen = max([root.number, *(each.number for each in saved)]), origin.ref
        windower.roster.garbage += root.garbage
        for partition, start in origin.starts.items():
            shard.skip_to(partition, start)
        if origin.upgrade:
            shard._upgrade = Upgrade.of(origin.upgrade, windower, config, ours)
        return shard

    @property
    def upgrading(self) -> bool:
        """Until that is over, nothing goes out and nothing is saved."""
        return self._upgrade is not None

    @property
    def finished(self) -> bool:
        """Whether a run to the end has taken all that it is to."""
        root = self.root
        return 0 < root.partitions <= len(root.ends) and self._has_taken(root.ends)

    def skip_to(self, partition: int, start: Position) -> None:
        if progress := self._progress(partition, start.epoch):
            intervals.add(progress.taken, 0, start.offset)

    def take(self, piece: Slice, now_ms: float, room: float = math.inf) -> list[Message]:
        """Window the readings that are new, with at most `room` more series. Gives dead letters."""
        root, stamp = self.root, piece.stamp
        root.partitions = max(root.partitions, stamp.partitions)
        root.ends |= {cover.partition: cover.end for cover in stamp.covers if cover.end is not None}
        root.heard = now_ms, stamp.recent
        if self._upgrade:
            return self._take_released(self._upgrade, piece, now_ms, room)
        piece = self._new(piece, stamp.covers)
        self.advance(now_ms)
        refused = steps.add(self.windower, piece.readings, room) | piece.refused
        return steps.dead_letters(piece.records, refused)

    def advance(self, now_ms: float) -> None:
        root, clock = self.root, self.windower.roster.clock
        if root.partitions or root.progress:  # a restarted shard may not have had a slice yet
            each = (root.progress.get(number) for number in range(root.partitions))
            level_ms = min((progress.level_ms if progress else 0 for progress in each), default=0)
        else:
            heard_ms, recent = root.heard
            level_ms = now_ms if recent or now_ms - heard_ms > QUIET_MS else clock.level_ms
        clock.advance(now_ms, level_ms)

    def ready(self, revisions: bool = False, flush: bool = False) -> Iterator[Ready]:
        return iter(()) if self._upgrade else steps.ready(self.windower, revisions, flush)

    def upcoming(self) -> Iterator[Ready]:
        return self.windower.upcoming()

    def live(self) -> Iterator[LiveReady]:
        return self.windower.live.due() if self.windower.live and not self._upgrade else iter(())

    def save(self, final: bool = False) -> Root:
        """Write the state to the store. It is the group's once this root is committed."""
        root, roster = self.root, self.windower.roster
        root.journal = journal.save(self.windower, root.journal)
        root.number, root.final = root.number + 1, final
        root.garbage, roster.garbage = roster.garbage, []
        return msgspec.convert(msgspec.to_builtins(root), Root)  # a copy that shares nothing

    def _progress(self, partition: int, epoch: str) -> Progress | None:
        """None for an epoch that is over."""
        progress = self.root.progress.setdefault(partition, Progress(epoch))
        if epoch in progress.earlier:
            return None
        if epoch != progress.epoch:
            progress = Progress(epoch, earlier=[*progress.earlier, progress.epoch])
        self.root.progress[partition] = progress
        return progress

    def _has_taken(self, offsets: dict[int, int]) -> bool:
        progress = self.root.progress
        return all(
            not offset or (number in progress and progress[number].position.offset >= offset)
            for number, offset in offsets.items()
        )

    def _new(self, piece: Slice, covers: tuple[Cover, ...]) -> Slice:
        """Note these covers as taken, and keep what lies in them and had not been before."""
        whole, wanted = covers is piece.stamp.covers, {}
        for cover in covers:
            progress = self._progress(cover.partition, cover.epoch) or Progress(cover.epoch)
            wanted[cover.partition] = cover.stop, list(progress.taken)
            whole &= not intervals.overlaps(progress.taken, cover.start, cover.stop)
            intervals.add(progress.taken, cover.start, cover.stop)
            if progress.position.offset >= cover.stop:
                progress.level_ms = max(progress.level_ms, cover.level_ms)
        if whole:
            return piece
        places = ((record.offset, *wanted[record.partition]) for record in piece.records)
        new = [
            at < stop and not intervals.overlaps(taken, at, at + 1) for at, stop, taken in places
        ]
        return piece.only(np.array(new, bool))

    def _take_released(
        self, upgrade: Upgrade, piece: Slice, now_ms: float, room: float
    ) -> list[Message]:
        """Take, in silence, what the earlier release had sent the windows of."""
        sent, covers = upgrade.line.sent, piece.stamp.covers
        before = (min(cover.stop, sent.get(cover.partition, 0)) for cover in covers)
        clipped = tuple(
            msgspec.structs.replace(cover, stop=stop, level_ms=0)
            for cover, stop in zip(covers, before, strict=True)
        )
        self.advance(now_ms)
        upgrade.add(self._new(piece, clipped).readings)
        if any(cover.stop > line.stop for cover, line in zip(covers, clipped, strict=True)):
            self._held.append(piece)
        if not self._has_taken(sent):
            return []
        upgrade.finish()
        self._upgrade, held, self._held = None, self._held, []
        return [letter for each in held for letter in self.take(each, now_ms, room)]
