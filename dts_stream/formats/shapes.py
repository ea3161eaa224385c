"""The fields of output messages and their types, from which each encoding makes its schemas."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from dts_stream.errors import DtsError
from dts_stream.formats import columns
from dts_stream.formats.times import epoch_ms, format_time, parse_time
from dts_stream.model.estimate import PART_NAMES

Fields = dict[str, Any]
Writer = Callable[[Fields], bytes]

_UTC = ZoneInfo("UTC")


class Shape(NamedTuple):
    type: str  # int, long, double, boolean, string, timestamp, array, map or record
    optional: bool = False
    items: "Shape | None" = None  # of an array or a map
    name: str = ""  # of a record
    fields: tuple["Field", ...] = ()


class Field(NamedTuple):
    name: str  # in JSON
    shape: Shape
    stem: str | None = None  # of a channel's column

    def spelled(self, unsafe: re.Pattern[str]) -> str:
        """Its name in a schema that cannot have these characters."""
        if self.stem is None:
            return columns.safe_name(self.name, unsafe)
        return columns.safe_stem(self.stem, unsafe) + self.name.removeprefix(self.stem)


def _optional(shape: Shape) -> Shape:
    return shape._replace(optional=True)


def _fields(**shapes: Shape) -> tuple[Field, ...]:
    return tuple(Field(*pair) for pair in shapes.items())


def _record(name: str, **shapes: Shape) -> Shape:
    return Shape("record", name=name, fields=_fields(**shapes))


_INT, _LONG, _TEXT = Shape("int"), Shape("long"), Shape("string")
_NUMBER, _SWITCH = Shape("double", optional=True), Shape("boolean", optional=True)
_NUMBERS = Shape("array", items=_NUMBER)
_IDENTITY = {"schema": _INT, "id": _TEXT, "revision": _LONG, "series": _TEXT}
_CHANNEL = _record(
    "Channel",
    values=_NUMBERS,
    flags=Shape("array", items=_TEXT),
    lo=_NUMBERS,
    hi=_NUMBERS,
    **dict.fromkeys(PART_NAMES, _optional(_NUMBERS)),
    suspect=Shape("array", optional=True, items=_INT),
)
_AHEAD = _record("ForecastChannel", values=_NUMBERS, lo=_NUMBERS, hi=_NUMBERS)
_FORECAST = _optional(_record("Forecast", start=_TEXT, channels=Shape("map", items=_AHEAD)))
WINDOW = _record(
    "Window",
    **_IDENTITY,
    start=_TEXT,
    step_ms=_LONG,
    model=_TEXT,
    channels=Shape("map", items=_CHANNEL),
    forecast=_FORECAST,
    guidance=_optional(_record("Guidance", strength=_NUMBER, residual=_NUMBER)),
    fallback=_optional(_TEXT),
)
_ROW = _fields(**_IDENTITY, time=Shape("timestamp"), model=_TEXT, fallback=_optional(_TEXT))
_LIVE = _fields(offline=_SWITCH, forecast=_FORECAST)
# All optional, so that the schemas of series with different channels are compatible.
_COLUMNS = {"__flag": _optional(_TEXT), "__suspect": _SWITCH}


@lru_cache(maxsize=2048)
def row_shape(stems: tuple[str, ...], suffixes: tuple[str, ...], live: bool) -> Shape:
    cells = (
        Field(stem + suffix, _COLUMNS.get(suffix, _NUMBER), stem)
        for stem in stems
        for suffix in suffixes
    )
    return Shape("record", name="Row", fields=(*_ROW, *cells, *(_LIVE if live else ())))


def is_window(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("channels"), dict)


def is_live(message: Mapping[str, Any]) -> bool:
    return type(message.get("offline")) is bool and "time" in message


def shape_of(message: Fields) -> Shape:
    """Of a window or a row that a user's own step may have changed. No field is left out."""
    if is_window(message):
        shape = WINDOW
    else:
        stems = tuple(columns.channels_of(message).values())
        used = (end for end in columns.SUFFIXES if any(stem + end in message for stem in stems))
        shape = row_shape(stems, ("", *used), is_live(message))
    known = {field.name for field in shape.fields}
    added = {name: cell for name, cell in message.items() if name not in known and cell is not None}
    shape = shape._replace(fields=(*shape.fields, *(_added(*pair) for pair in added.items())))
    _check(message, shape, "")
    return shape


def _added(name: str, cell: object) -> Field:
    kinds = {bool: _SWITCH, int: _optional(_LONG), float: _NUMBER, str: _optional(_TEXT)}
    if not (shape := kinds.get(type(cell.item() if isinstance(cell, np.generic) else cell))):
        raise DtsError(f'the added field {name!r} is no number or text, so needs encoding = "json"')
    return Field(name, shape)


def _check(value: Any, shape: Shape, path: str) -> None:
    if value is None:
        if not shape.optional:
            raise DtsError(f"an output message lacks {path[1:]}")
    elif shape.type == "map" and shape.items:
        for key, item in value.items():
            _check(item, shape.items, f"{path}.{key}")
    elif shape.fields:
        for name in value.keys() - {field.name for field in shape.fields}:
            if value[name] is not None:
                raise DtsError(f'the added field {path[1:]}.{name} needs encoding = "json"')
        for field in shape.fields:
            _check(value.get(field.name), field.shape, f"{path}.{field.name}")


def to_typed(shape: Shape, unsafe: re.Pattern[str]) -> Callable[[Fields], Fields]:
    """A function from a message to the names and the time that its schema has."""
    names = {field.name: field.spelled(unsafe) for field in shape.fields}
    renamed, timed = any(a != b for a, b in names.items()), shape.name == "Row"

    def convert(message: Fields) -> Fields:
        if renamed:
            message = {names.get(name, name): cell for name, cell in message.items()}
        return message | {"time": epoch_ms(message["time"])} if timed else message

    return convert


def from_typed(record: Fields, schema_fields: Iterable[tuple[str, str | None]]) -> Fields:
    """The message as JSON has it. Each of the schema's names comes with JSON's, if another."""
    message: Fields = {
        name if plain is None else plain: record.get(name) for name, plain in schema_fields
    }
    if not is_window(message):
        time_ms = parse_time(message["time"], "ms", _UTC, 0)
        return message | {"time": format_time(time_ms)}
    channels = {name: _without_nulls(cells) for name, cells in message["channels"].items()}
    return _without_nulls(message) | {"channels": channels}


def _without_nulls(record: Fields) -> Fields:
    return {name: cell for name, cell in record.items() if cell is not None}
