"""The DoFns that hold no state: decode and route by series, and window a bounded input."""

from collections.abc import Iterable, Iterator

import apache_beam as beam
import numpy as np

from dts_stream.beam.elements import Work
from dts_stream.beam.worker import now_ms, read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Decoder, Record
from dts_stream.model.folder import read_info
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import steps
from dts_stream.stream.slices import Batch, Slice, cut
from dts_stream.windows.readings import Readings


class ShardedFn(beam.DoFn):
    def __init__(self, model: str, config: Config, shards: int) -> None:
        self._model, self._config, self._shards = model, config, shards

    def setup(self) -> None:
        serve_metrics(self._config)
        self._info = read_info(self._model, read_bytes)
        steps.check(self._config, self._info)


class Route(ShardedFn):
    def setup(self) -> None:
        super().setup()
        self._decoder = Decoder(self._config, self._info.channels)

    def process(self, batch: Batch) -> Iterator[tuple[int, bytes]]:
        if not isinstance(batch, Batch):
            raise DtsError("to change what ReadFromKafka gives before FillGaps, use MapMessages")
        for shard, piece in cut(steps.decode(self._decoder, batch), self._shards):
            yield shard, piece.pack()


class WindowAll(ShardedFn):
    """A shard's whole input is at hand, so each window goes out once, and none is late."""

    def process(self, element: tuple[int, Iterable[bytes]]) -> Iterator[Work]:
        parts, records, refused = [], list[Record](), dict[int, str]()
        for piece in map(Slice.unpack, element[1]):
            parts.append(piece.readings.shifted(len(records)))
            refused |= {len(records) + index: why for index, why in piece.refused.items()}
            records += piece.records
        readings = Readings.concat(parts)
        readings = readings.take(np.argsort(readings.time_ms, kind="stable"))
        windower = steps.new_windower(self._config, self._info, MemoryStore())
        windower.fleet.clock.now_ms = now_ms()
        if refused := steps.add(windower, readings, self._config.limits.series) | refused:
            yield Work(dead_letters=steps.dead_letters(records, refused))
        yield from map(Work, steps.ready(windower, flush=True))
