"""A batch of records, and its slices: one for each shard of series."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from dts_stream.formats.decode import Record
from dts_stream.state.packing import pack, unpack
from dts_stream.windows.readings import Fields, Readings

# The client's own records have many more.
_FIELDS: Callable[[Record], Any] = attrgetter(*Record._fields)


class Position(msgspec.Struct, array_like=True, frozen=True):
    epoch: str = ""  # changes when offsets start again, as in a topic made anew; none if unknown
    offset: int = 0


class Cover(msgspec.Struct, array_like=True, frozen=True):
    """The offsets of one partition that a batch stands for, whether or not each has a record."""

    partition: int
    epoch: str
    start: int
    stop: int
    level_ms: float = 0  # all that was sent to the partition before this time lies before `stop`
    first: int = 0  # where this run began to read
    end: int | None = None  # and where it will end


class Stamp(msgspec.Struct, array_like=True, frozen=True):
    """What the source says of a batch. A source other than Kafka says only whether it is recent."""

    read_ms: float
    recent: bool = False
    covers: tuple[Cover, ...] = ()
    partitions: int = 0


class Batch(msgspec.Struct):
    stamp: Stamp
    records: list[Record]


def plain(records: Sequence[Record]) -> list[Record]:
    return list(map(Record._make, map(_FIELDS, records)))


def shard_of(series: str, shards: int) -> int:
    """The same in every process and every run, which Python's own hash is not."""
    return zlib.crc32(series.encode()) % shards


class _Packed(msgspec.Struct, array_like=True):
    stamp: Stamp
    series: list[str]
    index: bytes  # (3, reading) int64: time, record and the record's time
    channels: int
    values: bytes
    records: list[Record]
    refused: dict[int, str]
    extras: list[Fields | None] | None


@dataclass(frozen=True)
class Slice:
    """Readings with their records, any of which may yet become a dead letter."""

    stamp: Stamp
    readings: Readings
    records: Sequence[Record]
    refused: dict[int, str]  # by record

    def only(self, wanted: np.ndarray) -> "Slice":
        """What comes of the records that this mask picks."""
        readings = self.readings.take(np.flatnonzero(wanted[self.readings.record]))
        refused = {index: why for index, why in self.refused.items() if wanted[index]}
        return replace(self, readings=readings, refused=refused)

    def pack(self) -> bytes:
        """With only the records that its readings and refusals are of."""
        readings = self.readings
        kept = np.union1d(readings.record, np.array(list(self.refused), np.int64))
        index = np.stack([readings.time_ms, kept.searchsorted(readings.record), readings.sent_ms])
        return pack(
            _Packed(
                self.stamp,
                readings.series,
                index.tobytes(),
                readings.values.shape[1],
                readings.values.tobytes(),
                list(map(_FIELDS, map(self.records.__getitem__, kept.tolist()))),
                {int(kept.searchsorted(at)): why for at, why in self.refused.items()},
                readings.extras,
            )
        )

    @classmethod
    def unpack(cls, blob: bytes) -> "Slice":
        packed = unpack(blob, _Packed)
        time_ms, record, sent_ms = np.frombuffer(packed.index, np.int64).reshape(3, -1)
        values = np.frombuffer(packed.values).reshape(len(record), packed.channels)
        readings = Readings(packed.series, time_ms, values, record, sent_ms, packed.extras)
        return cls(packed.stamp, readings, packed.records, packed.refused)


def cut(whole: Slice, shards: int) -> Iterator[tuple[int, Slice]]:
    """Every shard hears of a batch from Kafka, even one with nothing for it."""
    readings, records = whole.readings, whole.records
    homes = {series: shard_of(series, shards) for series in set(readings.series)}
    home = np.fromiter(map(homes.get, readings.series), np.int64, len(readings))
    refused: dict[int, dict[int, str]] = {}
    if whole.refused:
        # A refused record stays with its good readings, if it has any, so that it is reported once.
        with_readings = dict(zip(readings.record.tolist(), home.tolist(), strict=True))
        for index, why in whole.refused.items():
            shard = with_readings.get(index, records[index].offset % shards)
            refused.setdefault(shard, {})[index] = why
    for shard in range(shards):
        own = readings.take(np.flatnonzero(home == shard)) if shards > 1 else readings
        if len(own) or shard in refused or whole.stamp.covers:
            yield shard, Slice(whole.stamp, own, records, refused.get(shard, {}))
