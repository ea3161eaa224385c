"""What flows between the transforms. Whatever a runner shuffles or stores is versioned bytes."""

from typing import TypeVar

import msgspec

from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.formats.encode import Message
from dts_stream.windows.readings import Ready
from dts_stream.windows.track import Tombstone

VERSION = 1

T = TypeVar("T")
Offsets = dict[int, int]  # by partition


def pack(value: msgspec.Struct) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(value)


def unpack(blob: bytes, kind: type[T]) -> T:
    if blob[0] != VERSION:
        raise DtsError(f"the saved state is of version {blob[0]}; start without the savepoint")
    return msgspec.msgpack.decode(memoryview(blob)[1:], type=kind)


class Barrier(msgspec.Struct, frozen=True):
    """Asks every shard to send all that is due, so that these offsets can be committed."""

    number: int
    first: Offsets  # where this run began to read
    reached: Offsets
    flushed: bool
    since_ms: int


class Stamp(msgspec.Struct, frozen=True):
    """What the source says about a batch of records."""

    read_ms: float
    caught_up: bool
    number: int | None = None  # where batches have an order, which a shuffle need not keep
    rebuild: list[int] | None = None  # their output went out before, from a windower of this shape
    flush: bool = False
    barrier: Barrier | None = None


class Batch(msgspec.Struct):
    stamp: Stamp
    records: list[Record]
    tombstones: dict[str, Tombstone | None] = {}


class Progress(msgspec.Struct):
    """One shard's answer to a barrier."""

    barrier: Barrier
    shard: int
    shards: int
    shape: list[int]
    oldest_ms: int | None  # the lowest Kafka time among the records that it still needs
    expired: dict[str, Tombstone | None]


class Work(msgspec.Struct):
    """What a shard lets go of. Progress rides behind the output that it vouches for."""

    ready: Ready | None = None
    dead_letters: list[Message] = []
    progress: Progress | None = None


class Output(msgspec.Struct):
    """The messages from one call of the model."""

    windows: list[Message]
    dead_letters: list[Message] = []
    due_ms: list[float] = []
    progress: list[Progress] = []
