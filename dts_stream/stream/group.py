"""A consumer group's commits: what they say, and where a run therefore starts.

A partition's offset is the first that some shard has not taken. Its metadata points to the
checkpoint in the state topic, so one commit moves the offsets and the state together.
"""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import msgspec
from kafka import TopicPartition
from kafka.structs import OffsetAndMetadata

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.state import released
from dts_stream.state.packing import unpack
from dts_stream.state.topic import TopicStore, chunk_count
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.roots import Checkpoint, Job
from dts_stream.stream.slices import Position
from dts_stream.windows.pages import Ref

log = logging.getLogger(__name__)

VERSION = 2
CHECKPOINT = "checkpoint"  # its label in the state topic
REREAD_RECORDS = 2_000_000  # about a minute's work, which gives an upgraded group its whole past
_WATCH_SLACK_MS = 2000

Offsets = dict[TopicPartition, OffsetAndMetadata]


class Commit(msgspec.Struct, frozen=True):
    checkpoint: Ref
    run: str
    job: Job
    members: bool  # its workers join the group, so more may
    next_ms: float  # when the next commit is due; 0 after a run's last
    dts: int = VERSION

    def at(self, offset: int) -> OffsetAndMetadata:
        return OffsetAndMetadata(offset, msgspec.json.encode(self).decode(), -1)


def read_commit(committed: OffsetAndMetadata | None) -> Commit | released.Commit | None:
    """None for a new group, or one whose offsets were set by another tool."""
    try:
        fields = msgspec.json.decode(committed.metadata if committed else "", type=dict)
    except (msgspec.DecodeError, TypeError):
        return None
    if (version := fields.get("dts")) is None:
        return None
    if version == 1:
        return msgspec.convert(fields, released.Commit)
    if version != VERSION:
        raise DtsError(f"the group's commits are of version {version}; upgrade dts-stream")
    return msgspec.convert(fields, Commit)


@dataclass
class Origin:
    """Where a run starts."""

    starts: dict[int, Position] = field(default_factory=dict)
    ref: Ref | None = None
    checkpoint: Checkpoint | None = None
    anew: bool = False  # the group was sent back, so its state is to be dropped
    upgrade: released.Line | None = None


class Group:
    """The clients that read a group's commits and its state."""

    def __init__(self, config: Config, publisher: Publisher | None = None) -> None:
        self.config, self._topic = config, config.input.topic
        with ExitStack() as stack:
            self.publisher = publisher or stack.enter_context(closing(Publisher(config.kafka)))
            self.admin = stack.enter_context(closing(clients.admin(config.kafka)))
            self.store = stack.enter_context(closing(TopicStore(config, self.publisher)))
            self._offsets = clients.consumer(config.kafka)
            stack.callback(self._offsets.close, timeout_ms=1000)
            self.close = stack.pop_all().close

    def committed(self) -> dict[int, OffsetAndMetadata]:
        name = self.config.kafka.group
        offsets = clients.retried(lambda: self.admin.list_group_offsets(name))[name].items()
        return {k.partition: at for k, at in offsets if k.topic == self._topic and at.offset >= 0}

    def latest(self) -> Commit | None:
        commits = map(read_commit, self.committed().values())
        return next((commit for commit in commits if isinstance(commit, Commit)), None)

    def checkpoint(self, ref: Ref) -> Checkpoint:
        return unpack(self.store.get(ref), Checkpoint)

    def offsets(self, commit: Commit, at: dict[int, Position]) -> Offsets:
        """What to commit, for every partition that the topic has now."""
        topic_id, count = clients.identify(self.admin, self._topic)
        offsets = {}
        for number in range(count):
            position = at.get(number, Position())
            offset = position.offset if position.epoch.startswith(topic_id) else 0
            offsets[TopicPartition(self._topic, number)] = commit.at(offset)
        return offsets

    def origin(self) -> Origin:
        committed, (topic_id, count) = self.committed(), clients.identify(self.admin, self._topic)
        commits = {number: read_commit(at) for number, at in committed.items()}
        origin = Origin(
            {n: Position(topic_id, at.offset) for n, at in committed.items() if at.offset}
        )
        ours = next((commit for commit in commits.values() if isinstance(commit, Commit)), None)
        if old := {n: one for n, one in commits.items() if isinstance(one, released.Commit)}:
            return self._upgrading(origin, old, count)
        # Kafka forgets a group's commits when it is idle for a week, or its topic is deleted.
        origin.ref = ours.checkpoint if ours else self._last_checkpoint()
        if not origin.ref:
            return origin
        origin.checkpoint = self.checkpoint(origin.ref)
        saved = origin.checkpoint.positions
        same = {n: at.offset for n, at in saved.items() if at.epoch.startswith(topic_id)}
        moved = {n: committed[n].offset for n, commit in commits.items() if not commit}
        origin.anew = any(offset < same.get(n, 0) for n, offset in moved.items())
        if not committed and same and not any(self._firsts(count).values()):
            origin.anew = True  # the group was deleted, and the topic has all that it ever had
        if not origin.anew:
            kept = {n: at for n, at in saved.items() if n < count and n not in moved}
            origin.starts |= kept
        return origin

    def check(self, job: Job, members: bool, watch: bool = True) -> None:
        """Refuse to share the group with another job. Each would get only part of the input."""
        if not (commit := self.latest()):
            return
        if commit.job.output != job.output and commit.job.shape == job.shape:
            raise self.taken(f"has been writing to {commit.job.output}")
        if not watch or (commit.job == job and members and commit.members):
            return
        # It is alive if it commits again. Clocks differ, so the wait has a bound of its own.
        spare_ms = self.config.kafka.commit_s * 1000 + _WATCH_SLACK_MS
        until_ms = min(commit.next_ms, time.time() * 1000 + 60_000) + spare_ms
        while time.time() * 1000 < until_ms:
            time.sleep(0.2)
            if self.latest() != commit:
                raise self.taken(f"is in use by a running job that writes to {commit.job.output}")

    def taken(self, how: str = "is in use by a job with other settings") -> DtsError:
        name = self.config.kafka.group
        return DtsError(f"the group {name} {how}; give each job a --group of its own")

    def _firsts(self, count: int) -> dict[Any, int]:
        keys = [TopicPartition(self._topic, number) for number in range(count)]
        return self._offsets.beginning_offsets(keys, clients.CONNECT_MS)

    def _last_checkpoint(self) -> Ref | None:
        records = (record for _, record in self.store.records())
        first: dict[tuple[int, int], Ref] = {}
        last = None
        for label, ref, chunk, _ in self.store.labelled(records):
            if label == CHECKPOINT:
                whole = first.setdefault(ref[:2], ref)
                last = whole if chunk == chunk_count(ref) - 1 else last
        return last

    def _upgrading(self, origin: Origin, commits: dict[int, released.Commit], count: int) -> Origin:
        firsts = {key.partition: offset for key, offset in self._firsts(count).items()}
        needed = {number: at.offset for number, at in origin.starts.items()}
        whole = not any(firsts.values()) and sum(needed.values()) <= REREAD_RECORDS
        cut = any(firsts[number] > needed.get(number, 0) for number in commits)
        since_ms = min(commit.since_ms for commit in commits.values())
        shape = next(iter(commits.values())).shape
        tombstones = {} if whole else released.tombstones(self.store.records(), shape, since_ms)
        sent = {number: commit.sent for number, commit in commits.items()}
        origin.upgrade = released.Line(sent, shape, whole, cut, tombstones)
        origin.starts = {} if whole else origin.starts
        return origin
