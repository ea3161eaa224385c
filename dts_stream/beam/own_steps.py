"""Steps of a user's own in a Kafka-to-Kafka pipeline, which keep its commits and dead letters."""

from collections.abc import Callable
from typing import Any

import apache_beam as beam
import msgspec

from dts_stream.beam.elements import Output
from dts_stream.beam.fill_gaps import FillGaps, as_bytes
from dts_stream.beam.kafka_read import upstream
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.codecs import output_codec
from dts_stream.stream.slices import Batch, plain


class MapMessages(beam.PTransform):
    """Goes between `ReadFromKafka` and `FillGaps`.

    `change(key, value)` gets a record's bytes, and gives any message that `FillGaps` takes, or None
    to leave the record out.
    """

    def __init__(self, change: Callable[[bytes | None, bytes | None], Any]) -> None:
        super().__init__()
        self._change = change

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | beam.Map(_change_batch, self._change).with_output_types(Batch)


class MapWindows(beam.PTransform):
    """Goes between `FillGaps(...).for_kafka()` and `WriteToKafka`.

    `change(window)` gets an output message as a dict, and gives a dict, or None to leave it out.
    """

    def __init__(self, change: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        super().__init__()
        self._change = change

    def expand(self, output: beam.PCollection) -> beam.PCollection:
        config = fill.config if (fill := upstream(output, FillGaps)) else Config()
        return output | beam.Map(_change_output, self._change, config).with_output_types(Output)


def _change_batch(batch: Batch, change: Callable[..., Any]) -> Batch:
    changed = ((record, change(record.key, record.value)) for record in plain(batch.records))
    kept = [record._replace(value=as_bytes(new)) for record, new in changed if new is not None]
    return Batch(batch.stamp, kept)


def _change_output(output: Output, change: Callable[..., Any], config: Config) -> Output:
    if not isinstance(output, Output):
        raise DtsError("MapWindows takes what FillGaps(...).for_kafka() gives")
    windows, codec = [], output_codec(config)
    for message in output.windows:
        if (window := change(codec.read(message.value or b""))) is not None:
            fields = msgspec.json.decode(as_bytes(window) or b"")  # with only JSON's types
            windows.append(message._replace(value=codec.write(config.output.topic, fields)))
    return msgspec.structs.replace(output, windows=windows)
