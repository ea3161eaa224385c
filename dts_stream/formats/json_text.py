"""JSON in and out."""

import json
from functools import partial
from typing import Any

import msgspec
import orjson

from dts_stream.config.stream import LimitsConfig
from dts_stream.formats.shapes import Fields, Shape, Writer
from dts_stream.formats.times import Refused

to_json = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)  # writes NaN as null

_decode = msgspec.json.Decoder().decode


class JsonCodec:
    def writer(self, topic: str, shape: Shape) -> Writer:
        return to_json

    def write(self, topic: str, message: Fields) -> bytes:
        return to_json(message)

    def read(self, payload: bytes) -> Any:
        return orjson.loads(payload)


def parse_json(limits: LimitsConfig, payload: Any) -> Any:
    try:
        try:
            found = _decode(payload)
        except ValueError:
            # NaN, Infinity or a number out of range spoils its own field, not the message.
            found = json.loads(payload)
    except ValueError:
        raise Refused("bad_json") from None
    except RecursionError:
        raise Refused("too_deep") from None
    opens: Any = ("{", "[") if type(payload) is str else (b"{", b"[")
    if payload.count(opens[0]) + payload.count(opens[1]) > limits.nesting:
        level = [found]
        for _ in range(limits.nesting):
            items = (n.values() if type(n) is dict else n for n in level if _nests(n))
            level = [child for children in items for child in children if _nests(child)]
        if level:
            raise Refused("too_deep")
    return found


def _nests(value: object) -> bool:
    return type(value) is dict or type(value) is list
