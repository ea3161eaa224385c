"""Avro in and out, on fastavro."""

import io
import json
import re
from functools import lru_cache
from typing import Any

import fastavro
import orjson

from dts_stream.config.stream import LimitsConfig
from dts_stream.errors import DtsError, reason_for
from dts_stream.formats import wire
from dts_stream.formats.avro_schemas import bounded
from dts_stream.formats.json_text import to_json
from dts_stream.formats.registry import Registry, Schema
from dts_stream.formats.shapes import Fields, Shape, Writer, from_typed, shape_of, to_typed
from dts_stream.formats.times import Refused

SCHEMA_TYPE = "AVRO"

_UNSAFE = re.compile(r"^[0-9]|[^A-Za-z0-9_]")
_NAMESPACE = "dts_stream"
_MOST_SHAPES = 2048


def parser(schema: Schema, limits: LimitsConfig) -> wire.Parse:
    parsed = bounded(schema, limits.nesting)

    def parse(content: bytes) -> Any:
        source = io.BytesIO(content)
        try:
            found: Any = fastavro.schemaless_reader(source, parsed, None)
        except (EOFError, ValueError, IndexError, OverflowError):
            raise Refused("bad_avro") from None
        if source.tell() != len(content):
            raise Refused("bad_avro")
        return found["root"]

    return parse


class AvroCodec:
    """Registers each shape under the subject TOPIC-value."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._writer = lru_cache(_MOST_SHAPES)(self._new_writer)
        self._unframer = wire.Unframer(registry, SCHEMA_TYPE, _output_parser)

    def writer(self, topic: str, shape: Shape) -> Writer:
        return self._writer(topic, shape)

    def write(self, topic: str, message: Fields) -> bytes:
        try:
            return self._writer(topic, shape_of(message))(message)
        except DtsError:
            raise
        except (TypeError, ValueError) as error:
            raise DtsError(f"an output message does not fit Avro: {reason_for(error)}") from None

    def read(self, payload: bytes) -> Any:
        self._unframer.begin_batch()
        return self._unframer.parse(payload)

    def _new_writer(self, topic: str, shape: Shape) -> Writer:
        schema = _schema(shape) | {"namespace": _NAMESPACE}
        header = wire.header(self._registry.register(f"{topic}-value", json.dumps(schema)))
        parsed, convert = fastavro.parse_schema(schema), to_typed(shape, _UNSAFE)

        nested = [(f.name, f"{_NAMESPACE}.{f.shape.name}") for f in shape.fields if f.shape.fields]

        def write(message: Fields) -> bytes:
            # JSON is the quickest way from NumPy's arrays and NaN to lists and None.
            record, sink = orjson.loads(to_json(convert(message))), io.BytesIO()
            for name, branch in nested:  # told the union's branch, fastavro need not check it first
                if record.get(name):
                    record[name] = branch, record[name]
            fastavro.schemaless_writer(sink, parsed, record)
            return header + sink.getvalue()

        return write


def _schema(shape: Shape) -> Any:
    schema: Any = shape.type
    if shape.type == "timestamp":
        schema = {"type": "long", "logicalType": "timestamp-millis"}
    elif shape.items:
        key = "items" if shape.type == "array" else "values"
        schema = {"type": shape.type, key: _schema(shape.items)}
    elif shape.fields:
        schema = {"type": "record", "name": shape.name, "fields": []}
        for field in shape.fields:
            entry = {"name": field.spelled(_UNSAFE), "type": _schema(field.shape)}
            entry |= {"default": None} if field.shape.optional else {}
            entry |= {"doc": field.name} if entry["name"] != field.name else {}
            schema["fields"].append(entry)
    return ["null", schema] if shape.optional else schema


def _output_parser(schema: Schema) -> wire.Parse:
    parse, fields = parser(schema, LimitsConfig()), json.loads(schema.text)["fields"]
    names = [(field["name"], field.get("doc")) for field in fields]
    return lambda content: from_typed(parse(content), names)
