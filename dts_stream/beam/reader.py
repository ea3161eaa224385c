"""A topic as numbered batches, from a cursor that any process can go on from."""

import time
from contextlib import closing
from operator import attrgetter

import msgspec
from kafka import TopicPartition

from dts_stream.beam.elements import Barrier, Batch, Offsets, Stamp
from dts_stream.beam.shard import TICK_MS
from dts_stream.beam.worker import now_ms
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream import clients
from dts_stream.stream.commits import resume_point
from dts_stream.stream.ledger import Ledger, state_topic
from dts_stream.stream.source import ASK_MS, BATCH_RECORDS, POLL_MS, Source

GATHER_S = 0.1
_FIELDS = attrgetter(*Record._fields)  # the client's own records have many more


class Cursor(msgspec.Struct):
    """The restriction: all that is needed to read on in another process."""

    token: str = ""  # of the parked reader
    topic: str = ""  # empty until reading begins
    number: int = 0
    first: Offsets = {}
    at: Offsets = {}
    sent: Offsets | None = None  # while rebuilding, where the earlier run's output reached
    shape: list[int] = []
    flushed: bool = False
    since_ms: int = 0
    ends: Offsets | None = None
    done: bool = False


class Reader:
    def __init__(self, config: Config, until_end: bool, cursor: Cursor) -> None:
        kafka, topic = config.kafka, config.input.topic
        if cursor.topic not in ("", topic):
            raise DtsError(f"the saved state is of the topic {cursor.topic}; start without it")
        self._config, self.cursor = config, cursor
        if not cursor.topic:
            clients.check_topics(kafka, [topic], compact=state_topic(config))
        self._consumer = clients.consumer(
            kafka, group_id=kafka.group, fetch_max_wait_ms=2 * POLL_MS, metadata_max_age_ms=30_000
        )
        try:
            self._begin(until_end)
        except BaseException:
            self.close()
            raise
        self._caught_up, self._said_ms = False, 0.0
        self._barrier_ms = now_ms() + min(kafka.commit_s, 1) * 1000

    def _begin(self, until_end: bool) -> None:
        cursor, topic = self.cursor, self._config.input.topic
        ends = clients.end_offsets(self._consumer, topic)
        if not cursor.topic:
            starts, sent, commit = resume_point(self._consumer, list(ends))
            cursor.topic, cursor.first, cursor.at = topic, _numbered(starts), _numbered(starts)
            cursor.sent = _numbered(sent) if commit.shape else None
            cursor.shape, cursor.flushed = commit.shape, commit.flushed
            cursor.since_ms = commit.since_ms
        cursor.ends = (cursor.ends or _numbered(ends)) if until_end else None
        self._assign()

    def _assign(self) -> None:
        cursor = self.cursor
        cursor.at = dict.fromkeys(self._consumer.partitions_for_topic(cursor.topic), 0) | cursor.at
        starts = {TopicPartition(cursor.topic, number): at for number, at in cursor.at.items()}
        self._consumer.assign(list(starts))
        self._source = Source(self._consumer, starts)

    @property
    def lag(self) -> int:
        return self._source.lag

    def read(self) -> Batch | None:
        """The next batch, which moves the cursor; None if there is nothing to say."""
        cursor, source = self.cursor, self._source
        if self._consumer.partitions_for_topic(cursor.topic) - cursor.at.keys():
            self._assign()
            return None
        stop = cursor.sent or cursor.ends
        source.stop_at(
            {key: stop.get(key.partition, 0) for key in source.positions} if stop else {}
        )
        records = self._poll()
        cursor.at = _numbered(source.positions)
        metrics.lag("reader", source.lag)
        batch = self._rebuilding(records) if cursor.sent else self._live(records)
        cursor.number += batch is not None
        return batch

    def _poll(self) -> list[Record]:
        """Gather for a moment, as a batch costs every shard a visit to its state."""
        source, records, began = self._source, list[Record](), time.monotonic()
        while True:
            more = source.poll()
            records += map(Record._make, map(_FIELDS, more))
            # A new consumer's first records take a while, and it may not get a second bundle.
            waited = time.monotonic() - began > (GATHER_S if records else ASK_MS / 1000)
            drained = source.finished or not (more or source.lag)
            if waited or drained or len(records) >= BATCH_RECORDS:
                return records

    def _rebuilding(self, records: list[Record]) -> Batch:
        cursor, finished = self.cursor, self._source.finished
        flush = finished and cursor.flushed
        batch = Batch(Stamp(now_ms(), False, cursor.number, cursor.shape, flush), records)
        if cursor.number == 0:
            with (
                closing(clients.Publisher(self._config.kafka)) as publisher,
                closing(Ledger(self._config, publisher)) as ledger,
            ):
                batch.tombstones = dict(ledger.tombstones(cursor.shape, cursor.since_ms))
        if finished:
            cursor.sent = None
        return batch

    def _live(self, records: list[Record]) -> Batch | None:
        cursor, now, caught_up = self.cursor, now_ms(), self._source.caught_up
        cursor.done = cursor.ends is not None and self._source.finished
        barrier = None
        if cursor.done or now >= self._barrier_ms:
            barrier = Barrier(cursor.number, cursor.first, cursor.at, cursor.done, cursor.since_ms)
            self._barrier_ms = now + self._config.kafka.commit_s * 1000
        elif not records and caught_up == self._caught_up and now - self._said_ms < TICK_MS:
            return None
        self._caught_up, self._said_ms = caught_up, now
        return Batch(Stamp(now, caught_up, cursor.number, None, cursor.done, barrier), records)

    def close(self) -> None:
        self._consumer.close(timeout_ms=ASK_MS)


def _numbered(offsets: dict[TopicPartition, int]) -> Offsets:
    return {key.partition: offset for key, offset in offsets.items()}
