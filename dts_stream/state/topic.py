"""A store in the group's state topic, read by offset, so that no worker needs a disk.

Every blob has keys of its own and is never rewritten, so a worker that has lost its partitions
without knowing can spoil nothing. Compaction removes a blob once it is dropped.
"""

import re
import secrets
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.encode import Message
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher
from dts_stream.windows.pages import Ref

CHUNK_BYTES = 256 << 10  # well below any broker's limit on a message
CACHE_BYTES = 8 << 20  # of records fetched beside the wanted one: neighbours are wanted together
STALL_S = 30.0
_CHUNK_BITS = 16

# A ref is the writer, the blob's serial number and chunk count, and its first chunk's offset.
_KEY = re.compile(rb"2/([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]+)")
_RELEASED_KEY = re.compile(rb"(expired|claim)/.*", re.DOTALL)


def state_topic(config: Config) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]", "_", config.kafka.group)[:240]
    return config.kafka.state_topic or f"{name}-state"


class TopicStore:
    def __init__(self, config: Config, publisher: Publisher) -> None:
        self._partition, self._publisher = TopicPartition(state_topic(config), 0), publisher
        self._prefix = f"{config.kafka.group}/{config.input.topic}/".encode()
        self._consumer = clients.consumer(config.kafka, fetch_max_wait_ms=10)
        self._consumer.assign([self._partition])
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cached_bytes = self._writer = self._serial = 0
        self._position = -1

    def write_as(self, run: str) -> None:
        """Mark further blobs as this run's, by which `sweep` knows those of the others."""
        if self._writer >> 32 != _tag(run):
            self._writer = _tag(run) << 32 | secrets.randbits(32)

    def put(
        self, blobs: Sequence[bytes], cold: bool = False, labels: Sequence[str] = ()
    ) -> list[Ref]:
        """A blob's label is for `labelled` to find it by."""
        sent = []
        for blob, label in zip(blobs, labels or [""] * len(blobs), strict=True):
            starts, self._serial = range(0, len(blob), CHUNK_BYTES), self._serial + 1
            number = self._serial << _CHUNK_BITS | len(starts)
            headers = [("label", label.encode())] if label else None
            chunks = zip(self._keys((self._writer, number, 0)), starts, strict=True)
            messages = (Message(key, blob[at : at + CHUNK_BYTES], headers) for key, at in chunks)
            sent.append((number, self._publisher.send(self._partition.topic, messages, 0)[0]))
        self._publisher.wait()
        return [(self._writer, number, future.value.offset) for number, future in sent]

    def get(self, ref: Ref) -> bytes:
        keys = self._keys(ref)
        found = {key: self._cache[key] for key in keys if key in self._cache}
        batches = self._batches(ref[2])
        while len(found) < len(keys):
            if (records := next(batches, None)) is None:
                raise DtsError(
                    f"the topic {self._partition.topic} has lost part of the group's state; "
                    "start again in a new --group"
                )
            for record in records:
                if record.value and record.key in keys:
                    found[record.key] = record.value
                elif record.value:
                    self._remember(record.key, record.value)
        return b"".join(found[key] for key in keys)

    def drop(self, refs: Iterable[Ref]) -> None:
        self._tombstone(key for ref in refs for key in self._keys(ref))

    def end(self) -> int:
        return self._consumer.end_offsets([self._partition], clients.CONNECT_MS)[self._partition]

    def records(self, start: int = 0) -> Iterator[tuple[bytes, Any]]:
        """This group's records up to the end, each with its key less the group's prefix."""
        for records in self._batches(start):
            for record in records:
                if record.key and record.key.startswith(self._prefix):
                    yield record.key.removeprefix(self._prefix), record

    def labelled(self, records: Iterable[Any]) -> Iterator[tuple[str, Ref, int, bytes]]:
        """The chunks among these records that have a label: each with a ref, and its place."""
        prefix = self._prefix
        for record in records:
            ours = record.headers and record.key.startswith(prefix)
            if ours and (key := _KEY.fullmatch(record.key, len(prefix))):
                writer, number, chunk = (int(part, 16) for part in key.groups())
                label = record.headers[0][1].decode()
                yield label, (writer, number, record.offset), chunk, record.value

    def sweep(self, start: int, stop: int, run: str) -> None:
        """Drop what other runs wrote between these offsets."""
        strays: set[bytes] = set()
        for key, record in self.records(start):
            if record.offset >= stop:
                break
            ours = _KEY.fullmatch(key)
            if record.value is None:
                strays.discard(record.key)
            elif int(ours[1], 16) >> 32 != _tag(run) if ours else _RELEASED_KEY.fullmatch(key):
                strays.add(record.key)
        self._tombstone(strays)

    def close(self) -> None:
        self._consumer.close(timeout_ms=1000)

    def _keys(self, ref: Ref) -> list[bytes]:
        return [b"%s2/%x/%x/%x" % (self._prefix, *ref[:2], n) for n in range(chunk_count(ref))]

    def _tombstone(self, keys: Iterable[bytes]) -> None:
        self._publisher.send(self._partition.topic, (Message(key, None) for key in keys), 0)

    def _remember(self, key: bytes, value: bytes) -> None:
        self._cached_bytes += len(value) - len(self._cache.pop(key, b""))
        self._cache[key] = value
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= len(self._cache.popitem(last=False)[1])

    def _batches(self, start: int) -> Iterator[list[Any]]:
        if start != self._position:  # or what the client has fetched ahead would be thrown away
            self._consumer.seek(self._partition, start)
        self._position, heard_at = -1, time.monotonic()
        while True:
            if records := self._consumer.poll(50, 10_000).get(self._partition):
                self._position, heard_at = records[-1].offset + 1, time.monotonic()
                yield records
            elif clients.position(self._consumer, self._partition) >= self.end():
                return
            elif time.monotonic() - heard_at > STALL_S:
                raise KafkaTimeoutError(f"the topic {self._partition.topic} cannot be read")


def chunk_count(ref: Ref) -> int:
    return ref[1] % (1 << _CHUNK_BITS)


def _tag(run: str) -> int:
    return zlib.crc32(run.encode()) >> 1
