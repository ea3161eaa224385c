"""JSON in the envelope of Kafka Connect's JsonConverter: each message carries its schema."""

import re
from functools import lru_cache
from typing import Any

import orjson

from dts_stream.formats.json_text import to_json
from dts_stream.formats.shapes import Fields, Shape, Writer, from_typed, shape_of, to_typed

PREFIX = b'{"schema":{'

# Sinks put a field's name into SQL as it is, and devices choose the names of discovered channels.
_UNSAFE = re.compile(r"[^\w .\-/()%°]|^ | $")
_TYPES = {"int": "int32", "long": "int64", "timestamp": "int64", "record": "struct"}
_TIMESTAMP = {"name": "org.apache.kafka.connect.data.Timestamp", "version": 1}


class ConnectCodec:
    def writer(self, topic: str, shape: Shape) -> Writer:
        return _writer(shape)

    def write(self, topic: str, message: Fields) -> bytes:
        return _writer(shape_of(message))(message)

    def read(self, payload: bytes) -> Any:
        envelope = orjson.loads(payload)
        names = ((field["field"], field.get("doc")) for field in envelope["schema"]["fields"])
        return from_typed(envelope["payload"], names)


@lru_cache(maxsize=2048)
def _writer(shape: Shape) -> Writer:
    head, convert = b'{"schema":%b,"payload":' % to_json(_schema(shape)), to_typed(shape, _UNSAFE)
    return lambda message: b"%b%b}" % (head, to_json(convert(message)))


def _schema(shape: Shape) -> dict[str, Any]:
    schema: dict[str, Any] = {
        "type": _TYPES.get(shape.type, shape.type),
        "optional": shape.optional,
    }
    if shape.type == "timestamp":
        schema |= _TIMESTAMP
    elif shape.items and shape.type == "array":
        schema["items"] = _schema(shape.items)
    elif shape.items:
        schema |= {"keys": _schema(Shape("string")), "values": _schema(shape.items)}
    elif shape.fields:
        schema |= {"name": f"dts_stream.{shape.name}", "fields": []}
        for field in shape.fields:
            entry = {"field": field.spelled(_UNSAFE), **_schema(field.shape)}
            entry |= {"doc": field.name} if entry["field"] != field.name else {}
            schema["fields"].append(entry)
    return schema
