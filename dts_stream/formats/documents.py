"""Find the series, time and channels in a message, in each input format."""

from collections.abc import Mapping, Sequence
from typing import Any

from dts_stream.config import Config
from dts_stream.config.stream import FRAMED_FORMATS
from dts_stream.formats import influx
from dts_stream.formats.codecs import input_parser
from dts_stream.formats.paths import getter
from dts_stream.formats.times import Refused
from dts_stream.formats.values import STATE_WORDS, is_bad_quality
from dts_stream.formats.wire import is_framed

BAD_QUALITY = object()  # stands in for a value whose quality code is not a good one

_TEXT = bytes, str


class Reader:
    """A message holds one or more documents, and a document is one reading."""

    def __init__(self, config: Config, channels: Sequence[str]) -> None:
        self._input, self._limits = source, _ = config.input, config.limits
        self._parser, self._narrow = input_parser(config), source.is_narrow
        self._for_sinks = config.output.encoding != "json"
        self.begin_batch = self._parser.begin_batch
        self._metrics = source.format in ("telegraf", "influx")
        paths = (source.series,) if isinstance(source.series, str) else source.series
        paths = paths or ("tags.series" if self._metrics else "series",)
        time = source.time or ("timestamp" if self._metrics else "time")
        self._series, self.time = [getter(path) for path in paths], getter(time)
        self.reserved = {*paths, time, source.quality}
        self._names = [source.fields.get(channel, channel) for channel in channels]
        self._fields = [getter(name) for name in self._names]
        self._flat = not any("." in name for name in self._names)
        self._column = {name: column for column, name in enumerate(self._names)}
        self._tag, self._value = getter(source.tag), getter(source.value)
        self._quality = [getter(source.quality_path(channel)) for channel in channels]
        states = {name for name, declared in config.channels.items() if declared.kind == "state"}
        self._states = [column for column, name in enumerate(channels) if name in states]

    def documents(self, payload: object) -> list[Any]:
        if not payload or not isinstance(payload, _TEXT):
            if isinstance(payload, Mapping):
                return [payload]
            raise Refused("not_an_object" if payload else "empty")
        if len(payload) > self._limits.message_bytes:
            raise Refused("too_large")
        found = self._parser.parse(payload)
        if self._metrics and type(found) is dict:
            found = found.get("metrics", found)
        if found == []:
            raise Refused("empty")
        return found if type(found) is list else [found]

    def fields(self, document: Any) -> Any:
        """The document as a mapping, within the limits."""
        if type(document) is not dict:
            if type(document) is str and self._input.format == "influx":
                document = influx.parse_line(document)
            elif not isinstance(document, Mapping):
                raise Refused("not_an_object")
        fields = document
        if self._metrics and type(fields := document.get("fields")) is not dict:
            raise Refused("no_fields")
        if len(fields) > self._limits.channels:
            raise Refused("too_many_channels")
        return document

    def _named(self, document: Any) -> object:
        if len(self._series) == 1:
            return self._series[0](document)
        parts = [find(document) for find in self._series]
        if None in parts:
            return None
        # Escaped, so that two different lists of parts never give one name.
        return "/".join(_name(part).replace("\\", "\\\\").replace("/", "\\/") for part in parts)

    def series(self, document: Any, key: bytes | None) -> str:
        name = self._named(document)
        if name is None and self._metrics and not self._input.series:
            name = _series_key(document)
        try:
            name = _name(self._key(key) if name is None and key else name)
            size = len(name) if name.isascii() else len(name.encode())
        except UnicodeError:
            raise Refused("bad_series") from None
        # PostgreSQL cannot store a NUL, so one such name would stop a sink for every series.
        if size > self._limits.series_bytes or (self._for_sinks and "\0" in name):
            raise Refused("bad_series")
        return name

    def cells(self, document: Any) -> list[Any]:
        """The raw value of each channel."""
        if self._narrow:
            if type(tag := self._tag(document)) not in (str, int):
                raise Refused("no_tag")
            cells: list[Any] = [None] * len(self._names)
            if (column := self._column.get(str(tag))) is not None:
                cells[column] = self._value(document)
        else:
            fields = document["fields"] if self._metrics else document
            if self._flat:
                cells = list(map(fields.get, self._names))
            else:
                cells = [find(fields) for find in self._fields]
        for column in self._states:
            if type(word := cells[column]) is str:
                cells[column] = STATE_WORDS.get(word.strip().lower(), word)
        if self._input.quality:
            for column, find in enumerate(self._quality):
                if cells[column] is not None and is_bad_quality(find(document), self._input):
                    cells[column] = BAD_QUALITY
        return cells

    def _key(self, key: bytes) -> object:
        """Beside a value in the wire format, the key often is too."""
        if not (self._input.format in FRAMED_FORMATS and is_framed(key)):
            return key.decode()
        found = self._parser.parse(key)
        if type(found) is not dict:
            return found
        name = self._named(found)
        return next(iter(found.values())) if name is None and len(found) == 1 else name


def _name(value: object) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value:
        raise Refused("no_series" if value is None else "bad_series")
    return value


def _series_key(metric: Any) -> str:
    """Influx's own name for a series: the measurement and its sorted tags."""
    tags = metric.get("tags") or {}
    if type(tags) is not dict:
        raise Refused("bad_series")
    pairs = (f"{_escape(key)}={_escape(str(tags[key]))}" for key in sorted(tags))
    return ",".join([_escape(_name(metric.get("name"))), *pairs])


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
