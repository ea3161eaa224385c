"""Protobuf in, on Google's library."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from dts_stream.config.stream import LimitsConfig
from dts_stream.formats.decimals import from_unscaled
from dts_stream.formats.protobuf_schemas import MessageTypes
from dts_stream.formats.registry import Schema
from dts_stream.formats.times import Refused
from dts_stream.formats.wire import Parse

SCHEMA_TYPE = "PROTOBUF"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MOST_INDEXES = 100  # as deep as the library lets messages be declared
_VARINT_BYTES = 5


def parser(schema: Schema, limits: LimitsConfig) -> Parse:
    types = MessageTypes(schema)
    class_at = lru_cache(1024)(lambda indexes: GetMessageClass(types.at(list(indexes))))

    def parse(content: bytes) -> Any:
        try:
            indexes, start = _indexes(content)
            message = class_at(indexes).FromString(content[start:])
            return _Converter(limits.message_bytes).message(message, limits.nesting)
        except (DecodeError, IndexError, ValueError):
            raise Refused("bad_protobuf") from None

    return parse


def _indexes(content: bytes) -> tuple[tuple[int, ...], int]:
    """Which message of the schema this is, and where it starts. No indexes mean the first."""
    count, at = _zigzag(content, 0)
    if count > _MOST_INDEXES:
        raise ValueError
    indexes = []
    for _ in range(count):
        index, at = _zigzag(content, at)
        indexes.append(index)
    return tuple(indexes) or (0,), at


def _zigzag(content: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place in range(_VARINT_BYTES):
        number |= (content[at + place] & 0x7F) << 7 * place
        if content[at + place] < 0x80:
            if number & 1:  # negative
                break
            return number >> 1, at + place + 1
    raise ValueError


def _timestamp(message: Any) -> datetime | str:
    try:
        return _EPOCH + timedelta(seconds=message.seconds, microseconds=message.nanos // 1000)
    except OverflowError:
        return "out of range"


_WRAPPED = "Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes"
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "google.protobuf.Timestamp": _timestamp,
    "google.protobuf.Duration": lambda message: message.seconds + message.nanos / 1e9,
    "confluent.type.Decimal": lambda message: from_unscaled(message.value, message.scale),
    "google.type.Decimal": lambda message: message.value,
    **{f"google.protobuf.{kind}Value": lambda message: message.value for kind in _WRAPPED},
}
# These stand for JSON, and are read as the one field that they hold.
_HOLDERS = {f"google.protobuf.{name}" for name in ("Struct", "ListValue", "Value")}


class _Converter:
    """One message as dicts and lists.

    A number with no presence is 0 when the wire leaves it out, so an empty message of two bytes may
    stand for many values. `most` bounds them.
    """

    def __init__(self, most: int) -> None:
        self._left = most

    def message(self, message: Any, room: int) -> Any:
        descriptor: Descriptor = message.DESCRIPTOR
        if scalar := _SCALARS.get(descriptor.full_name):
            try:
                return scalar(message)
            except (AttributeError, TypeError):  # a schema's own type of that name
                raise Refused("bad_schema") from None
        if descriptor.full_name in _HOLDERS:
            return next((self._field(key, held, room) for key, held in message.ListFields()), None)
        self._spend(len(descriptor.fields), room)
        found = {
            field.name: self._field(field, getattr(message, field.name), room - 1)
            for field in descriptor.fields
            if not field.has_presence or message.HasField(field.name)
        }
        # Empty text is how an unset field comes, so the series may yet be the Kafka key.
        return {name: value for name, value in found.items() if value != ""}

    def _field(self, field: FieldDescriptor, value: Any, room: int) -> Any:
        if not field.is_repeated:
            return self._single(field, value, room)
        self._spend(len(value), room)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            return {
                str(key): self._single(inner, value[key], room - 1)
                for key in sorted(value, key=str)
            }
        return [self._single(field, item, room - 1) for item in value]

    def _single(self, field: FieldDescriptor, value: Any, room: int) -> Any:
        if field.message_type:
            return self.message(value, room)
        if enum := field.enum_type:
            named = enum.full_name != "google.protobuf.NullValue" and enum.values_by_number.get(
                value
            )
            return named.name if named else None
        return value

    def _spend(self, values: int, room: int) -> None:
        self._left -= values
        if room <= 0 or self._left < 0:
            raise Refused("too_deep" if room <= 0 else "too_large")
