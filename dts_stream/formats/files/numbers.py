"""Columns as float64, exactly as written."""

import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import first_cell, is_text, quoted, spread
from dts_stream.formats.files.options import ReadOptions, missing_codes
from dts_stream.formats.values import EXACT_INTEGERS, STATE_PAIRS, STATE_WORDS, is_rounded

_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-", "--", "?")
_TRUTHS = {"true": "1", "false": "0"}
_UNIT = re.compile(r"(?<=\d) ?((?:[^\W\d]|[%°])[^\s\d]*[23]?)$")
_STYLES = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
# A switch may also say `unavailable` now and then. A word that is commoner is a third state.
_STATE_SHARE = 0.8
_FEW_ENTRIES = 50  # a column with more distinct words than numbers, and more than these, is text


class _Spelling(NamedTuple):
    """How a column is written."""

    cells: list[str]  # distinct, not blank, and without the unit
    unit: str  # the one that all its numbers end in, if any


class NumberReader:
    """Reads the columns of one table, which share a decimal mark."""

    def __init__(self, frame: pd.DataFrame, options: ReadOptions) -> None:
        self._frame, self._decimal, self._codes = frame, options.decimal, missing_codes(options)
        self._spellings = {n: self._spelling(frame[n], n) for n in frame if is_text(frame[n])}

    def is_numeric(self, name: str) -> bool:
        """Whether the column holds numbers, among words such as `Bad`, or a switch's two words."""
        column = self._frame[name]
        if name not in self._spellings:
            return column.dtype.kind in "biuf" and column.notna().any()
        cells = self._spellings[name].cells
        words = [cell for cell in cells if not _marks(cell)]
        # One word may stand for any number of gaps, unless it is a name such as `7b`.
        needed = len(words) + any(re.search(r"\d", word) for word in words)
        if len(cells) - len(words) >= max(needed, 1):
            return True
        pair = next((pair for pair in STATE_PAIRS if set(pair) <= set(words)), ())
        if not pair and (len(words) == len(cells) or len(cells) > _FEW_ENTRIES):
            return False
        counts = column.value_counts().groupby(_tidy).sum().reindex(cells)
        share = counts.drop([word for word in words if word not in pair]).sum() / counts.sum()
        return bool(share >= _STATE_SHARE if pair else share > 0.5)

    def read(self, cells: pd.Series, channel: str, gaps: Counter[str]) -> np.ndarray:
        """One channel's cells: a column, or some rows of it. `gaps` counts those given up."""
        if is_text(cells):
            values = self._parse(cells, channel, gaps)
        else:
            values = cells.to_numpy(float, na_value=np.nan, copy=True)
        if cells.dtype.kind != "f" and len(large := np.flatnonzero(abs(values) >= EXACT_INTEGERS)):
            pairs = zip(cells.iloc[large].tolist(), values[large].tolist(), strict=True)
            rounded = large[[is_rounded(*pair) for pair in pairs]]
            values[rounded] = np.nan
            gaps["inexact_integer"] += len(rounded)
        return values

    def refuse_mixed_units(self, cells: pd.Series, channel: str) -> None:
        """Stop if these are quantities, but not all in one unit."""
        blanks = self._blanks(channel)
        given = [c for c in _distinct(cells) if _tidy(c) not in blanks and re.search(r"\d", c)]
        parts = [part for part in map(_split_unit, given) if _marks(_tidy(part[0]))]
        units = Counter(unit for _, unit in parts)
        # Names such as `4G` or `7b` have about as many endings as numbers.
        varied = len({number for number, _ in parts}) > 2 * len(units)
        if len(parts) == len(given) and len(units) > 1 and varied:
            examples = {unit: f"{number} {unit}".strip() for number, unit in reversed(parts)}
            raise DtsError(
                f"{channel!r} has mixed units, as in {quoted(list(examples.values())[::-1])}; "
                "export it in one unit, or choose the other channels with --channel"
            )

    def _blanks(self, channel: str) -> set[str]:
        codes = (code.text for code in self._codes if code.channel in (None, channel))
        return {*map(_tidy, codes), *_BLANKS}

    def _spelling(self, column: pd.Series, channel: str) -> _Spelling:
        blanks = self._blanks(channel)
        given = [cell for cell in _distinct(column) if _tidy(cell) not in blanks]
        parts = [_split_unit(cell) for cell in given]
        # Zero is zero in any unit, and is often written without one.
        units = {unit for number, unit in parts if re.search("[1-9]", number) or unit}
        unit = units.pop() if len(units) == 1 else ""
        cells = [number for number, _ in parts] if unit else given
        return _Spelling(list(dict.fromkeys(map(_tidy, cells))), unit)

    def _mark(self, own: _Spelling, name: str) -> str:
        """The decimal mark that the cells show, or else the one that the table's others do."""
        if self._decimal:
            return self._decimal
        others = (self._spellings[other] for other in filter(self.is_numeric, self._spellings))
        for spellings in ([own], others):
            fits = Counter(_marks(cell) for spelling in spellings for cell in spelling.cells)
            if fits["."] or fits[","]:
                return max(".,", key=fits.__getitem__)
        for cell in own.cells:
            if "," in cell:
                raise DtsError(
                    f"{cell!r} in column {name!r} may have a decimal comma or a thousands comma; "
                    "give --decimal , or --decimal ."
                )
        return "."

    def _parse(self, column: pd.Series, channel: str, gaps: Counter[str]) -> np.ndarray:
        whole = column.name == channel and len(column) == len(self._frame)
        spelling = self._spellings[channel] if whole else self._spelling(column, channel)
        mark, blanks = self._mark(spelling, str(column.name)), self._blanks(channel)
        if mark == ".":
            with suppress(pa.ArrowInvalid):
                cells = pa.array(column.mask(column.isin(["", "NA"])))
                return np.require(pc.cast(cells, pa.float64()), requirements="W")
        codes, distinct = pd.factorize(column.fillna(""))
        numbers, states = np.full((2, len(distinct)), np.nan)
        counts, is_word = np.bincount(codes), np.zeros(len(distinct), bool)
        digits = str.maketrans({mark: "."} | dict.fromkeys(set("., '") - {mark}))
        for i, written in enumerate(distinct):
            if (cell := _tidy(written)) in blanks:
                gaps["sentinel"] += int(counts[i]) * (cell not in _BLANKS)
                continue
            number, unit = _split_unit(written) if spelling.unit else (cell, "")
            if unit == spelling.unit:
                cell = _tidy(number) if unit else cell
            if _STYLES[mark].fullmatch(cell):
                numbers[i] = float(cell.translate(digits))
            elif re.search(r"\d", cell) and not cell.startswith("#"):
                if _marks(_tidy(_split_unit(written)[0])):
                    self.refuse_mixed_units(column, channel)
                raise DtsError(
                    f"{first_cell(column, column == written)} is not a number; "
                    "correct it, or name it with --missing"
                )
            else:
                is_word[i], states[i] = True, STATE_WORDS.get(cell, np.nan)
        if np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():
            numbers = np.fmax(numbers, states)
        gaps["not_a_number"] += int(counts[is_word & np.isnan(numbers)].sum())
        return numbers[codes]


def _distinct(column: pd.Series) -> list[str]:
    """Cells that show how the column is written.

    A sample of rows will do only if all are numbers and some show the decimal mark. Otherwise one
    of the distinct cells is taken, in which no run of zeros or of gaps can hide the rest.
    """
    sample = spread(column).unique().tolist()
    marks = {_marks(cell) for cell in sample if cell.lower() not in _BLANKS}
    if "" not in marks and marks & {".", ","}:
        return sample
    return spread(pd.Series(column.unique())).tolist()


def _split_unit(cell: str) -> tuple[str, str]:
    """The unit keeps its case: mW is not MW."""
    cell = unicodedata.normalize("NFKC", cell).strip()
    end = _UNIT.search(cell)
    return (cell[: end.start()], end[1]) if end else (cell, "")


def _tidy(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip().lower()
    return _TRUTHS.get(cell, cell)


def _marks(cell: str) -> str:
    """The decimal marks with which this cell is a number."""
    return "".join(mark for mark, style in _STYLES.items() if style.fullmatch(cell))
