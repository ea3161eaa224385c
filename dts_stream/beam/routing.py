"""The DoFns that hold no state: decode and route by series, and window a bounded input."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.transforms.userstate import TimerSpec, on_timer

from dts_stream.beam.elements import Work
from dts_stream.beam.worker import now_ms, read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.formats.decode import Record
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import steps
from dts_stream.stream.slices import Batch, Slice, cut
from dts_stream.windows.pages import Store
from dts_stream.windows.readings import Readings
from dts_stream.windows.windower import Windower

# Never set. With no timer of this kind in a pipeline, Beam's default runner would download Prism.
_UNUSED = TimerSpec("unused", beam.TimeDomain.REAL_TIME)
_unused = beam.DoFn.TimerParam(_UNUSED)


class ShardedFn(beam.DoFn):
    def __init__(self, models: list[str], config: Config, shards: int) -> None:
        self._models, self._config, self._shards = models, config, shards

    def setup(self) -> None:
        serve_metrics(self._config)
        self._catalogue = Catalogue.of(self._config, self._models, read_bytes)
        steps.check(self._config, self._catalogue)

    def _windower(self, store: Store) -> Windower:
        return Windower(self._config, self._catalogue.fresh(), store)


class Route(ShardedFn):
    def setup(self) -> None:
        super().setup()
        self._decoder = steps.new_decoder(self._config, self._catalogue)

    def process(self, batch: Batch) -> Iterator[tuple[int, bytes]]:
        if not isinstance(batch, Batch):
            raise DtsError("to change what ReadFromKafka gives before FillGaps, use MapMessages")
        for shard, piece in cut(steps.decode(self._decoder, batch), self._shards):
            yield shard, piece.pack()


class WindowAll(ShardedFn):
    """A shard's whole input is at hand, so each window goes out once, and none is late."""

    @on_timer(_UNUSED)
    def on_unused(self) -> None:
        pass

    def process(self, element: tuple[int, Iterable[bytes]], _: Any = _unused) -> Iterator[Work]:
        parts, records, refused = [], list[Record](), dict[int, str]()
        for piece in map(Slice.unpack, element[1]):
            parts.append(piece.readings.shifted(len(records)))
            refused |= {len(records) + index: why for index, why in piece.refused.items()}
            records += piece.records
        readings = Readings.concat(parts)
        readings = readings.take(np.argsort(readings.time_ms, kind="stable"))
        windower = self._windower(MemoryStore())
        windower.roster.clock.now_ms = now_ms()
        if refused := steps.add(windower, readings, self._config.limits.series) | refused:
            yield Work(dead_letters=steps.dead_letters(records, refused))
        yield from map(Work, steps.ready(windower, flush=True))
