"""The interfaces behind which the formats stand, and the choice among them."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, Protocol

from dts_stream.config import Config
from dts_stream.config.registry import RegistryConfig
from dts_stream.config.stream import FRAMED_FORMATS
from dts_stream.errors import DtsError
from dts_stream.formats import connect, influx, wire
from dts_stream.formats.json_text import JsonCodec, parse_json
from dts_stream.formats.registry import Registry
from dts_stream.formats.shapes import Fields, Shape, Writer


class Parser(Protocol):
    """An `input.format`."""

    def begin_batch(self) -> None:
        """The messages that follow were read from Kafka after those before."""

    def parse(self, payload: Any) -> Any:
        """A document, or a list of them. Raises Refused."""


class Codec(Protocol):
    """An `output.encoding`. A message is a dict, as the JSON encoding has it."""

    def writer(self, topic: str, shape: Shape) -> Writer:
        """For many messages of one shape."""

    def write(self, topic: str, message: Fields) -> bytes:
        """For one message, of any shape."""

    def read(self, payload: bytes) -> Any:
        """The inverse. Another program's message may raise."""


JSON, CONNECT = JsonCodec(), connect.ConnectCodec()


class _Schemaless:
    def __init__(self, parse: Callable[[Any], Any]) -> None:
        self.parse = parse

    def begin_batch(self) -> None:
        pass


def input_parser(config: Config) -> Parser:
    name, from_json = config.input.format, partial(parse_json, config.limits)
    if name not in FRAMED_FORMATS:
        return _Schemaless(influx.lines if name == "influx" else from_json)
    registry = Registry(config.registry)
    if name == "json-schema":
        return wire.Unframer(registry, "JSON", lambda _: from_json)
    module = _extra(name)
    return wire.Unframer(registry, module.SCHEMA_TYPE, partial(module.parser, limits=config.limits))


def output_codec(config: Config) -> Codec:
    if config.output.encoding == "avro":
        return _avro(config.registry)
    return CONNECT if config.output.encoding == "connect" else JSON


def codec_of(payload: bytes, config: Config) -> Codec:
    """The one that wrote a message. A topic may hold several, from before a change of settings."""
    if wire.is_framed(payload):
        return _avro(config.registry)
    return CONNECT if payload.startswith(connect.PREFIX) else JSON


@cache
def _avro(registry: RegistryConfig) -> Codec:
    """One for the process, which so registers each schema once."""
    return _extra("avro").AvroCodec(Registry(registry))


def _extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"dts_stream.formats.{name}")
    except ModuleNotFoundError as error:
        raise DtsError(f"{name} needs {error.name}: install dts-stream[{name}]") from None
