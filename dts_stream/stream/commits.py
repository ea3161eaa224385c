"""What a committed offset says.

The offset is the oldest one still needed, context included. Its metadata holds a second offset, up
to which all output is acknowledged: a restart reads that stretch again only to rebuild its state.
"""

import logging
import time
from collections.abc import Iterable

import msgspec
from kafka import KafkaConsumer
from kafka.structs import OffsetAndMetadata, TopicPartition

from dts_stream.errors import DtsError
from dts_stream.stream.clients import CONNECT_MS

log = logging.getLogger(__name__)

VERSION = 1
MARK_RECORDS = 1000

Offsets = dict[TopicPartition, int]


class Commit(msgspec.Struct, frozen=True):
    sent: int  # every window that records before this offset made due is out
    shape: list[int] = []  # the windower's; under another shape, other windows were due
    flushed: bool = False  # so are the windows that they left open
    since_ms: int = 0  # when the group's unbroken line of commits began
    dts: int = VERSION

    def at(self, needed: int) -> OffsetAndMetadata:
        return OffsetAndMetadata(needed, msgspec.json.encode(self).decode(), -1)


def read_commit(committed: OffsetAndMetadata | None) -> Commit | None:
    """None for a new group, or one whose offsets were set by another tool."""
    try:
        commit = msgspec.json.decode(committed.metadata if committed else "", type=Commit)
    except (msgspec.DecodeError, TypeError):
        return None
    if commit.dts != VERSION:
        raise DtsError(f"the group's commits are of version {commit.dts}; use a new --group")
    return commit


def resume_point(
    consumer: KafkaConsumer, partitions: list[TopicPartition], shape: list[int] | None = None
) -> tuple[Offsets, Offsets, Commit]:
    """Where to start reading, where the silent rebuild ends, and what the commits say together.

    Only commits of this `shape` count, or without one, those of the first that is found.
    """
    first = consumer.beginning_offsets(partitions, CONNECT_MS) if partitions else {}
    last = consumer.end_offsets(partitions, CONNECT_MS) if partitions else {}
    starts, sent, commits = dict(first), dict(first), []
    for key in partitions:
        committed = consumer.committed(key, metadata=True, timeout_ms=CONNECT_MS)
        if not committed or committed.offset > last[key]:
            continue
        if committed.offset < first[key]:
            log.warning("partition %d has dropped records that were still needed", key.partition)
        starts[key] = sent[key] = max(committed.offset, first[key])
        if (commit := read_commit(committed)) and commit.shape == (shape := shape or commit.shape):
            sent[key] = max(min(commit.sent, last[key]), starts[key])
            commits.append(commit)
    since_ms = min((commit.since_ms for commit in commits), default=int(time.time() * 1000))
    return starts, sent, Commit(0, shape or [], all(c.flushed for c in commits), since_ms)


class Rewind:
    """Numbers the places that a restart could go back to, each an offset for every partition."""

    def __init__(self, start: Offsets) -> None:
        self._places, self._mark, self._records = {0: start}, 0, 0

    def mark(self, records: int, after: Offsets) -> int:
        """The mark for a batch of records, which ends at these offsets."""
        mark, self._records = self._mark, self._records + records
        if self._records >= MARK_RECORDS:
            self._begin(after)
        return mark

    def to(self, needed: Iterable[int], now: Offsets) -> Offsets:
        """The place of the lowest of these marks. Earlier places are forgotten."""
        if self._records:
            self._begin(now)
        oldest = min(needed, default=self._mark)
        for mark in range(next(iter(self._places)), oldest):
            del self._places[mark]
        return self._places[oldest]

    def _begin(self, at: Offsets) -> None:
        self._mark, self._records = self._mark + 1, 0
        self._places[self._mark] = at
