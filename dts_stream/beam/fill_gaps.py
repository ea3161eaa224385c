"""`FillGaps`: readings from any source in, filled windows out."""

import copy
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import apache_beam as beam
import msgspec
import numpy as np
from apache_beam.ml.inference.base import RunInference
from apache_beam.transforms.window import GlobalWindows, TimestampedValue
from msgspec.structs import replace

from dts_stream.beam.dataflow import on_its_gpu
from dts_stream.beam.elements import Output
from dts_stream.beam.inference import Handler
from dts_stream.beam.kafka_read import ReadFromKafka, upstream
from dts_stream.beam.routing import Route, WindowAll
from dts_stream.beam.windowing import Window
from dts_stream.beam.worker import now_ms
from dts_stream.config import Config, load_config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.monitoring import metrics
from dts_stream.stream.slices import Batch, Stamp
from dts_stream.stream.source import BATCH_BYTES, BATCH_RECORDS

SHARDS = 8
MAX_SHARDS = 1024
BEHIND_S = 60

Folder = str | os.PathLike[str]


class Filled(NamedTuple):
    windows: beam.PCollection
    dead_letters: beam.PCollection


class FillGaps(beam.PTransform):
    """Gives each window as a dict: the output message of docs/messages.md.

    An input element is a message: a dict or row, JSON as bytes or text, or a (key, value) pair.
    `ReadFromKafka` is a source too. A bounded source may come in any order, and is flushed at its
    end. `model` is a folder on any filesystem that Beam reads, or a list of them. With none, each
    series' step and channels are discovered. Without a `config`, the defaults hold but no metrics
    port is opened. The number of `shards` bounds the parallelism.
    """

    def __init__(
        self,
        model: Folder | Sequence[Folder] | None = None,
        config: Config | None = None,
        shards: int = SHARDS,
    ) -> None:
        super().__init__()
        models = model if isinstance(model, list | tuple) else [] if model is None else [model]
        if not all(isinstance(each, str | os.PathLike) for each in models):
            raise DtsError("FillGaps takes the path of a model folder: save the model first")
        if not 1 <= shards <= MAX_SHARDS:
            raise DtsError(f"shards is {shards}, but must be from 1 to {MAX_SHARDS}")
        self._models, self._shards = [str(each) for each in models], shards
        self._config = config or load_config(metrics={"port": 0})
        self._gives = "windows"

    @property
    def config(self) -> Config:
        return self._config

    def with_dead_letters(self) -> Self:
        """Give a pair of collections. A dead letter is a dict of `reason`, `key` and `value`."""
        return self._giving("pair")

    def for_kafka(self) -> Self:
        """Give what `WriteToKafka` takes: encoded windows, dead letters and offsets to commit."""
        return self._giving("kafka")

    def expand(self, messages: beam.PCollection) -> Any:
        if self._config.output.live_topic and self._gives != "kafka":
            raise DtsError("output.live_topic needs FillGaps(...).for_kafka() and WriteToKafka")
        config = self._config
        if self._gives != "kafka":  # dicts, which only `WriteToKafka` would encode
            config = replace(config, output=replace(config.output, encoding="json"))
        settings, source = (self._models, config, self._shards), upstream(messages, ReadFromKafka)
        group = source.config if source and self._gives == "kafka" else None
        batches = messages
        if not source:
            batches = (
                messages
                | "Global" >> beam.WindowInto(GlobalWindows())
                | "Record" >> beam.Map(_as_record)
                | "Gather"
                >> beam.BatchElements(BATCH_RECORDS, BATCH_RECORDS, element_size_fn=_weight)
                | "Stamp" >> beam.Map(_as_batch)
            )
        # Flink finds a savepoint's state by this name, and its timers by a step's place in the
        # graph. So 0.1.0's state is taken over behind another source, and left behind Kafka's.
        slices = batches | ("Decode" if source else "Route") >> beam.ParDo(Route(*settings))
        if messages.is_bounded and not source:
            work = slices | beam.GroupByKey() | "Window" >> beam.ParDo(WindowAll(*settings))
        else:
            work = slices | "Window" >> beam.ParDo(
                Window(*settings, messages.is_bounded, group, source.run if source else "")
            )
        handler = Handler(self._models, on_its_gpu(config, messages.pipeline.options), group)
        output = work | "Infer" >> RunInference(handler).with_output_types(Output)
        if self._gives == "kafka":
            return output
        windows = output | "Windows" >> beam.FlatMap(_windows).with_output_types(dict)
        if self._gives == "windows":
            return windows
        return Filled(windows, output | "Dead" >> beam.FlatMap(_letters).with_output_types(dict))

    def _giving(self, gives: str) -> Self:
        other = copy.copy(self)
        other._gives = gives
        return other


def _as_record(message: Any, timestamp: Any = beam.DoFn.TimestampParam) -> tuple[Record, bool]:
    """The record, and whether it is recent. An element that was never given a time counts so."""
    key = None
    if type(message) is tuple and len(message) == 2:
        key, message = message
        key = key if key is None or isinstance(key, bytes) else _utf8(key)
    return Record(as_bytes(message), key), not 0 < float(timestamp) < time.time() - BEHIND_S


def as_bytes(message: Any) -> bytes | None:
    if isinstance(message, bytes | None):
        return message
    if not isinstance(message, str):
        with suppress(TypeError, ValueError, OverflowError, RecursionError):
            return _to_json(message._asdict() if hasattr(message, "_asdict") else message)
    return _utf8(message)  # if that is no JSON, it becomes a dead letter


def _utf8(value: object) -> bytes:
    return str(value).encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    """A JSON value for what NumPy, pandas and Beam put in rows."""
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "to_rfc3339"):
        return value.to_rfc3339()
    if hasattr(value, "_asdict"):
        return value._asdict()
    return dict(value) if hasattr(value, "keys") else str(value)


_to_json = msgspec.json.Encoder(enc_hook=_plain).encode


def _weight(element: tuple[Record, bool]) -> int:
    """A large record counts as several, so that a batch is bounded in bytes too."""
    return 1 + len(element[0].value or b"") * BATCH_RECORDS // BATCH_BYTES


def _as_batch(gathered: Sequence[tuple[Record, bool]]) -> Batch:
    records, recent = zip(*gathered, strict=True)
    return Batch(Stamp(now_ms(), recent[-1]), list(records))


def _windows(output: Output) -> Iterator[TimestampedValue]:
    metrics.latency((now_ms() - np.array(output.due_ms)) / 1000)
    # Batching stamps its elements with the end of time, which would defeat later windowing.
    for message in output.windows:
        yield TimestampedValue(msgspec.json.decode(message.value or b""), time.time())


def _letters(output: Output) -> Iterator[TimestampedValue]:
    for key, value, headers, _ in output.dead_letters:
        reason = dict(headers or ())["reason"].decode()
        yield TimestampedValue({"reason": reason, "key": key, "value": value}, time.time())
