"""The DoFns before the model: decode and route by series, then hold each shard in Beam state."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.transforms.userstate import (
    BagStateSpec,
    ReadModifyWriteStateSpec,
    TimerSpec,
    on_timer,
)
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp

from dts_stream.beam.elements import Batch, Work, pack, unpack
from dts_stream.beam.shard import Head, Shard
from dts_stream.beam.slices import Slice, cut, in_time_order
from dts_stream.beam.worker import Parking, now_ms, read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Decoder
from dts_stream.model.folder import read_info
from dts_stream.stream import steps
from dts_stream.stream.spread import in_sent_order

_BYTES = beam.coders.BytesCoder()
_HEAD = ReadModifyWriteStateSpec("head", _BYTES)
_LOG = BagStateSpec("log", _BYTES)  # a whole dump of the windower, then its changes
_HELD = BagStateSpec("held", _BYTES)  # slices whose turn has not come
_DUE = TimerSpec("due", beam.TimeDomain.REAL_TIME)
_END = TimerSpec("end", beam.TimeDomain.WATERMARK)
_head, _log, _held = map(beam.DoFn.StateParam, (_HEAD, _LOG, _HELD))
_due, _end = map(beam.DoFn.TimerParam, (_DUE, _END))

_shards: Parking[Shard] = Parking()


class _BatchCoder(beam.coders.Coder):
    """Beam weighs elements by encoding them, which for a batch costs as much as decoding it."""

    def encode(self, batch: Batch) -> bytes:
        return pack(batch)

    def decode(self, blob: bytes) -> Batch:
        return unpack(blob, Batch)

    def estimate_size(self, batch: Batch) -> int:
        return sum(len(record.value or b"") for record in batch.records)


beam.coders.registry.register_coder(Batch, _BatchCoder)


class _ShardedFn(beam.DoFn):
    def __init__(self, model: str, config: Config, shards: int) -> None:
        self._model, self._config, self._shards = model, config, shards

    def setup(self) -> None:
        serve_metrics(self._config)
        self._info = read_info(self._model, read_bytes)
        steps.check(self._config, self._info)


class Route(_ShardedFn):
    def setup(self) -> None:
        super().setup()
        self._decoder = Decoder(self._config, self._info.channels)

    def process(self, batch: Batch) -> Iterator[tuple[int, bytes]]:
        records, stamp = batch.records, batch.stamp
        if stamp.rebuild:
            readings, refused, _ = self._decoder.decode(records, stamp.read_ms)
        else:
            readings, refused, _ = steps.decode(self._decoder, records, stamp.read_ms)
        # A Kafka time, unlike an offset, says how far to rewind on every partition at once.
        kafka_ms = np.array([record.timestamp or 0 for record in records], np.int64)
        readings.mark[:] = kafka_ms[readings.record]
        for shard, piece in cut(batch, in_sent_order(readings, records), refused, self._shards):
            yield shard, pack(piece)


class Order(_ShardedFn):
    """A bounded source comes in any order, which must not make its readings late."""

    def process(self, element: tuple[int, Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
        shard, blobs = element
        slices = (unpack(blob, Slice) for blob in blobs)
        for piece in in_time_order(slices, len(self._info.channels), now_ms()):
            yield shard, pack(piece)


class Window(_ShardedFn):
    def __init__(self, model: str, config: Config, shards: int, bounded: bool) -> None:
        super().__init__(model, config, shards)
        self._bounded = bounded

    def process(
        self,
        element: tuple[int, bytes],
        head: Any = _head,
        log: Any = _log,
        held: Any = _held,
        due: Any = _due,
        end: Any = _end,
    ) -> Iterator[Work]:
        number, blob = element
        piece = unpack(blob, Slice)
        if not self._bounded:  # a bounded input marks its own end
            end.set(GlobalWindow().max_timestamp())
        shard = self._open(number, head, log)
        if piece.stamp.number in (None, shard.head.next):
            yield from shard.take(piece)
            if shard.head.waiting:
                yield from _release(shard, held)
        else:
            held.add(blob)
            shard.head.waiting += 1
        self._save(shard, head, log, due)

    @on_timer(_DUE)
    def on_due(
        self, number: Any = beam.DoFn.KeyParam, head: Any = _head, log: Any = _log, due: Any = _due
    ) -> Iterator[Work]:
        shard = self._open(number, head, log)
        yield from shard.tick(now_ms())
        self._save(shard, head, log, due)

    @on_timer(_END)
    def on_end(
        self, number: Any = beam.DoFn.KeyParam, head: Any = _head, log: Any = _log, due: Any = _due
    ) -> Iterator[Work]:
        """The job is being drained. Some runners fire this early, so the state stays."""
        shard = self._open(number, head, log)
        yield from shard.finish(now_ms())
        self._save(shard, head, log)
        due.clear()

    def _open(self, number: int, head_state: Any, log: Any) -> Shard:
        blob = head_state.read()
        head = unpack(blob, Head) if blob else Head(self._shards)
        if shard := _shards.take(head.token):
            return shard
        if head.shards != self._shards:
            raise DtsError(f"the saved state has {head.shards} shards; keep that, or start anew")
        windower = steps.new_windower(self._config, self._info)
        for entry in sorted(log.read()) if blob else ():
            windower.load(entry[8:])
        # The time since this state was saved is no sensor's silence.
        head.turn_ms, head.caught_up = 0, False
        return Shard(number, head, windower)

    def _save(self, shard: Shard, head: Any, log: Any, due: Any = None) -> None:
        entry, whole = shard.dump()
        if whole:
            log.clear()
        shard.head.writes += 1
        log.add(shard.head.writes.to_bytes(8) + entry)  # numbered, as a bag keeps no order
        shard.head.token = _shards.park(shard)
        head.write(pack(shard.head))
        # Flink never finishes a bounded job while a timer of this kind is pending.
        if due and not self._bounded and (tick_ms := shard.next_tick_ms(now_ms())):
            due.set(Timestamp(tick_ms / 1000))


def _release(shard: Shard, held: Any) -> Iterator[Work]:
    """Take the held slices whose turn has now come."""
    waiting = {unpack(blob, Slice).stamp.number: blob for blob in held.read()}
    if shard.head.next in waiting:
        while blob := waiting.pop(shard.head.next, None):
            yield from shard.take(unpack(blob, Slice))
        held.clear()
        for blob in waiting.values():
            held.add(blob)
        shard.head.waiting = len(waiting)
