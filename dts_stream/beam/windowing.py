"""The stateful DoFn: each key is a shard, kept as its last root and the slices taken since.

The root's blobs are in the group's state topic if the job commits, and else in the runner's state.
"""

import uuid
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.transforms.userstate import (
    BagStateSpec,
    ReadModifyWriteStateSpec,
    TimerSpec,
    on_timer,
)
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from dts_stream.beam.bags import BagStore, Shelves, with_bags
from dts_stream.beam.elements import Ticket, Work
from dts_stream.beam.inference import failures
from dts_stream.beam.routing import ShardedFn
from dts_stream.beam.worker import Parking, now_ms
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.monitoring import metrics
from dts_stream.state import released
from dts_stream.state.packing import VERSION, pack, unpack
from dts_stream.stream.group import Group
from dts_stream.stream.roots import Job, Root
from dts_stream.stream.shard import Shard
from dts_stream.stream.slices import Position, Slice
from dts_stream.windows.pages import Store

TICK_MS, MIN_TICK_MS = 5000, 50  # the longest and the shortest wait for a timer
LOG_BYTES = 64 << 20  # of slices, at which a root is saved early
SHARDS_A_PROCESS = 8  # that share `limits.memory_mb`

_BYTES = beam.coders.BytesCoder()
_HEAD, _ROOT = (ReadModifyWriteStateSpec(name, _BYTES) for name in ("head", "root"))
_DUE = TimerSpec("due", beam.TimeDomain.REAL_TIME)
_END = TimerSpec("end", beam.TimeDomain.WATERMARK)
_head, _root, _log = map(beam.DoFn.StateParam, (_HEAD, _ROOT, BagStateSpec("log", _BYTES)))
_due, _end = map(beam.DoFn.TimerParam, (_DUE, _END))

_shards: Parking[Shard] = Parking()


class _Head(msgspec.Struct):
    """The small part of a shard's state, which each call reads and writes."""

    shards: int
    name: str = ""
    token: str = ""  # of the parked shard
    tickets: int = 0
    logged: int = 0  # bytes
    save_ms: float = 0  # when the next root is due
    shelves: Shelves = msgspec.field(default_factory=Shelves)


class _Cells(msgspec.Struct):
    """One call's view of a shard's state."""

    number: int
    head: Any
    root: Any
    log: Any
    bags: Sequence[Any]


