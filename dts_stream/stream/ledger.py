"""The group's state topic, for the two things that the input topic cannot tell a worker.

One is which series have expired. The other is whether another worker holds part of a series.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import msgspec
from kafka import TopicPartition

from dts_stream.config import Config
from dts_stream.formats.encode import Message
from dts_stream.stream import clients
from dts_stream.windows.track import Tombstone

CLAIM_SERIES = 500
_ASK_MS = 30_000


class _Expired(msgspec.Struct, tag="expired/1"):
    series: str
    shape: list[int]
    at_ms: int
    tombstone: Tombstone


class _Claim(msgspec.Struct, tag="claim/1"):
    partition: int
    series: list[str]


_decode = msgspec.json.Decoder(_Expired | _Claim).decode


def state_topic(config: Config) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]", "_", config.kafka.group)[:240]
    return config.kafka.state_topic or f"{name}-state"


class Ledger:
    def __init__(self, config: Config, publisher: clients.Publisher) -> None:
        self._partition = TopicPartition(state_topic(config), 0)
        self._prefix = f"{config.kafka.group}/{config.input.topic}/".encode()
        self._publisher = publisher
        self._consumer = clients.consumer(config.kafka, fetch_max_wait_ms=10)
        self._consumer.assign([self._partition])

    def tombstones(self, shape: list[int], since_ms: int) -> Iterator[tuple[str, Tombstone | None]]:
        """Read the topic from its start. Entries from before a reset of the group do not count."""
        self._consumer.seek_to_beginning(self._partition)
        for key, entry in self._read():
            if isinstance(entry, _Expired) and entry.shape == shape and entry.at_ms >= since_ms:
                yield entry.series, entry.tombstone
            elif entry is None:
                yield key.removeprefix("expired/"), None

    def bury(self, tombstones: Mapping[str, Tombstone | None], shape: list[int]) -> None:
        now_ms = int(time.time() * 1000)
        self._write(
            (f"expired/{series}", _Expired(series, shape, now_ms, stone) if stone else None)
            for series, stone in tombstones.items()
        )

    def claim(self, pairs: Iterable[tuple[str, int]]) -> None:
        """Tell the other workers that these series came on these partitions."""
        by_partition: dict[int, list[str]] = {}
        for series, partition in pairs:
            by_partition.setdefault(partition, []).append(series)
        self._write(
            (f"claim/{partition}", _Claim(partition, series[first : first + CLAIM_SERIES]))
            for partition, series in by_partition.items()
            for first in range(0, len(series), CLAIM_SERIES)
        )

    def claims(self) -> Iterator[tuple[str, int]]:
        """What all workers have claimed since the last read."""
        for _, entry in self._read():
            if isinstance(entry, _Claim):
                yield from ((series, entry.partition) for series in entry.series)

    def close(self) -> None:
        self._consumer.close(timeout_ms=1000)

    def _write(self, entries: Iterable[tuple[str, _Expired | _Claim | None]]) -> None:
        messages = (
            Message(self._prefix + key.encode(), msgspec.json.encode(entry) if entry else None)
            for key, entry in entries
        )
        self._publisher.send(self._partition.topic, messages, self._partition.partition)
        self._publisher.wait()

    def _read(self) -> Iterator[tuple[str, _Expired | _Claim | None]]:
        end = self._consumer.end_offsets([self._partition], _ASK_MS)[self._partition]
        while clients.position(self._consumer, self._partition) < end:
            for record in self._consumer.poll(100, 10_000).get(self._partition, ()):
                if record.key and record.key.startswith(self._prefix):
                    with suppress(ValueError):
                        key = record.key.removeprefix(self._prefix).decode()
                        yield key, _decode(record.value) if record.value else None
