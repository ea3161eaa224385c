"""The two interfaces behind which each format stands, and the choice among them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import orjson

from dts_stream.config import Config
from dts_stream.config.registry import RegistryConfig
from dts_stream.formats.shapes import Fields, Shape

Writer = Callable[[Fields], bytes]

to_json = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)  # writes NaN as null


class Codec(Protocol):
    """An `output.encoding`. A message is a dict, as the JSON encoding has it."""

    def writer(self, topic: str, shape: Shape) -> Writer:
        """For many messages of one shape."""

    def write(self, topic: str, message: Fields) -> bytes:
        """For one message, of any shape."""

    def read(self, payload: bytes) -> Any:
        """The inverse. Raises ValueError, KeyError or TypeError on another program's message."""


class JsonCodec:
    def writer(self, topic: str, shape: Shape) -> Writer:
        return to_json

    def write(self, topic: str, message: Fields) -> bytes:
        return to_json(message)

    def read(self, payload: bytes) -> Any:
        return orjson.loads(payload)


JSON = JsonCodec()


def output_codec(config: Config) -> Codec:
    return _codec(config.output.encoding, config.registry)


@cache
def _codec(encoding: str, registry: RegistryConfig) -> Codec:
    return JSON
