"""The embedded worker on each format, in and out: a part of `benchmarks.speed`.

Rates are messages per CPU-second at 1,000 series. A narrow message is one value, not one step.
"""

import base64
import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from benchmarks.stream import Backlog, backlog, embedded, speed
from benchmarks.traffic import Rig
from dts_stream.config import Config
from tests.formats.registry import LocalRegistry, record

STEPS = 128
Write = Callable[[dict[str, Any]], bytes]


def discovering(_: str, config: Config, work: Backlog) -> Callable[[], object]:
    return embedded([], config, work)


def protobuf_writer(registry: LocalRegistry, channels: tuple[str, ...]) -> Write:
    file, field = (
        descriptor_pb2.FileDescriptorProto(name="r.proto"),
        descriptor_pb2.FieldDescriptorProto,
    )
    reading = file.message_type.add(name="Reading")
    for number, name in enumerate(("series", "time", *channels), 1):
        kind = field.TYPE_DOUBLE if name in channels else field.TYPE_STRING
        reading.field.add(name=name, number=number, type=kind, label=field.LABEL_OPTIONAL)
    header = registry.add(base64.b64encode(file.SerializeToString()).decode(), "PROTOBUF") + b"\0"
    message = message_factory.GetMessages([file])["Reading"]
    return lambda fields: header + message(**fields).SerializeToString()


def by_format(bench: Rig) -> dict[str, float]:
    channels, plain = bench.info.channels, backlog(bench, 1000, STEPS)
    rates = {"json": speed(bench, embedded, plain), "no_model": speed(bench, discovering, plain)}
    for name in ("narrow", "telegraf", "influx"):
        rates[name] = speed(bench, embedded, backlog(bench, 1000, STEPS, name))
    with closing(LocalRegistry()) as registry:
        numbers, at = dict.fromkeys(channels, ("null", "double")), {"url": registry.url}
        avro = registry.avro_writer(record(series="string", time="string", **numbers))
        header = registry.add({"type": "object"}, "JSON")
        writers: dict[str, Write] = {
            "avro": lambda fields: avro(dict.fromkeys(channels) | fields),
            "protobuf": protobuf_writer(registry, channels),
            "json-schema": lambda fields: header + json.dumps(fields).encode(),
        }
        for name, write in writers.items():
            work = backlog(bench, 1000, STEPS, write=write)._replace(format=name)
            rates[name] = speed(bench, embedded, work, registry=at)
        for shape in ("window", "rows"):
            for encoding in ("json", "avro", "connect"):
                output = {"format": shape, "encoding": encoding}
                rates[f"{encoding}_{shape}_out"] = speed(
                    bench, embedded, plain, registry=at, output=output
                )
    return {name: rate.per_cpu_second for name, rate in rates.items()}
