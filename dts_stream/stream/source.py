"""Partitions as batches that say which offsets they cover, and how far in time they reach."""

import logging
import math
import secrets
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.errors import (
    KafkaError,
    LogTruncationError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
)

from dts_stream.config.kafka import KafkaConfig
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream import clients
from dts_stream.stream.slices import Cover, Position, Stamp

log = logging.getLogger(__name__)

BATCH_RECORDS, BATCH_BYTES = 4096, 8 << 20
POLL_MS = 50
# Between two looks at the end offsets. Only a look shows that a reading has failed to come.
LOOK_S, LIVE_LOOK_S = 0.5, 0.1
IDENTIFY_S = 2.0  # and between two at the topic's id
ASK_MS = 2000
STALL_S = 30.0
READER = {"auto_offset_reset": "none", "fetch_max_wait_ms": POLL_MS}  # for a source's consumer
NO_POSITION = (
    LogTruncationError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
)  # which it raises


@dataclass
class _Partition:
    epoch: str
    first: int
    told: int  # where the last batch's cover stopped
    position: int
    stop: int | None
    end: int = 0  # at the last look
    look: tuple[float, int] | None = None  # the oldest look whose end has not been reached
    level_ms: float = 0


class Source:
    """The consumer has these partitions already. Reading stops at `ends`, if any are given."""

    def __init__(
        self,
        consumer: KafkaConsumer,
        admin: KafkaAdminClient,
        topic: str,
        starts: Mapping[int, Position],
        ends: Mapping[int, int] | None = None,
        live: bool = False,
    ) -> None:
        self.look_s = LIVE_LOOK_S if live else LOOK_S
        self.full = False  # the last poll gave as much as one may, so more is likely waiting
        self._consumer, self._admin, self._topic = consumer, admin, topic
        self._parts = {
            TopicPartition(topic, number): _Partition(
                at.epoch, at.offset, at.offset, at.offset, None if ends is None else ends[number]
            )
            for number, at in starts.items()
        }
        self._looked_at, self._identified_at, self._most = -math.inf, -math.inf, 8
        for key, part in self._parts.items():
            consumer.seek(key, part.position)
        consumer.resume(*self._parts)
        self._identify()

    @property
    def lag(self) -> int:
        return sum(max(part.end - part.position, 0) for part in self._parts.values())

    @property
    def finished(self) -> bool:
        return all(p.stop is not None and p.position >= p.stop for p in self._parts.values())

    def poll(self, timeout_ms: int = POLL_MS) -> list[Record]:
        """The next records. They are covered by the next `stamp`."""
        self.full = False
        with _patient():
            self._look()
        try:
            polled = self._consumer.poll(timeout_ms, self._most)
        except NO_POSITION as error:
            if self._consumer.assignment() == self._parts.keys():
                with _patient():
                    self._identify()
                    self._recover(getattr(error, "divergent_offsets", ()))
            return []
        if self._consumer.assignment() != self._parts.keys():
            return []
        records: list[Record] = []
        for key, part in self._parts.items():
            records += self._advance(key, part, polled.get(key, []))
        if records:
            self.full = len(records) >= self._most
            size = sum(len(record.value or b"") for record in records) / len(records)
            self._most = int(min(max(BATCH_BYTES / (size + 1), 1), 4 * self._most, BATCH_RECORDS))
        return records

    def stamp(self, partitions: int) -> Stamp:
        """Covers all that `poll` has given since the last one."""
        covers = []
        for key, part in self._parts.items():
            stretch = part.told, part.position, part.level_ms, part.first, part.stop
            covers.append(Cover(key.partition, part.epoch, *stretch))
            part.told = part.position
        return Stamp(time.time() * 1000, False, tuple(covers), partitions)

    def _advance(
        self, key: TopicPartition, part: _Partition, records: list[Record]
    ) -> list[Record]:
        if records:
            part.position = records[-1].offset + 1
        elif part.position < part.end:
            # Transaction markers and compacted records move the position without a record.
            part.position = self._consumer.position(key, POLL_MS) or part.position
        if part.stop is not None and part.position >= part.stop:
            records = [record for record in records if record.offset < part.stop]
            part.position = max(part.stop, part.told)
            self._consumer.pause(key)
        if part.look and part.position >= part.look[1]:
            part.level_ms, part.look = part.look[0], None
        return records

    def _look(self) -> None:
        if time.monotonic() - self._looked_at < self.look_s:
            return
        try:
            if not self._parts:
                # This asks for a deleted topic again, which the client would not for minutes.
                self._consumer.partitions_for_topic(self._topic)
                return
            if time.monotonic() - self._identified_at >= IDENTIFY_S:
                self._identify()
            now_ms, ends = time.time() * 1000, self._consumer.end_offsets(list(self._parts), ASK_MS)
        finally:
            self._looked_at = time.monotonic()
        for key, end in ends.items():
            part = self._parts[key]
            part.end = end
            # What came after a run's last offset is not read, so its level stays behind.
            if part.stop is None or end <= part.stop:
                part.look = part.look or (now_ms, end)

    def _identify(self) -> None:
        topic_id, _ = clients.identify(self._admin, self._topic)
        self._identified_at = time.monotonic()
        for key, part in self._parts.items():
            if not part.epoch.startswith(topic_id):
                if part.epoch:
                    log.warning("%s was made anew; reading partition %d from its start", *key)
                self._restart(key, topic_id)

    def _restart(self, key: TopicPartition, epoch: str) -> None:
        first = self._consumer.beginning_offsets([key], clients.CONNECT_MS)[key]
        self._parts[key] = _Partition(epoch, 0, 0, first, self._parts[key].stop)
        self._consumer.seek(key, first)

    def _recover(self, truncated: Container[TopicPartition]) -> None:
        """Go on from the oldest record there is, where ours is gone."""
        keys = list(self._parts)
        firsts = self._consumer.beginning_offsets(keys, ASK_MS)
        for key, end in self._consumer.end_offsets(keys, ASK_MS).items():
            part = self._parts[key]
            if (lost := firsts[key] - part.position) > 0:
                metrics.lost(lost)
                log.error(
                    "%d messages are lost: Kafka deleted them from partition %d of %s before they "
                    "were read; raise its retention, or add workers",
                    *(lost, key.partition, key.topic),
                )
                part.position = firsts[key]
                self._consumer.seek(key, part.position)
            elif part.position > end or (key in truncated and part.told):
                log.warning("%s was cut short; reading partition %d from its start", *key)
                self._restart(key, f"{part.epoch.partition('/')[0]}/{secrets.token_hex(4)}")