class Window(ShardedFn):
    """`group` has the Kafka settings of a job that commits, and `run` its name."""

    def __init__(
        self,
        models: list[str],
        config: Config,
        shards: int,
        bounded: bool,
        group: Config | None,
        run: str,
    ) -> None:
        super().__init__(models, config, shards)
        self._bounded, self._group_config = bounded, group
        self._run = run
        self._group: Group | None = None

    def setup(self) -> None:
        super().setup()
        self._group = Group(self._group_config) if self._group_config else None

    def teardown(self) -> None:
        if self._group:
            self._group.close()

    @with_bags
    def process(
        self,
        element: tuple[int, bytes],
        head: Any = _head,
        root: Any = _root,
        log: Any = _log,
        due: Any = _due,
        end: Any = _end,
        *bags: Any,
        **named: Any,
    ) -> Iterator[Work]:
        if not self._bounded:  # a bounded input marks its own end
            end.set(GlobalWindow().max_timestamp())
        cells = _Cells(element[0], head, root, log, [*bags, *named.values()])
        yield from self._call(cells, due, element[1])

    @on_timer(_DUE)
    @with_bags
    def on_due(
        self,
        number: Any = beam.DoFn.KeyParam,
        head: Any = _head,
        root: Any = _root,
        log: Any = _log,
        due: Any = _due,
        **named: Any,
    ) -> Iterator[Work]:
        yield from self._call(_Cells(number, head, root, log, list(named.values())), due)

    @on_timer(_END)
    @with_bags
    def on_end(
        self,
        number: Any = beam.DoFn.KeyParam,
        head: Any = _head,
        root: Any = _root,
        log: Any = _log,
        due: Any = _due,
        **named: Any,
    ) -> Iterator[Work]:
        """The job is being drained. Some runners fire this early, so the state stays."""
        yield from self._call(_Cells(number, head, root, log, list(named.values())), None)
        due.clear()

    def _call(self, cells: _Cells, due: Any, blob: bytes | None = None) -> Iterator[Work]:
        piece, saved, now = blob and Slice.unpack(blob), cells.head.read(), now_ms()
        released_state = bool(saved) and saved[0] < VERSION
        head = unpack(saved, _Head, saved[0]) if saved else _Head(self._shards)
        if head.shards != self._shards:
            raise DtsError(f"the saved state has {head.shards} shards; keep that, or start anew")
        head.name = head.name or uuid.uuid4().hex
        store = self._store(cells, head)
        shard = _shards.take(head.token) or self._restore(cells, head, store, released_state)
        shard.windower.roster.store = store

        works = []
        if piece and blob:
            cells.log.add(
                head.logged.to_bytes(8) + int(now).to_bytes(8) + blob
            )  # a bag has no order
            head.logged += len(blob)
            if letters := self._take(shard, piece, now):
                works.append(Work(dead_letters=letters))
        shard.advance(now)
        works += [Work(live=part) for part in shard.live()]
        shard.windower.retry(failures.take(head.name))
        flush = due is None or shard.finished
        ready = (Work(part, shard=head.name) for part in shard.ready(flush=flush))
        for work in chain(works, ready):
            yield self._ticketed(work, cells.number, head)
        if not shard.upgrading and (flush or now >= head.save_ms or head.logged > LOG_BYTES):
            root = self._save(cells, head, shard, final=shard.finished)
            if self._group:
                yield self._ticketed(Work(), cells.number, head, root)

        head.token = _shards.park(shard)
        cells.head.write(pack(head))
        # Flink never finishes a bounded job while a timer of this kind is pending.
        if due and not self._bounded and (due_ms := shard.windower.next_due_ms()):
            due.set(Timestamp(min(max(due_ms, now + MIN_TICK_MS), now + TICK_MS) / 1000))

    def _store(self, cells: _Cells, head: _Head) -> Store:
        if not self._group:
            return BagStore(cells.bags, head.shelves)
        self._group.store.write_as(self._run)
        return self._group.store

    def _take(self, shard: Shard, piece: Slice, now: float) -> list[Any]:
        for cover in () if self._group else piece.stamp.covers:
            shard.skip_to(cover.partition, Position(cover.epoch, cover.first))
        return shard.take(piece, now, self._config.limits.series - len(shard.windower))

    def _ticketed(self, work: Work, shard: int, head: _Head, root: Root | None = None) -> Work:
        if self._group:
            work.ticket, head.tickets = Ticket(shard, head.tickets, root), head.tickets + 1
        return work

    def _save(self, cells: _Cells, head: _Head, shard: Shard, final: bool) -> Root:
        root = shard.save(final)
        if not self._group:  # the runner saves the root and the blobs together
            shard.windower.roster.store.drop(root.garbage)
            root.garbage = []
        cells.root.write(pack(root))
        cells.log.clear()
        head.logged, head.save_ms = 0, now_ms() + self._config.kafka.commit_s * 1000
        metrics.series(cells.number, *shard.windower.census())
        return root

    def _restore(self, cells: _Cells, head: _Head, store: Store, released_state: bool) -> Shard:
        """Windows that went out since the last root go out again. Dead letters do not."""
        windower = self._windower(store)
        windower.share(min(self._shards, SHARDS_A_PROCESS))
        job, saved = Job.of(self._group_config or self._config, self._catalogue), cells.root.read()
        root = unpack(saved, Root) if saved else Root(cells.number, self._shards, job, self._run)
        root.job, head.save_ms, entries = job, 0, sorted(cells.log.read())
        if self._group and self._is_outdated(self._group, root, bool(saved)):
            root = Root(cells.number, self._shards, job, self._run, root.number, ends=root.ends)
            shard = Shard.begin(windower, root, self._group.origin(), self._config)
        else:
            shard = Shard.resume(windower, root)
        if released_state:
            released.load_dumps(windower, (entry[8:] for entry in entries))
            cells.log.clear()
        for entry in () if released_state else entries:
            self._take(shard, Slice.unpack(entry[16:]), int.from_bytes(entry[8:16]))
        return shard

    def _is_outdated(self, group: Group, root: Root, saved: bool) -> bool:
        """Whether the group's commit has gone beyond the runner's state, or another way."""
        commit = group.latest()
        if commit and commit.run == self._run:
            committed = group.checkpoint(commit.checkpoint).roots[root.shard]
            return not saved or root.run != self._run or committed.number > root.number
        if saved and root.run == self._run and (not commit or commit.checkpoint == root.seen):
            return False
        group.check(root.job, members=False)
        return True
