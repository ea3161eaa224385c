"""Read several partitions side by side, and know whether the reader is caught up."""

import math
import time
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaError

from dts_stream.formats.decode import Record

BATCH_RECORDS = 4096
POLL_MS = 50
LOOK_S = 0.5  # between two looks at the end offsets
CAUGHT_UP_S = 2.0
ASK_MS = 2000


@dataclass
class _Partition:
    fetched: int
    end: int = 0  # at the last look
    stop: float = math.inf
    stamp: float = -math.inf  # the newest record time so far
    records: list[Record] = field(default_factory=list)
    stamps: list[float] = field(default_factory=list)  # `stamp` as it was after each record

    @property
    def position(self) -> int:
        return self.records[0].offset if self.records else self.fetched


class Source:
    """Holds back a partition while another still has older records, by their Kafka times.

    Left to itself the client reads a megabyte of one partition at a time, which on a backlog
    would make the rest of a series that is spread over partitions hours late.
    """

    def __init__(self, consumer: KafkaConsumer, starts: Mapping[TopicPartition, int]) -> None:
        self._consumer = consumer
        self._parts = {key: _Partition(offset) for key, offset in starts.items()}
        self._looked_at = self._level_at = self._polled_at = -math.inf
        self._look: tuple[float, dict[TopicPartition, int]] | None = None
        # Pass on only what the last look saw. That costs latency, and evens out live partitions.
        self.careful = False
        self.caught_up = False
        for key, offset in starts.items():
            consumer.seek(key, offset)
        consumer.resume(*starts)

    @property
    def positions(self) -> dict[TopicPartition, int]:
        """The next offset that `poll` will give from each partition."""
        return {key: part.position for key, part in self._parts.items()}

    @property
    def lag(self) -> int:
        return sum(max(part.end - part.position, 0) for part in self._parts.values())

    @property
    def finished(self) -> bool:
        return all(part.position >= part.stop for part in self._parts.values())

    def stop_at(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Give nothing from these offsets on. A partition that is not named has no end."""
        for key, part in self._parts.items():
            part.stop = offsets.get(key, math.inf)

    def poll(self) -> list[Record]:
        began = time.monotonic()
        if began - self._looked_at >= (POLL_MS / 1000 if self.careful else LOOK_S):
            self._look_at_ends()
        polled = self._consumer.poll(POLL_MS, BATCH_RECORDS)
        if self._consumer.assignment() != self._parts.keys():
            return []
        for key, part in self._parts.items():
            if records := polled.get(key):
                times = (record.timestamp or 0 for record in records)
                part.stamps += list(accumulate(times, max, initial=part.stamp))[1:]
                part.records += records
                part.stamp, part.fetched = part.stamps[-1], records[-1].offset + 1
                self.careful |= len(self._parts) > 1 and records[0].key is None
            elif part.fetched < part.end:
                # Transaction markers and deleted records move the position without a record.
                part.fetched = self._consumer.position(key, POLL_MS) or part.fetched
        records = self._release()
        if self._look and all(self._parts[k].position >= n for k, n in self._look[1].items()):
            self._level_at, self._look = self._look[0], None
        # A stall of our own, or a broker that does not answer, is no sensor's silence.
        now = time.monotonic()
        self.caught_up = now - min(self._level_at, self._polled_at) < CAUGHT_UP_S
        self._polled_at = now
        return records

    def _look_at_ends(self) -> None:
        try:
            ends = self._consumer.end_offsets(list(self._parts), ASK_MS) if self._parts else {}
        except KafkaError as error:
            if not error.retriable:
                raise
        else:
            for key, end in ends.items():
                self._parts[key].end = end
            self._look = self._look or (time.monotonic(), ends)
        self._looked_at = time.monotonic()

    def _release(self) -> list[Record]:
        parts = self._parts.values()
        behind = [part for part in parts if part.fetched < min(part.end, part.stop)]
        bound = min((part.stamp for part in behind), default=math.inf)
        # Records of one millisecond stay together, unless there are too many to wait for.
        if all(len(part.records) >= BATCH_RECORDS for part in behind if part.stamp == bound):
            bound += 1
        released: list[Record] = []
        for key, part in self._parts.items():
            stop = min(part.stop, part.end) if self.careful else part.stop
            count = bisect_left(part.records, stop, key=lambda record: record.offset)
            if len(parts) > 1:
                count = min(count, bisect_left(part.stamps, bound))
            released += part.records[:count]
            del part.records[:count], part.stamps[:count]
            full = len(part.records) >= BATCH_RECORDS or part.fetched >= part.stop
            (self._consumer.pause if full else self._consumer.resume)(key)
        return released
