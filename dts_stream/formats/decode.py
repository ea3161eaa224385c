"""Input messages to columns of readings, with a reason for each that is refused."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from dts_stream.config import Config
from dts_stream.config.stream import RECORD_TIME
from dts_stream.errors import DtsError
from dts_stream.formats.documents import BAD_QUALITY, Reader
from dts_stream.formats.times import Refused, parse_time
from dts_stream.formats.values import EXACT_INTEGERS, ValueRules, is_rounded
from dts_stream.windows.readings import Readings

_LAST_MS = 190_000_000_000_000  # in 7990, which leaves room for any window's date


class Record(NamedTuple):
    """The fields of kafka-python's ConsumerRecord that are used, for sources other than Kafka."""

    value: Any  # bytes, text or a mapping
    key: bytes | None = None
    timestamp: int | None = None  # ms
    topic: str = ""
    partition: int = 0
    offset: int = 0


class Decoded(NamedTuple):
    readings: Readings
    refused: dict[int, str]  # a reason for each record to dead-letter; its good readings are kept
    gaps: Counter[str]  # values that were dropped, by reason


class Decoder:
    def __init__(self, config: Config, channels: Sequence[str]) -> None:
        source = config.input
        for name, key in source.named_channels().items():
            if name not in channels:
                raise DtsError(
                    f"input.{key} names the channel {name!r}, but the model has "
                    f"{', '.join(channels)}"
                )
        if len(channels) > config.limits.channels:
            raise DtsError(f"the model has {len(channels)} channels; raise limits.channels")
        self._reader, self._channels = Reader(config, channels), len(channels)
        self._unit, self._zone = source.time_unit, ZoneInfo(source.timezone)
        self._floor_ms = datetime.combine(source.time_floor, time(), UTC).timestamp() * 1000
        self._ahead_ms = source.max_ahead_s * 1000
        self._rules, self._stamped = ValueRules(source, channels), source.time == RECORD_TIME
        self.nothing = self.decode([], 0).readings

    def decode(self, records: Sequence[Record], now_ms: float) -> Decoded:
        """`now_ms` stands in for the time of a record that has none, or one in the future."""
        reader, refused, gaps = self._reader, dict[int, str](), Counter[str]()
        series: list[str] = []
        columns: list[int] = []
        cells: list[Any] = []
        for index, record in enumerate(records):
            try:
                documents = reader.documents(record.value)
            except Refused as refusal:
                refused[index] = refusal.args[0]
                continue
            record_ms = record.timestamp or 0
            if not 0 < record_ms <= now_ms:
                record_ms = int(now_ms)
            for document in documents:
                try:
                    document = reader.fields(document)
                    if (row := reader.cells(document)) is None:
                        gaps["unknown_channel"] += 1
                        continue
                    if not self._stamped:
                        raw = reader.time(document)
                        time_ms = parse_time(raw, self._unit, self._zone, record_ms)
                    elif (time_ms := record.timestamp or 0) <= 0:
                        raise Refused("no_time")  # the time of reading would differ in a replay
                    if time_ms < self._floor_ms:
                        raise Refused("before_floor")
                    if time_ms > record_ms + self._ahead_ms or time_ms > _LAST_MS:
                        raise Refused("future")
                    series.append(reader.series(document, record.key))
                except Refused as refusal:
                    refused.setdefault(index, refusal.args[0])
                    continue
                columns += time_ms, index, record_ms
                cells += row
        times, origin, sent_ms = np.array(columns, np.int64).reshape(-1, 3).T
        values = self._values(cells, gaps)
        # An integer that float64 would round cannot come out as it went in.
        for cell in np.flatnonzero(np.abs(values) >= EXACT_INTEGERS).tolist():
            if is_rounded(cells[cell], float(values.flat[cell])):
                values.flat[cell] = np.nan
                refused.setdefault(int(origin[cell // self._channels]), "inexact_integer")
        return Decoded(Readings(series, times, values, origin, sent_ms), refused, +gaps)

    def _values(self, cells: list[Any], gaps: Counter[str]) -> np.ndarray:
        values = None
        # Given text or lists, NumPy would size every cell by the largest.
        if set(map(type, cells)) <= {float, int, bool, type(None)}:
            with suppress(OverflowError):
                values = np.array(cells, np.float64)
        if values is None:
            values = np.array([_number(cell, gaps) for cell in cells], np.float64)
        values = values.reshape(-1, self._channels)
        self._rules.apply(values, gaps)
        return values


def _number(cell: Any, gaps: Counter[str]) -> float:
    if cell is None:
        return math.nan
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        gaps["quality" if cell is BAD_QUALITY else "not_a_number"] += 1
        return math.nan
