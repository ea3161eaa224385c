"""`ReadFromKafka`: a splittable DoFn on kafka-python, which needs no Java expansion service."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from apache_beam.io.watermark_estimators import WalltimeWatermarkEstimator
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Duration
from kafka import TopicPartition

from dts_stream.beam.elements import Barrier, Batch, Offsets, Stamp, pack, unpack
from dts_stream.beam.shard import TICK_MS
from dts_stream.beam.worker import Parking, now_ms, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream import clients
from dts_stream.stream.commits import resume_point
from dts_stream.stream.ledger import Ledger, state_topic
from dts_stream.stream.source import ASK_MS, BATCH_RECORDS, POLL_MS, Source

GATHER_S = 0.1
BUNDLE_BATCHES = 4  # a runner holds a bundle's output until the bundle ends
IDLE_S = 0.05


class ReadFromKafka(beam.PTransform):
    """Reads `input.topic` for `FillGaps`, from the group's last commit or the earliest offset.

    One reader merges all partitions by time, so that a series spread over several is filled
    rightly. With `until_end` it stops at the end offsets that it finds when it starts.
    """

    def __init__(self, config: Config, until_end: bool = False) -> None:
        super().__init__()
        self._config, self._until_end = config, until_end

    def expand(self, begin: Any) -> beam.PCollection:
        read = _ReadFn if self._until_end else _ReadForeverFn
        return (
            begin
            | beam.Impulse()
            | "Read" >> beam.ParDo(read(self._config, self._until_end)).with_output_types(Batch)
        )


class _Cursor(msgspec.Struct):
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


class _Reader:
    def __init__(self, config: Config, until_end: bool, cursor: _Cursor) -> None:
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
            records += [Record(r.value, r.key, r.timestamp, *r[:2], r.offset) for r in more]
            # A new consumer's first records take a while, and it may not get a second bundle.
            waited = time.monotonic() - began > (GATHER_S if records else ASK_MS / 1000)
            if (
                waited
                or len(records) >= BATCH_RECORDS
                or source.finished
                or not (more or source.lag)
            ):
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


_readers: Parking[_Reader] = Parking(_Reader.close)


class _Tracker(RestrictionTracker):
    """A position is the cursor after a batch. The work can be paused, but not divided."""

    def __init__(self, cursor: bytes) -> None:
        self._cursor, self._paused = cursor, False

    def current_restriction(self) -> bytes:
        return self._cursor

    def try_claim(self, cursor: bytes) -> bool:
        if not self._paused:
            self._cursor = cursor
        return not self._paused

    def try_split(self, fraction_of_remainder: float) -> tuple[bytes, bytes] | None:
        if fraction_of_remainder or self._paused or unpack(self._cursor, _Cursor).done:
            return None
        rest, self._cursor, self._paused = self._cursor, pack(_Cursor(done=True)), True
        return self._cursor, rest

    def check_done(self) -> None:
        if not unpack(self._cursor, _Cursor).done:
            raise RuntimeError("the reader stopped with records left to read")

    def current_progress(self) -> RestrictionProgress:
        return RestrictionProgress(completed=0, remaining=1)

    def is_bounded(self) -> bool:
        return unpack(self._cursor, _Cursor).ends is not None


class _Cursors(beam.RestrictionProvider):
    def initial_restriction(self, element: bytes) -> bytes:
        return pack(_Cursor())

    def create_tracker(self, cursor: bytes) -> _Tracker:
        return _Tracker(cursor)

    def restriction_coder(self) -> beam.coders.Coder:
        return beam.coders.BytesCoder()

    def restriction_size(self, element: bytes, cursor: bytes) -> int:
        return 1


_tracker = beam.DoFn.RestrictionParam(_Cursors())
_watermark = beam.DoFn.WatermarkEstimatorParam(WalltimeWatermarkEstimator.default_provider())


class _ReadFn(beam.DoFn):
    def __init__(self, config: Config, until_end: bool) -> None:
        self._config, self._until_end = config, until_end

    def setup(self) -> None:
        serve_metrics(self._config)

    def process(self, _: bytes, tracker: Any = _tracker) -> Iterator[Any]:
        cursor = unpack(tracker.current_restriction(), _Cursor)
        if cursor.done:
            return
        reader = _readers.take(cursor.token) or _Reader(self._config, self._until_end, cursor)
        cursor, parked = reader.cursor, False
        try:
            for _batch in range(BUNDLE_BATCHES):
                batch = reader.read()
                if not tracker.try_claim(pack(cursor)):
                    return
                if batch:
                    yield TimestampedValue(batch, batch.stamp.read_ms / 1000)
                if cursor.done:
                    return
                if not batch or len(batch.records) < BATCH_RECORDS:
                    break
            cursor.token, parked = _readers.park(reader), True
            if tracker.try_claim(pack(cursor)):
                tracker.defer_remainder(Duration(0 if batch else IDLE_S))
        finally:
            if not parked:
                reader.close()


class _ReadForeverFn(_ReadFn):
    @beam.DoFn.unbounded_per_element()
    def process(self, _: bytes, tracker: Any = _tracker, watermark: Any = _watermark) -> Any:
        return super().process(_, tracker)
