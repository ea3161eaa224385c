"""A reading's numbers that no column is waiting for: all of them, where channels are discovered."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dts_stream.config import Config
from dts_stream.formats.paths import getter
from dts_stream.formats.times import Refused
from dts_stream.formats.values import (
    EXACT_INTEGERS,
    STATE_WORDS,
    ValueRules,
    is_bad_quality,
    is_rounded,
)
from dts_stream.windows.readings import Fields

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*+)(\.[0-9]++)?([eE][-+]?[0-9]++)?")  # 0042 is a name
_PLAIN_WORDS = {word: STATE_WORDS[word] for word in ("on", "off", "true", "false")}
_NAME_CHARACTERS, _MOST_VETTED = 256, 100_000
_NUMBERS, _EXACT = (float, int), float(EXACT_INTEGERS)  # two floats compare quickest
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one alone, but no output could


class FieldReader:
    """`reserved` are the paths of the series and the time. `columns` are read elsewhere."""

    def __init__(
        self, config: Config, columns: Sequence[str], reserved: set[str], only_named: bool
    ):
        self._input = source = config.input
        self._metrics, self._narrow = source.format in ("telegraf", "influx"), source.is_narrow
        self._renamed = {path: name for name, path in source.fields.items()}
        self._named = [(n, getter(path)) for n, path in source.fields.items() if n not in columns]
        self._only_named = only_named and bool(source.fields)
        paths = {source.fields.get(name, name) for name in columns}
        self._skipped = {*reserved, *paths, *self._renamed, *columns, *source.fields}
        self._columns = set(columns)
        self._tag, self._value = getter(source.tag), getter(source.value)
        self._states = {name for name, each in config.channels.items() if each.kind == "state"}
        self._quality = lru_cache(4096)(lambda name: getter(source.quality_path(name)))
        self._rules = lru_cache(4096)(lambda name: ValueRules(source, [name]))
        self._vetted: set[str] = set()  # names that have passed as they are
        self._is_simple = not (source.fields or source.quality)
        self.inexact = False  # whether the last reading had an integer that a float would round

    def extras(self, document: Any, gaps: Counter[str]) -> Fields | None:
        if self._narrow:
            if type(tag := self._tag(document)) not in (str, int):
                raise Refused("no_tag")
            name = self._renamed.get(str(tag), "" if self._only_named else str(tag))
            cells = {} if name in self._columns or not name else {name: self._value(document)}
        else:
            fields = document["fields"] if self._metrics else document
            if fields.keys() <= self._skipped and not self._named:
                return None
            if self._is_simple and (plain := self._plain(fields)) is not None:
                return plain
            cells = {name: find(fields) for name, find in self._named}
            if not self._only_named:
                cells |= self._unnamed(fields)
        if not all(map(str.isascii, cells)):
            cells = {name: cell for name, cell in cells.items() if not _SURROGATE.search(name)}
        found = {}
        for name, cell in cells.items():
            if type(cell) is float and -_EXACT < cell < _EXACT:
                found[name] = cell
            elif (value := self._number(name, cell, gaps)) is not None:
                found[name] = value
        if len(self._vetted) < _MOST_VETTED:
            self._vetted.update(found)
        return self._of_good_quality(found, document, gaps) if self._input.quality else found

    def apply_rules(self, extras: Sequence[Fields | None], gaps: Counter[str]) -> None:
        """Remove what `input.missing` and `input.valid` take for no measurement."""
        holders: dict[str, list[Fields]] = {}
        for fields in filter(None, extras) if self._input.missing or self._input.valid else ():
            for name in fields:
                holders.setdefault(name, []).append(fields)
        for name, each in holders.items():
            values = np.array([[fields[name]] for fields in each])
            self._rules(name).apply(values, gaps)
            for row in np.flatnonzero(np.isnan(values)).tolist():
                del each[row][name]

    def _plain(self, fields: Mapping[str, Any]) -> Fields | None:
        """A shortcut, for when all are ordinary numbers under names that have come before."""
        found, vetted, skipped = {}, self._vetted, self._skipped
        for name, cell in fields.items():
            if name in vetted and type(cell) in _NUMBERS and -_EXACT < cell < _EXACT:
                found[name] = float(cell)
            elif cell is not None and name not in skipped:
                return None
        return found

    def _unnamed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        cells = {name: cell for name, cell in fields.items() if name not in self._skipped}
        if dict in set(map(type, cells.values())):
            cells = {name: cell for name, cell in _flat(cells) if name not in self._skipped}
        if max(map(len, cells), default=0) > _NAME_CHARACTERS:
            cells = {name: cell for name, cell in cells.items() if len(name) <= _NAME_CHARACTERS}
        return cells

    def _number(self, name: str, cell: Any, gaps: Counter[str]) -> float | None:
        """None for what is no number. Text is taken for a note, and not for a failed reading."""
        if type(cell) is str and not _NUMBER.fullmatch(cell):
            words = STATE_WORDS if name in self._states else _PLAIN_WORDS
            return words.get(cell.strip().lower())
        if not isinstance(cell, int | float | str):
            return None
        try:
            value = float(cell)
        except OverflowError:
            value = math.inf
        if math.isinf(value):
            gaps["not_a_number"] += 1
        elif abs(value) >= EXACT_INTEGERS and is_rounded(cell, value):
            # Such as a time in nanoseconds, or a SIM's number. Only a declared channel is missed.
            self.inexact |= name in self._input.fields or self._narrow
            gaps["inexact_integer"] += 1
        elif value == value:
            return value
        return None

    def _of_good_quality(self, found: Fields, document: Any, gaps: Counter[str]) -> Fields:
        codes = {self._input.quality_path(name) for name in found}
        codes |= {code.removeprefix("fields.") for code in codes if self._metrics}
        good = {}
        for name in found.keys() - codes:
            if is_bad_quality(self._quality(name)(document), self._input):
                gaps["quality"] += 1
            else:
                good[name] = found[name]
        return good


def _flat(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if type(value) is dict:
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
