"""Filled windows and dead letters as Kafka messages."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dts_stream.config import Config
from dts_stream.config.stream import OutputConfig
from dts_stream.errors import DtsError
from dts_stream.filling import FLAG_NAMES, Filled, Forecast
from dts_stream.formats.codecs import JSON, Codec, codec_of, output_codec
from dts_stream.formats.columns import SUFFIXES, channels_of, stems
from dts_stream.formats.decode import Record
from dts_stream.formats.shapes import WINDOW, Fields, Shape, is_window, row_shape
from dts_stream.formats.times import Refused, format_time
from dts_stream.model.estimate import PART_NAMES, Estimate
from dts_stream.windows.readings import Heading, Ready

SCHEMA = 1

_FLAGS = np.array(FLAG_NAMES, object)


class Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]] | None = None
    series: bytes | None = None  # of an output message: it chooses the partition, whatever the key


class Encoder(NamedTuple):
    model: str
    channels: Sequence[str]
    step_ms: int
    output: OutputConfig
    codec: Codec

    @classmethod
    def of(cls, config: Config, model: str, channels: Sequence[str], step_ms: int) -> Self:
        return cls(model, channels, step_ms, config.output, output_codec(config))

    def windows(self, ready: Ready, filled: Filled, forecast: Forecast | None) -> Iterator[Message]:
        """One message for each window."""
        estimate, columns = filled.estimate, _columns(filled.estimate, filled.flags)
        ahead = _columns(forecast.estimate) if forecast else {}
        write = self.codec.writer(self.output.topic, WINDOW)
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
            yield _keyed(message, self.output.key, write(message))

    def rows(self, ready: Ready, filled: Filled) -> Iterator[Message]:
        """One flat message for each step, with the columns of the output table."""
        shape, rows = self._rows(ready, filled, filled.fallback, live=False)
        write = self.codec.writer(self.output.topic, shape)
        return (_keyed(row, self.output.key, write(row)) for row in rows)

    def live(
        self, ready: Ready, filled: Filled, forecast: Forecast, offline: np.ndarray
    ) -> Iterator[Message]:
        """A row for each window of one step, with its forecast unless that is all NaN."""
        forecasts: list[Fields | None] = [None] * len(ready)
        bands = forecast.estimate.bands.transpose(1, 3, 0, 2)  # (row, channel, band, time)
        rows = np.flatnonzero(~np.isnan(bands[:, :, 0]).all(axis=(1, 2))).tolist()
        for row, cells in zip(rows, bands[rows].tolist(), strict=True):
            channels = {
                name: {"values": values, "lo": lo, "hi": hi}
                for name, (values, lo, hi) in zip(self.channels, cells, strict=True)
            }
            start = self._time(forecast.start[row], ready.headings[row])
            forecasts[row] = {"start": start, "channels": channels}
        reasons = [
            own or ahead for own, ahead in zip(filled.fallback, forecast.fallback, strict=True)
        ]
        shape, messages = self._rows(ready, filled, reasons, live=True)
        write = self.codec.writer(self.output.live_topic, shape)
        for message, silent, ahead in zip(messages, offline.tolist(), forecasts, strict=True):
            message["offline"], message["forecast"] = silent, ahead
            yield _keyed(message, "series", write(message))

    def _rows(
        self, ready: Ready, filled: Filled, reasons: list[str | None], live: bool
    ) -> tuple[Shape, Iterator[Fields]]:
        columns = _columns(filled.estimate, filled.flags) | {"suspect": filled.suspect.mT}
        suffixes = tuple({"values": "", "flags": "__flag"}.get(key, f"__{key}") for key in columns)
        named = tuple(stems(self.channels, live or bool(self.output.live_topic)))
        shape = row_shape(named, suffixes, live)
        names = [field.name for field in shape.fields]
        # (window, step, column), with the columns of each channel side by side
        cells = np.stack([column.mT for column in columns.values()], axis=-1, dtype=object)
        cells = cells.reshape(*cells.shape[:2], len(named) * len(suffixes))

        def each() -> Iterator[Fields]:
            windows = zip(ready.headings, ready.spans.start.tolist(), reasons, cells, strict=True)
            for heading, first, why, own in windows:
                for step, values in enumerate(own.tolist(), first):
                    time = self._time(step, heading)
                    head = (*_identity(heading, time, bool(why)).values(), time, self.model, why)
                    # The caller adds a live row's last two.
                    yield dict(zip(names, (*head, *values), strict=not live))

        return shape, each()

    def _time(self, step: Any, heading: Heading) -> str:
        return format_time(int(step) * self.step_ms + heading.phase_ms)

    def _by_channel(self, columns: dict[str, np.ndarray], row: int) -> dict[str, Any]:
        rows = (column[row] for column in columns.values())
        cells = zip(*(r.tolist() if r.dtype == object else r for r in rows), strict=True)
        return {
            channel: dict(zip(columns, lists, strict=True))
            for channel, lists in zip(self.channels, cells, strict=True)
        }


def as_message(fields: Fields, key: str, codec: Codec = JSON, topic: str = "") -> Message:
    return _keyed(fields, key, codec.write(topic, fields))


def _keyed(fields: Fields, key: str, payload: bytes) -> Message:
    return Message(fields[key].encode(), payload, None, fields["series"].encode())


def read_output(payload: bytes | None, config: Config) -> Fields | None:
    """A window or a row as JSON has it, whatever its encoding. None for any other message."""
    try:
        message = codec_of(payload or b"", config).read(payload or b"")
        return message if {"id", "revision", "series"} <= message.keys() else None
    except DtsError:
        raise
    except (Refused, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def channel_count(message: Message, codec: Codec = JSON) -> int:
    """0 for what is no window and no row."""
    return len(_channel_names(codec.read(message.value or b""))) if message.series else 0


def split(message: Message, most: int, codec: Codec = JSON, topic: str = "") -> Iterator[Message]:
    """As messages of at most so many channels. All but the first get ids of their own."""
    whole = codec.read(message.value or b"")
    names, key = _channel_names(whole), "series" if message.key == message.series else "id"
    if len(names) <= most:
        yield message
        return
    for first in range(0, len(names), most):
        part = _only(whole, chosen := names[first : first + most])
        if first:
            part["id"] = f"{whole['id']}#{chosen[0]}"
        yield as_message(part, key, codec, topic)


def _channel_names(message: Fields) -> list[str]:
    return list(message["channels"] if is_window(message) else channels_of(message))


def _only(message: Fields, chosen: list[str]) -> Fields:
    """With no other channels."""
    if is_window(message):
        present = message["channels"]
        part = message | {"channels": {name: present[name] for name in chosen if name in present}}
    else:
        kept = set(chosen)
        others = (stem for name, stem in channels_of(message).items() if name not in kept)
        dropped = {stem + suffix for stem in others for suffix in ("", *SUFFIXES)}
        part = {name: cell for name, cell in message.items() if name not in dropped}
    if isinstance(ahead := part.get("forecast"), dict):
        part["forecast"] = _only(ahead, chosen)
    return part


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
