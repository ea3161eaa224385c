"""`ReadFromKafka`: splittable DoFns on kafka-python, which need no Java expansion service."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from apache_beam.io.watermark_estimators import WalltimeWatermarkEstimator
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner, DirectRunner
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Duration
from kafka.errors import KafkaError

from dts_stream.beam.reader import Cursor, Reader
from dts_stream.beam.worker import Parking, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.state.packing import pack, unpack
from dts_stream.stream import clients, topics
from dts_stream.stream.slices import Batch
from dts_stream.stream.source import numbered

BUNDLE_BATCHES = 4  # a runner holds a bundle's output until the bundle ends
IDLE_S = 0.05
DISCOVER_S = 10.0  # between two looks for new partitions

T = TypeVar("T")


class ReadFromKafka(beam.PTransform):
    """Reads `input.topic` for `FillGaps`, from the group's last commit or the earliest offset.

    Each partition has a reader of its own. With `until_end` they stop at the end offsets that the
    job finds when it starts.
    """

    def __init__(self, config: Config, until_end: bool = False) -> None:
        super().__init__()
        self.config, self._until_end = config, until_end
        self.run = uuid.uuid4().hex  # names the job in its commits

    def expand(self, begin: Any) -> beam.PCollection:
        listing: type[_ListFn] = _ListFn if self._until_end else _ListForeverFn
        read: type[_ReadAllFn] = _ReadFn if self._until_end else _ReadForeverFn
        if isinstance(begin.pipeline.runner, DirectRunner | BundleBasedDirectRunner):
            if not self._until_end:
                raise DtsError("the in-process runner cannot read for ever; set until_end=True")
            read = _ReadAllFn
        # Flink matches sources to a savepoint's by position, and takes the first to have fired.
        # So the second is for a savepoint of release 0.1.0, which has no reader of ours.
        names = ("First",) if self._until_end else ("First", "Second")
        cursors = (
            [begin | name >> beam.Impulse() for name in names]
            | beam.Flatten()
            | "List" >> beam.ParDo(listing(self.config, self._until_end)).with_output_types(bytes)
        )
        if self._until_end:
            cursors |= "Spread" >> beam.Reshuffle()
        else:
            keyed = cursors | "Key" >> beam.Map(_by_partition)
            cursors = keyed | "Once" >> beam.ParDo(_OnceFn())
        reading = beam.ParDo(read(self.config, self.run)).with_output_types(Batch)
        return cursors | "Poll" >> reading


def _by_partition(cursor: bytes) -> tuple[int, bytes]:
    return unpack(cursor, Cursor).partition, cursor


_started = beam.DoFn.StateParam(ReadModifyWriteStateSpec("started", beam.coders.BooleanCoder()))


class _OnceFn(beam.DoFn):
    """An impulse may fire again when a job is restored, and no partition needs two readers."""

    def process(self, element: tuple[int, bytes], started: Any = _started) -> Iterator[bytes]:
        if not started.read():
            started.write(True)
            yield element[1]


def upstream(collection: beam.PCollection, kind: type[T]) -> T | None:
    """The transform of this kind that a collection comes from, through any other steps."""
    step = collection.producer
    while step:
        if isinstance(step.transform, kind):
            return step.transform
        step = step.parent
    inputs = (each for each in collection.producer.inputs if isinstance(each, beam.PCollection))
    return next(filter(None, (upstream(each, kind) for each in inputs)), None)


_readers: Parking[Reader] = Parking(lambda reader: reader.close())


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
        return unpack(self._cursor, Cursor).end is not None


class _Cursors(beam.RestrictionProvider):
    def initial_restriction(self, element: bytes) -> bytes:
        return element or pack(Cursor())

    def create_tracker(self, cursor: bytes) -> _Tracker:
        return _Tracker(cursor)

    def restriction_coder(self) -> beam.coders.Coder:
        return beam.coders.BytesCoder()

    def restriction_size(self, element: bytes, cursor: bytes) -> int:
        return 1


_tracker = beam.DoFn.RestrictionParam(_Cursors())
_watermark = beam.DoFn.WatermarkEstimatorParam(WalltimeWatermarkEstimator.default_provider())


class _ListFn(beam.DoFn):
    """Gives a cursor for each partition."""

    def __init__(self, config: Config, until_end: bool) -> None:
        self._config, self._until_end = config, until_end

    def process(self, _: bytes) -> Iterator[Any]:
        yield from map(pack, self._first_cursors())

    def _first_cursors(self) -> list[Cursor]:
        config, topic = self._config, self._config.input.topic
        topics.prepare_input(config)
        with closing(clients.consumer(config.kafka)) as consumer:
            ends = numbered(clients.end_offsets(consumer, topic))
        stops = ends if self._until_end else {}
        return [Cursor(topic, number, len(ends), stops.get(number)) for number in sorted(ends)]


class _ListForeverFn(_ListFn):
    """Its own cursor is the last that it gave."""

    @beam.DoFn.unbounded_per_element()
    def process(self, _: bytes, tracker: Any = _tracker, watermark: Any = _watermark) -> Any:
        last = unpack(tracker.current_restriction(), Cursor)
        if last.done:
            return
        new = self._further_cursors(last) if last.topic else self._first_cursors()
        if tracker.try_claim(pack(new[-1] if new else last)):
            yield from (TimestampedValue(pack(cursor), time.time()) for cursor in new)
            tracker.defer_remainder(Duration(DISCOVER_S))

    def _further_cursors(self, last: Cursor) -> list[Cursor]:
        count = 0
        with suppress(KafkaError), closing(clients.admin(self._config.kafka)) as admin:
            count = clients.identify(admin, last.topic)[1]
        return [Cursor(last.topic, number, count) for number in range(last.partitions, count)]


class _ReadAllFn(beam.DoFn):
    """Reads in one go, for the default runner, which cannot pause a splittable DoFn."""

    def __init__(self, config: Config, run: str) -> None:
        self._config, self._run = config, run

    def setup(self) -> None:
        serve_metrics(self._config)

    def process(self, element: bytes) -> Iterator[Any]:
        with closing(Reader(self._config, self._run, unpack(element, Cursor))) as reader:
            while not reader.cursor.done:
                if batch := reader.read():
                    yield batch


class _ReadFn(_ReadAllFn):
    def process(self, _: bytes, tracker: Any = _tracker) -> Iterator[Any]:
        cursor = unpack(tracker.current_restriction(), Cursor)
        if cursor.done:
            return
        reader = _readers.take(cursor.token) or Reader(self._config, self._run, cursor)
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
