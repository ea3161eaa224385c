"""One partition as batches, from a cursor that any process can go on from."""

import time
from contextlib import ExitStack, closing

import msgspec
from kafka import TopicPartition

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream import clients
from dts_stream.stream.group import Group
from dts_stream.stream.slices import Batch, Position
from dts_stream.stream.source import ASK_MS, BATCH_BYTES, BATCH_RECORDS, READER, Source

GATHER_S = 0.1  # a batch costs every shard a visit to its state
HEARTBEAT_S = 1.0  # between an idle reader's batches, which tell the shards that it is idle
LIVE_HEARTBEAT_S = 0.2  # as a missed step's row waits for one
IDLE_POLL_MS = 5  # other partitions' readers may be waiting for the same thread


class Cursor(msgspec.Struct):
    """The restriction: all that is needed to read on in another process."""

    topic: str = ""
    partition: int = 0
    partitions: int = 0
    end: int | None = None
    run: str = ""  # of the job that came to `at`
    at: Position = Position()
    token: str = ""  # of the parked reader
    done: bool = False


class Reader:
    def __init__(self, config: Config, run: str, cursor: Cursor) -> None:
        if cursor.topic != config.input.topic:
            raise DtsError(f"the saved state is of the topic {cursor.topic}; start without it")
        self.cursor, self._said_at, live = cursor, 0.0, bool(config.output.live_topic)
        self._heartbeat_s = LIVE_HEARTBEAT_S if live else HEARTBEAT_S
        with closing(Group(config)) as group:
            origin = group.origin()
        done = origin.starts.get(cursor.partition, Position())
        # A runner's checkpoint may lie before the group's commit, and a savepoint is another job's.
        overtaken = done.epoch == cursor.at.epoch and done.offset > cursor.at.offset
        if overtaken or cursor.run != run:
            cursor.at = done
        cursor.run = run
        with ExitStack() as stack:
            consumer = clients.consumer(config.kafka, **READER)
            stack.callback(consumer.close, timeout_ms=ASK_MS)
            admin = stack.enter_context(closing(clients.admin(config.kafka)))
            consumer.assign([TopicPartition(cursor.topic, cursor.partition)])
            ends = None if cursor.end is None else {cursor.partition: cursor.end}
            starts = {cursor.partition: cursor.at}
            self._source = Source(consumer, admin, cursor.topic, starts, ends, live)
            self.close = stack.pop_all().close

    @property
    def lag(self) -> int:
        return self._source.lag

    def read(self) -> Batch | None:
        """The next batch, which moves the cursor; None if there is nothing to say."""
        cursor, source, records = self.cursor, self._source, self._gather()
        metrics.lag((cursor.topic, cursor.partition), source.lag)
        if (
            not (records or source.finished)
            and time.monotonic() < self._said_at + self._heartbeat_s
        ):
            return None
        stamp, self._said_at = source.stamp(cursor.partitions), time.monotonic()
        cursor.at, cursor.done = (
            Position(stamp.covers[0].epoch, stamp.covers[0].stop),
            source.finished,
        )
        return Batch(stamp, records)

    def _gather(self) -> list[Record]:
        source, records, began, size = self._source, list[Record](), time.monotonic(), 0
        while True:
            more = source.poll(IDLE_POLL_MS)
            records += more
            size += sum(len(record.value or b"") for record in more)
            # A new consumer's first records take a while, and it may not get a second bundle.
            waited = time.monotonic() - began > (GATHER_S if records else ASK_MS / 1000)
            drained = source.finished or not (more or source.lag)
            if waited or drained or len(records) >= BATCH_RECORDS or size >= BATCH_BYTES:
                return records
