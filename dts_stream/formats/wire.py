"""Confluent's wire format: a zero byte, a schema's id in four bytes, and the content."""

import logging
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from dts_stream.errors import DtsError, reason_for
from dts_stream.formats.registry import Registry, Schema
from dts_stream.formats.times import Refused

log = logging.getLogger(__name__)

Parse = Callable[[bytes], Any]  # gives dicts and lists as JSON would, or raises Refused

_HEADER = struct.Struct(">Bi")
_MOST_SCHEMAS = 4096


def header(schema_id: int) -> bytes:
    return _HEADER.pack(0, schema_id)


def is_framed(payload: object) -> bool:
    return type(payload) is bytes and len(payload) >= _HEADER.size and not payload[0]


class Unframer:
    """Reads each message with its writer's own schema, which `prepare` turns into a parser."""

    def __init__(self, registry: Registry, type: str, prepare: Callable[[Schema], Parse]) -> None:
        self._registry, self._type, self._prepare = registry, type, prepare
        self._parser = lru_cache(_MOST_SCHEMAS)(self._fetch)
        self._unknown: set[int] = set()

    def begin_batch(self) -> None:
        """A schema that was unknown may have been registered for these newer messages."""
        self._unknown = set()

    def parse(self, payload: Any) -> Any:
        if not is_framed(payload):
            raise Refused("no_schema_id")
        number = _HEADER.unpack_from(payload)[1]
        if number < 0 or number in self._unknown:
            raise Refused("unknown_schema")
        return self._parser(number)(payload[_HEADER.size :])

    def _fetch(self, number: int) -> Parse:
        try:
            schema = self._registry.schema(number, serialized=self._type == "PROTOBUF")
        except Refused:
            self._unknown.add(number)
            raise
        try:
            if schema.type != self._type:
                raise ValueError(f"its type is {schema.type[:20]!r}, not {self._type}")
            return self._prepare(schema)
        except (DtsError, MemoryError):
            raise
        except Exception as error:  # the libraries raise many kinds on a schema that is not valid
            log.warning("cannot use the schema with the id %d: %s", number, reason_for(error))
            return _bad_schema


def _bad_schema(_: bytes) -> Any:
    raise Refused("bad_schema")
