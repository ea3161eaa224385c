"""`ReadFromKafka`: a splittable DoFn on kafka-python, which needs no Java expansion service."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import apache_beam as beam
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from apache_beam.io.watermark_estimators import WalltimeWatermarkEstimator
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner, DirectRunner
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Duration

from dts_stream.beam.elements import Batch, pack, unpack
from dts_stream.beam.reader import Cursor, Reader
from dts_stream.beam.worker import Parking, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError

BUNDLE_BATCHES = 4  # a runner holds a bundle's output until the bundle ends
IDLE_S = 0.05


class ReadFromKafka(beam.PTransform):
    """Reads `input.topic` for `FillGaps`, from the group's last commit or the earliest offset.

    One reader merges all partitions by time, so that a series spread over several is filled
    rightly. With `until_end` it stops at the end offsets that it finds when it starts.
    """

    def __init__(self, config: Config, until_end: bool = False) -> None:
        super().__init__()
        self._config, self._until_end = config, until_end

    def expand(self, begin: Any) -> beam.PCollection:
        read: type[_ReadAllFn] = _ReadFn if self._until_end else _ReadForeverFn
        if isinstance(begin.pipeline.runner, DirectRunner | BundleBasedDirectRunner):
            if not self._until_end:
                raise DtsError("the in-process runner cannot read for ever; set until_end=True")
            read = _ReadAllFn
        return (
            begin
            | beam.Impulse()
            | "Read" >> beam.ParDo(read(self._config, self._until_end)).with_output_types(Batch)
        )


_readers: Parking[Reader] = Parking(Reader.close)


class _Tracker(RestrictionTracker):
    """A position is the cursor after a batch. The work can be paused, but not divided."""

    def __init__(self, cursor: bytes) -> None:
        self._cursor, self._paused = cursor, False

    def current_restriction(self) -> bytes:
        return self._cursor

    def try_claim(self, cursor: bytes) -> bool:
        if not self._paused:
            self._cursor = cursor
        return not self._paused

    def try_split(self, fraction_of_remainder: float) -> tuple[bytes, bytes] | None:
        if fraction_of_remainder or self._paused or unpack(self._cursor, Cursor).done:
            return None
        rest, self._cursor, self._paused = self._cursor, pack(Cursor(done=True)), True
        return self._cursor, rest

    def check_done(self) -> None:
        if not unpack(self._cursor, Cursor).done:
            raise RuntimeError("the reader stopped with records left to read")

    def current_progress(self) -> RestrictionProgress:
        return RestrictionProgress(completed=0, remaining=1)

    def is_bounded(self) -> bool:
        return unpack(self._cursor, Cursor).ends is not None


class _Cursors(beam.RestrictionProvider):
    def initial_restriction(self, element: bytes) -> bytes:
        return pack(Cursor())

    def create_tracker(self, cursor: bytes) -> _Tracker:
        return _Tracker(cursor)

    def restriction_coder(self) -> beam.coders.Coder:
        return beam.coders.BytesCoder()

    def restriction_size(self, element: bytes, cursor: bytes) -> int:
        return 1


_tracker = beam.DoFn.RestrictionParam(_Cursors())
_watermark = beam.DoFn.WatermarkEstimatorParam(WalltimeWatermarkEstimator.default_provider())


class _ReadAllFn(beam.DoFn):
    """Reads in one go, for the default runner, which cannot pause a splittable DoFn."""

    def __init__(self, config: Config, until_end: bool) -> None:
        self._config, self._until_end = config, until_end

    def setup(self) -> None:
        serve_metrics(self._config)

    def process(self, _: bytes) -> Iterator[Any]:
        with closing(Reader(self._config, self._until_end, Cursor())) as reader:
            while not reader.cursor.done:
                if batch := reader.read():
                    yield batch


class _ReadFn(_ReadAllFn):
    def process(self, _: bytes, tracker: Any = _tracker) -> Iterator[Any]:
        cursor = unpack(tracker.current_restriction(), Cursor)
        if cursor.done:
            return
        reader = _readers.take(cursor.token) or Reader(self._config, self._until_end, cursor)
        cursor, parked = reader.cursor, False
        try:
            for _batch in range(BUNDLE_BATCHES):
                batch = reader.read()
                if not tracker.try_claim(pack(cursor)):
                    return
                if batch:
                    yield TimestampedValue(batch, batch.stamp.read_ms / 1000)
                if cursor.done:
                    return
                if not (batch and reader.lag):
                    break
            cursor.token, parked = _readers.park(reader), True
            if tracker.try_claim(pack(cursor)):
                tracker.defer_remainder(Duration(0 if batch else IDLE_S))
        finally:
            if not parked:
                reader.close()


class _ReadForeverFn(_ReadFn):
    @beam.DoFn.unbounded_per_element()
    def process(self, _: bytes, tracker: Any = _tracker, watermark: Any = _watermark) -> Any:
        return super().process(_, tracker)
