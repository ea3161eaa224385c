"""Cut a batch of decoded records into one slice for each shard of series."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace

import msgspec
import numpy as np

from dts_stream.beam.elements import Batch, Stamp
from dts_stream.formats.decode import Record
from dts_stream.windows.readings import Readings
from dts_stream.windows.track import Tombstone

_INDEX_COLUMNS = ("time_ms", "record", "partition", "mark")
_CHUNK = 32_768


def shard_of(series: str, shards: int) -> int:
    """The same in every process and every run, which Python's own hash is not."""
    return zlib.crc32(series.encode()) % shards


class Slice(msgspec.Struct, array_like=True):
    """Readings in columns, with their records, any of which may yet become a dead letter."""

    stamp: Stamp
    series: list[str]
    index: bytes  # (4, reading) int64, the columns _INDEX_COLUMNS
    values: bytes  # (reading, channel) float64
    records: list[Record]
    refused: dict[int, str]
    tombstones: dict[str, Tombstone | None] = {}

    @classmethod
    def of(
        cls, stamp: Stamp, readings: Readings, records: Sequence[Record], refused: dict[int, str]
    ) -> "Slice":
        """Keeps only the records that these readings and refusals are of."""
        kept = np.union1d(readings.record, np.array(list(refused), np.int64))
        readings = replace(readings, record=kept.searchsorted(readings.record))
        return cls(
            stamp,
            readings.series,
            np.stack([getattr(readings, name) for name in _INDEX_COLUMNS]).tobytes(),
            readings.values.tobytes(),
            [records[index] for index in kept.tolist()],
            {int(kept.searchsorted(index)): reason for index, reason in refused.items()},
        )

    def readings(self, channels: int) -> Readings:
        index = np.frombuffer(self.index, np.int64).reshape(len(_INDEX_COLUMNS), -1)
        values = np.frombuffer(self.values).reshape(-1, channels)
        return Readings(self.series, values=values, **dict(zip(_INDEX_COLUMNS, index, strict=True)))


def cut(
    batch: Batch, readings: Readings, refused: dict[int, str], shards: int
) -> Iterator[tuple[int, Slice]]:
    """Every shard hears of a numbered batch, even one with nothing for it."""
    homes = {series: shard_of(series, shards) for series in {*readings.series, *batch.tombstones}}
    home = np.fromiter(map(homes.get, readings.series), np.int64, len(readings))
    # A refused record stays with its good readings, if it has any, so that it is reported once.
    record_home = np.arange(len(batch.records)) % shards
    record_home[readings.record] = home
    bad = np.array(list(refused), np.int64)
    for shard in range(shards):
        own = readings.take(np.flatnonzero(home == shard))
        own_refused = {index: refused[index] for index in bad[record_home[bad] == shard].tolist()}
        piece = Slice.of(batch.stamp, own, batch.records, own_refused)
        piece.tombstones = {k: stone for k, stone in batch.tombstones.items() if homes[k] == shard}
        if piece.records or batch.stamp.number is not None:
            yield shard, piece


def in_time_order(slices: Iterable[Slice], channels: int, now_ms: float) -> Iterator[Slice]:
    """All of a shard's input as a numbered stream, oldest reading first, that ends in a flush."""
    parts, records, refused = [], list[Record](), dict[int, str]()
    for piece in slices:
        readings = piece.readings(channels)
        parts.append(replace(readings, record=readings.record + len(records)))
        refused |= {len(records) + index: reason for index, reason in piece.refused.items()}
        records += piece.records
    columns = ([getattr(part, column.name) for part in parts] for column in fields(Readings)[1:])
    joined = Readings([key for part in parts for key in part.series], *map(np.concatenate, columns))
    chunks = np.array_split(joined.time_ms.argsort(kind="stable"), len(joined) // _CHUNK + 1)
    for number, rows in enumerate(chunks):
        last = number == len(chunks) - 1
        stamp = Stamp(now_ms, False, number, flush=last)
        yield Slice.of(stamp, joined.take(rows), records, refused if last else {})
