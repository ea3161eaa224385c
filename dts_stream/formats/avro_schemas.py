"""A writer's Avro schema, rewritten so that no message can make fastavro hang or crash.

fastavro follows a recursive type until the C stack overflows, and counts through any number of
items that take no bytes. So each record gets a copy for every depth at which it may occur, what
lies too deep becomes a type that cannot be read, and what takes no bytes is left out.
"""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from dts_stream.formats.decimals import from_unscaled
from dts_stream.formats.registry import Schema
from dts_stream.formats.times import Refused

_MOST_TYPES = 200_000  # in all the copies


def _instant(per_day: int, zone: Any) -> Callable[..., datetime | str]:
    epoch = datetime(1970, 1, 1, tzinfo=zone)

    def read(count: int, *_: object) -> datetime | str:
        try:
            return epoch + timedelta(microseconds=count * 86_400_000_000 // per_day)
        except OverflowError:  # as the largest long, for "never". It spoils only its own field.
            return "out of range"

    return read


def _too_deep(*_: object) -> None:
    raise Refused("too_deep")


_PER_DAY = {"millis": 86_400 * 10**3, "micros": 86_400 * 10**6, "nanos": 86_400 * 10**9}
_READERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{("long", f"timestamp-{unit}"): _instant(n, UTC) for unit, n in _PER_DAY.items()},
    **{("long", f"local-timestamp-{unit}"): _instant(n, None) for unit, n in _PER_DAY.items()},
    ("int", "date"): _instant(1, None),
    ("int", "time-millis"): lambda *_: None,  # a time of day is no channel
    ("long", "time-micros"): lambda *_: None,
    **dict.fromkeys(
        [("bytes", "decimal"), ("fixed", "decimal")],
        lambda digits, schema, _: from_unscaled(digits, schema.get("scale", 0)),
    ),
    ("null", "too-deep"): _too_deep,
}
# Under names of our own, as the table serves every user of fastavro in the process.
LOGICAL_READERS.update({f"{base}-dts-{name}": read for (base, name), read in _READERS.items()})
_TOO_DEEP = {"type": "null", "logicalType": "dts-too-deep"}


def bounded(schema: Schema, nesting: int) -> Any:
    """For messages of at most `nesting` levels of records, maps and arrays, as the field `root`.

    A record takes no bytes of its own, and fastavro would parse any other type for each message.
    """
    named: dict[str, Any] = {}
    for text in schema.references.values():
        _parse(text, named)
    root = {"name": "root", "type": _Unroller(named).copy(_parse(schema.text, named), nesting)}
    return fastavro.parse_schema({"type": "record", "name": "Message", "fields": [root]})


def _parse(text: str, named: dict[str, Any]) -> Any:
    # Defaults play no part in reading, and Java has let many a wrong one through.
    def without_default(node: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in node.items() if key != "default"}

    return fastavro.parse_schema(json.loads(text, object_hook=without_default), named)


class _Unroller:
    def __init__(self, named: dict[str, Any]) -> None:
        self._named, self._count = named, 0
        self._copies: dict[tuple[str, int], str] = {}

    def copy(self, node: Any, room: int) -> Any:
        """Gives "null" for any type that takes no bytes."""
        self._count += 1
        if self._count > _MOST_TYPES:
            raise ValueError("it is too large")
        if isinstance(node, list):
            return [self.copy(branch, room) for branch in node]
        if isinstance(node, str):
            return self.copy(self._named[node], room) if node in self._named else node
        kind = node["type"]
        if kind in ("record", "error", "array", "map") and not room:
            return _TOO_DEEP
        if kind in ("array", "map"):
            key = "items" if kind == "array" else "values"
            inner = self.copy(node[key], room - 1)
            # An array of nothings is refused at its first item.
            return {"type": kind, key: _TOO_DEEP if (kind, inner) == ("array", "null") else inner}
        if kind in ("record", "error", "enum", "fixed"):
            return self._copy_named(node, room)
        return {"type": kind} | logical if (logical := _logical(node)) else kind

    def _copy_named(self, node: dict[str, Any], room: int) -> Any:
        if known := self._copies.get(key := (node["name"], room)):
            return known
        copy: dict[str, Any] = {"type": node["type"], "name": f"t{self._count}"}
        if node["type"] == "enum":
            copy["symbols"] = content = node["symbols"]
        elif node["type"] == "fixed":
            copy |= {"size": (content := max(int(node["size"]), 0))} | _logical(node)
        else:
            types = ((each["name"], self.copy(each["type"], room - 1)) for each in node["fields"])
            content = [{"name": name, "type": kind} for name, kind in types if kind != "null"]
            copy |= {"type": "record", "fields": content}
        self._copies[key] = copy["name"] if content else "null"
        return copy if content else "null"


def _logical(node: dict[str, Any]) -> dict[str, Any]:
    """Any other logical type is read as the type that it annotates, so a UUID is text."""
    if (node["type"], name := node.get("logicalType")) not in _READERS:
        return {}
    return {"logicalType": f"dts-{name}", "scale": int(node.get("scale", 0))}
