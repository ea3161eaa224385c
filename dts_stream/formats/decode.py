"""Input messages to columns of readings, with a reason for each that is refused."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from dts_stream.config import Config
from dts_stream.config.stream import RECORD_TIME
from dts_stream.errors import DtsError
from dts_stream.formats.documents import BAD_QUALITY, Reader
from dts_stream.formats.fields import FieldReader
from dts_stream.formats.plain import plain_reader
from dts_stream.formats.times import Refused, parse_time
from dts_stream.formats.values import EXACT_INTEGERS, ValueRules, is_rounded
from dts_stream.windows.readings import Fields, Readings

_LAST_MS = 190_000_000_000_000  # in 7990, which leaves room for any window's date
_MOST_MISSES = 16  # in a row, after which the rest of a batch is not tried by the shortcut

_Found = tuple[str, Any, Sequence[Any], Fields | None]  # the series, its raw time, cells and extras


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
    """`channels` get columns. With `discover`, `input.fields` names all the channels, if any."""

    def __init__(self, config: Config, channels: Sequence[str], discover: bool = False) -> None:
        source = config.input
        if len(channels) > config.limits.channels:
            raise DtsError(f"the model has {len(channels)} channels; raise limits.channels")
        self._reader, self._channels = Reader(config, channels), len(channels)
        self._unit, self._zone = source.time_unit, ZoneInfo(source.timezone)
        self._floor_ms = datetime.combine(source.time_floor, time(), UTC).timestamp() * 1000
        self._ahead_ms = source.max_ahead_s * 1000
        self._rules, self._stamped = ValueRules(source, channels), source.time == RECORD_TIME
        self._may_be_stamped = source.format == "influx" and not source.time  # as InfluxDB does
        self._others = FieldReader(config, channels, self._reader.reserved, discover)
        self._plain = plain_reader(config, channels)
        chooses = config.fleet.include != ("*",) or config.fleet.exclude
        self._takes = lru_cache(1 << 18)(config.fleet.takes) if chooses else None
        self.nothing = self.decode([], 0).readings

    def decode(self, records: Sequence[Record], now_ms: float) -> Decoded:
        """`now_ms` stands in for the time of a record that has none, or one in the future."""
        refused, gaps, plain, misses = dict[int, str](), Counter[str](), self._plain, 0
        self._reader.begin_batch()
        series: list[str] = []
        columns: list[int] = []
        cells: list[Any] = []
        extras: list[Fields | None] = []
        for index, record in enumerate(records):
            record_ms = record.timestamp or 0
            if not 0 < record_ms <= now_ms:
                record_ms = int(now_ms)
            found: Iterable[_Found]
            if plain and misses < _MOST_MISSES and (flat := plain(record.value)):
                found, misses = ((flat[0], flat[1], flat[2:], None),), 0
            else:
                found, misses = self._read(record, index, refused, gaps), misses + 1
            for name, raw_time, row, others in found:
                if self._takes and not self._takes(name):
                    gaps["excluded"] += 1
                    continue
                try:
                    if not (self._stamped or (raw_time is None and self._may_be_stamped)):
                        time_ms = parse_time(raw_time, self._unit, self._zone, record_ms)
                    elif (time_ms := record.timestamp or 0) <= 0:
                        raise Refused("no_time")  # the time of reading would differ in a replay
                    if time_ms < self._floor_ms:
                        raise Refused("before_floor")
                    if time_ms > record_ms + self._ahead_ms or time_ms > _LAST_MS:
                        raise Refused("future")
                except Refused as refusal:
                    refused.setdefault(index, refusal.args[0])
                    continue
                series.append(name)
                extras.append(others)
                columns += time_ms, index, record_ms
                cells += row
        times, origin, sent_ms = np.array(columns, np.int64).reshape(-1, 3).T
        values = self._values(cells, len(series), gaps)
        self._others.apply_rules(extras, gaps)
        # An integer that float64 would round cannot come out as it went in.
        for cell in np.flatnonzero(np.abs(values) >= EXACT_INTEGERS).tolist():
            if is_rounded(cells[cell], float(values.flat[cell])):
                values.flat[cell] = np.nan
                refused.setdefault(int(origin[cell // self._channels]), "inexact_integer")
        readings = Readings(series, times, values, origin, sent_ms, extras if any(extras) else None)
        return Decoded(readings, refused, +gaps)

    def _read(
        self, record: Record, index: int, refused: dict[int, str], gaps: Counter[str]
    ) -> Iterator[_Found]:
        reader, others = self._reader, self._others
        try:
            documents = reader.documents(record.value)
        except Refused as refusal:
            refused[index] = refusal.args[0]
            return
        for document in documents:
            try:
                document = reader.fields(document)
                name = reader.series(document, record.key)
                row = reader.cells(document) if self._channels else ()
                found = name, reader.time(document), row, others.extras(document, gaps)
            except Refused as refusal:
                refused.setdefault(index, refusal.args[0])
                continue
            if others.inexact:
                others.inexact, refused[index] = False, "inexact_integer"
            yield found

    def _values(self, cells: list[Any], rows: int, gaps: Counter[str]) -> np.ndarray:
        values = None
        # Given text or lists, NumPy would size every cell by the largest.
        if set(map(type, cells)) <= {float, int, bool, type(None)}:
            with suppress(OverflowError):
                values = np.array(cells, np.float64)
        if values is None:
            values = np.array([_number(cell, gaps) for cell in cells], np.float64)
        values = values.reshape(rows, self._channels)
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
