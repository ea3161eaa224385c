"""Filled windows and dead letters as Kafka messages."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from dts_stream.filling import FLAG_NAMES, Filled, Forecast
from dts_stream.formats.decode import Record
from dts_stream.formats.times import format_time
from dts_stream.model.estimate import PART_NAMES, Estimate
from dts_stream.windows.readings import Heading, Ready

SCHEMA = 1
ROW_FIELDS = frozenset(("schema", "id", "revision", "series", "time", "model", "fallback"))

_FLAGS = np.array(FLAG_NAMES, object)
_encode = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)  # writes NaN as null


class Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]] | None = None
    series: bytes | None = None  # of an output message: it chooses the partition, whatever the key


class Encoder(NamedTuple):
    model: str
    channels: Sequence[str]
    step_ms: int
    key: str = "series"  # the field that is the Kafka key

    def windows(self, ready: Ready, filled: Filled, forecast: Forecast | None) -> Iterator[Message]:
        """One message for each window."""
        estimate, columns = filled.estimate, _columns(filled.estimate, filled.flags)
        ahead = _columns(forecast.estimate) if forecast else {}
        suspects: dict[int, dict[int, list[int]]] = {}
        for row, step, channel in np.argwhere(filled.suspect).tolist():
            suspects.setdefault(row, {}).setdefault(channel, []).append(step)
        for row, heading in enumerate(ready.headings):
            start = self._time(ready.spans.start[row], heading)
            reason = filled.fallback[row] or (forecast and forecast.fallback[row])
            message: dict[str, Any] = _identity(heading, start, bool(reason)) | {
                "start": start,
                "step_ms": self.step_ms,
                "model": self.model,
                "channels": self._by_channel(columns, row),
            }
            for channel, steps in suspects.get(row, {}).items():
                message["channels"][self.channels[channel]]["suspect"] = steps
            # A window that needed no filling still had its forecast guided.
            guided = estimate
            if forecast:
                message["forecast"] = {
                    "start": self._time(forecast.start[row], heading),
                    "channels": self._by_channel(ahead, row),
                }
                if not (estimate.strength[row] or estimate.residual[row]):
                    guided = forecast.estimate
            message["guidance"] = {
                "strength": float(guided.strength[row]),
                "residual": float(guided.residual[row]),
            }
            if reason:
                message["fallback"] = reason
            yield as_message(message, self.key)

    def rows(self, ready: Ready, filled: Filled) -> Iterator[Message]:
        """One flat message for each step, with the columns of the output table."""
        columns = _columns(filled.estimate, filled.flags) | {"suspect": filled.suspect.mT}
        suffixes = [{"values": "", "flags": "__flag"}.get(name, f"__{name}") for name in columns]
        # A discovered channel may have the name of one of a row's own fields.
        plain = (f"{name}__value" if name in ROW_FIELDS else name for name in self.channels)
        names = [channel + suffix for channel in plain for suffix in suffixes]
        for row, heading in enumerate(ready.headings):
            cells = [column[row].tolist() for column in columns.values()]
            by_name = [values for channel in zip(*cells, strict=True) for values in channel]
            for step, values in enumerate(zip(*by_name, strict=True), ready.spans.start[row]):
                time = self._time(step, heading)
                message = _identity(heading, time, bool(filled.fallback[row])) | {
                    "time": time,
                    "model": self.model,
                    "fallback": filled.fallback[row],
                }
                message.update(zip(names, values, strict=True))
                yield as_message(message, self.key)

    def _time(self, step: Any, heading: Heading) -> str:
        return format_time(int(step) * self.step_ms + heading.phase_ms)

    def _by_channel(self, columns: dict[str, np.ndarray], row: int) -> dict[str, Any]:
        rows = (column[row] for column in columns.values())
        cells = zip(*(r.tolist() if r.dtype == object else r for r in rows), strict=True)
        return {
            channel: dict(zip(columns, lists, strict=True))
            for channel, lists in zip(self.channels, cells, strict=True)
        }


def as_message(fields: dict[str, Any], key: str) -> Message:
    return Message(fields[key].encode(), _encode(fields), None, fields["series"].encode())


def channel_count(message: Message) -> int:
    """0 for what is no window."""
    return len(orjson.loads(message.value or b"").get("channels", ())) if message.series else 0


def split(message: Message, most: int) -> Iterator[Message]:
    """A window as messages of at most so many channels. All but the first get ids of their own."""
    window = orjson.loads(message.value or b"")
    names, key = list(window["channels"]), "series" if message.key == message.series else "id"
    for first in range(0, len(names), most):
        part, chosen = dict(window), names[first : first + most]
        if first:
            part["id"] = f"{window['id']}#{chosen[0]}"
        part["channels"] = {name: window["channels"][name] for name in chosen}
        if ahead := window.get("forecast"):
            kept = {name: ahead["channels"][name] for name in chosen if name in ahead["channels"]}
            part["forecast"] = ahead | {"channels": kept}
        yield as_message(part, key)


def _identity(heading: Heading, time: str, failed: bool) -> dict[str, Any]:
    series, revision = heading.series, heading.revision - failed
    # Windows of two rates may begin at the same time.
    name = f"{series}/{time}@{heading.era}" if heading.era else f"{series}/{time}"
    return {"schema": SCHEMA, "id": name, "revision": revision, "series": series}


def _columns(estimate: Estimate, flags: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Each field of a channel, as (batch, channel, time)."""
    columns = {"values": estimate.value}
    if flags is not None:
        columns["flags"] = _FLAGS[flags]
    columns |= {"lo": estimate.lo, "hi": estimate.hi}
    if estimate.parts is not None:
        columns |= {name: estimate.parts[..., part] for part, name in enumerate(PART_NAMES)}
    return {name: np.ascontiguousarray(column.mT) for name, column in columns.items()}


def dead_letter(record: Record, reason: str) -> Message:
    """The record as it came, with its origin and the reason in the headers."""
    origin = {"topic": record.topic, "partition": record.partition, "offset": record.offset}
    headers = [(name, str(value).encode()) for name, value in ({"reason": reason} | origin).items()]
    return Message(record.key, record.value, headers)