@contextmanager
def _patient() -> Iterator[None]:
    """A broker that is away, or a topic that is, is asked again at the next poll."""
    try:
        yield
    except KafkaError as error:
        if not error.retriable:
            raise


def read_topic(kafka: KafkaConfig, topic: str, newest: float = math.inf) -> Iterator[list[Record]]:
    """All that a topic holds now, or about so many of its newest records. No group is joined."""
    with (
        closing(clients.consumer(kafka, **READER)) as consumer,
        closing(clients.admin(kafka)) as admin,
    ):
        ends = clients.end_offsets(consumer, topic)
        firsts = consumer.beginning_offsets(list(ends), clients.CONNECT_MS)
        share = min(newest / max(sum(ends.values()) - sum(firsts.values()), 1), 1)
        epoch = clients.identify(admin, topic)[0]
        starts = {
            key.partition: Position(epoch, end - int((end - firsts[key]) * share))
            for key, end in ends.items()
        }
        consumer.assign(list(ends))
        source = Source(consumer, admin, topic, starts, numbered(ends))
        heard_at = time.monotonic()
        while not source.finished:
            if records := source.poll():
                yield records
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > STALL_S:
                raise DtsError(f"Kafka at {kafka.bootstrap_servers} stopped answering")


def numbered(offsets: Mapping[TopicPartition, int]) -> dict[int, int]:
    return {key.partition: offset for key, offset in offsets.items()}
