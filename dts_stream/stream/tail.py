"""Follow output topics, and give each step as a line for a terminal."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from dts_stream.config import Config
from dts_stream.formats.columns import channels_of
from dts_stream.formats.encode import read_output
from dts_stream.formats.shapes import Fields, is_live, is_window
from dts_stream.formats.times import epoch_ms, format_time
from dts_stream.stream import clients

_NAME_WIDTH, _VALUE_WIDTH = 14, 17


class Cell(NamedTuple):
    value: float | None
    flag: str
    lo: float | None
    hi: float | None
    suspect: bool = False


def follow(config: Config, topics: Sequence[str], last: int, stay: bool) -> Iterator[Fields]:
    """The `last` messages of each partition, and if it is to `stay` all that come after."""
    clients.check_topics(config.kafka, read=topics, wait=threading.Event() if stay else None)
    with closing(clients.consumer(config.kafka)) as consumer:
        with clients.explained(config.kafka):
            ends = {
                k: at for topic in topics for k, at in clients.end_offsets(consumer, topic).items()
            }
            consumer.assign(list(ends))
            for key, first in consumer.beginning_offsets(list(ends), clients.CONNECT_MS).items():
                consumer.seek(key, max(first, ends[key] - last))
        while stay or any(clients.position(consumer, key) < end for key, end in ends.items()):
            for records in consumer.poll(200).values():
                yield from filter(None, (read_output(each.value, config) for each in records))


def lines(message: Fields, forecast: bool) -> Iterator[str]:
    series = _printable(message["series"]).ljust(_NAME_WIDTH)
    if is_live(message) and message["offline"]:
        yield f"{message['time']}  {series}  offline"
    elif is_window(message):
        yield from _steps(message, series, message["step_ms"])
    else:
        cells = {name: _row_cell(message, stem) for name, stem in channels_of(message).items()}
        yield _line(message["time"], series, cells)
    if forecast and (ahead := message.get("forecast")):
        cells = {name: _cell(each, -1) for name, each in ahead["channels"].items()}
        yield _line(" " * len(ahead["start"]), "  forecast".ljust(len(series)), cells)


def _steps(window: Fields, series: str, step_ms: int) -> Iterator[str]:
    start_ms, channels = epoch_ms(window["start"]), window["channels"]
    for step in range(len(next(iter(channels.values()))["values"])):
        cells = {name: _cell(each, step) for name, each in channels.items()}
        if any(cell.value is not None for cell in cells.values()):
            yield _line(format_time(start_ms + step * step_ms), series, cells)


def _cell(channel: dict[str, Any], step: int) -> Cell:
    flag = channel["flags"][step] if channel.get("flags") else "imputed"
    value, lo, hi = (channel[field][step] for field in ("values", "lo", "hi"))
    return Cell(value, flag, lo, hi, step in (channel.get("suspect") or ()))


def _row_cell(row: Fields, stem: str) -> Cell:
    value, flag, lo, hi = (row[stem + suffix] for suffix in ("", "__flag", "__lo", "__hi"))
    return Cell(value, flag, lo, hi, row.get(f"{stem}__suspect", False))


def _line(time: str, series: str, cells: dict[str, Cell]) -> str:
    shown = (f"{_printable(name)} {_shown(cell):{_VALUE_WIDTH}}" for name, cell in cells.items())
    return f"{_printable(time)}  {series}  {' '.join(shown)}".rstrip()


def _shown(cell: Cell) -> str:
    if cell.value is None:
        return "-"
    if cell.flag == "measured":
        return f"{cell.value:.10g}{'?' * bool(cell.suspect)}"
    if cell.lo is None or cell.hi is None or not 0 < (reach := cell.hi / 2 - cell.lo / 2) < 1e15:
        return f"~{cell.value:.10g}"
    # No more digits than the interval warrants.
    digits = 1 - math.floor(math.log10(reach))
    return f"~{round(cell.value, digits):.10g} ±{round(reach, digits):.10g}"


def _printable(text: str) -> str:
    """A name from a message could hold anything that a terminal obeys."""
    return text if text.isprintable() else repr(text)
