"""Columns as float64, exactly as written, and the values that only pretend to be measurements."""

import re
import unicodedata
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import first_cell, is_text, spread
from dts_stream.formats.files.options import ReadOptions, listed

_BLANKS = ("", "na", "n/a", "nan", "null", "none", "-", "--", "?")
_TRUTHS = {"true": "1", "false": "0"}
_UNIT = re.compile(r"(?<=\d) ?(?:[^\W\d]|[%°])[^\s\d]*[23]?$")
_STYLES = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_CODE = re.compile(
    r"-?9{4,}(\.9+)?|-?999\.9+|-999|-99\.9+|-?[67]999|-?3276[78]|65535|4294967295|-?214748364[78]"
)
_WEAK_CODE = re.compile(r"-?999?|99\.99?|-\d+00")


class NumberReader:
    """Reads the columns of one table, which share a decimal mark and the codes for `missing`."""

    def __init__(self, frame: pd.DataFrame, options: ReadOptions) -> None:
        self._frame, self._decimal = frame, options.decimal
        self._missing_text = {_tidy(code) for code in listed(options.missing)} | set(_BLANKS)
        self._missing, self._keep = numbers_in(options.missing), numbers_in(options.keep)
        self._samples = {name: self._sample(frame[name]) for name in frame if is_text(frame[name])}
        self.unreadable = 0  # words and infinities among the numbers, taken as gaps
        self.coded = 0  # cells that hold a `missing` number

    def is_numeric(self, name: str) -> bool:
        """Whether the column holds numbers, with perhaps a few words such as `Bad` among them."""
        if name not in self._samples:
            return self._frame[name].dtype.kind in "biuf" and self._frame[name].notna().any()
        cells = self._samples[name][0]
        numbers = [cell for cell in cells if _marks(cell)]
        varied = len(set(numbers)) > max(len(set(cells) - set(numbers)), 2)
        return varied or 2 * len(numbers) > len(cells)

    def read(self, name: str) -> np.ndarray:
        column = self._frame[name]
        values = self._parse(column) if is_text(column) else column.to_numpy(float, na_value=np.nan)
        infinite, coded = np.isinf(values), np.isin(values, self._missing)
        self.unreadable += int(infinite.sum())
        self.coded += int(coded.sum())
        return np.where(infinite | coded, np.nan, values)

    def refuse_sentinels(self, name: str, values: np.ndarray) -> None:
        values = values[~np.isnan(values)]
        for extreme in {values.min(), values.max()} - set(self._keep) if len(values) else ():
            if _is_sentinel(extreme, values):
                code = repr(float(extreme)).removesuffix(".0")
                raise DtsError(
                    f"channel {name!r} holds {code} in {np.sum(values == extreme):,} rows, "
                    f"far from its other values; give --missing {code} if that means no reading, "
                    f"or --keep {code} if it is real"
                )

    def _sample(self, column: pd.Series) -> tuple[list[str], str]:
        """Some of the cells that hold something, without the unit, if all end in the same one."""
        cells = [cell for cell in map(_tidy, spread(column)) if cell not in self._missing_text]
        ends = (_UNIT.search(cell) for cell in cells if re.search(r"\d", cell))
        units = {end[0] if end else "" for end in ends}
        unit = units.pop() if len(units) == 1 else ""
        return [cell.removesuffix(unit) for cell in cells], unit

    def _mark(self, name: str) -> str:
        """The decimal mark that the column shows, or else the one that its neighbours do."""
        if self._decimal:
            return self._decimal
        for names in ([name], filter(self.is_numeric, self._samples)):
            fits = Counter(_marks(cell) for other in names for cell in self._samples[other][0])
            if fits["."] or fits[","]:
                return max(".,", key=fits.__getitem__)
        for cell in self._samples[name][0]:
            if "," in cell:
                raise DtsError(
                    f"{cell!r} in column {name!r} may have a decimal comma or a thousands comma; "
                    "give --decimal , or --decimal ."
                )
        return "."

    def _parse(self, column: pd.Series) -> np.ndarray:
        mark, unit = self._mark(str(column.name)), self._samples[column.name][1]
        if mark == ".":
            with suppress(pa.ArrowInvalid):
                cells = pa.array(column.mask(column.isin(["", "NA"])))
                return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False)
        codes, distinct = pd.factorize(column.fillna(""))
        numbers, counts = np.full(len(distinct), np.nan), np.bincount(codes)
        digits = str.maketrans({mark: "."} | dict.fromkeys(set("., '") - {mark}))
        for i, cell in enumerate(map(_tidy, distinct)):
            if cell in self._missing_text:
                continue
            if _STYLES[mark].fullmatch(number := cell.removesuffix(unit)):
                numbers[i] = float(number.translate(digits))
            elif re.search(r"\d", cell) and not cell.startswith("#"):
                raise DtsError(
                    f"{first_cell(column, column == distinct[i])} is not a number; "
                    "correct it, or name it with --missing"
                )
            else:
                self.unreadable += counts[i]
        return numbers[codes]


def _is_sentinel(extreme: float, values: np.ndarray) -> bool:
    """Whether a channel's extreme is a logger's code for `no reading`, far from the real values."""
    spellings = f"{extreme:.7g}", f"{extreme:.15g}"  # it may have passed through float32
    strong = abs(extreme) >= 1e30 or any(map(_CODE.fullmatch, spellings))
    if not (strong or _WEAK_CODE.fullmatch(spellings[0])):
        return False
    rest = values[values != extreme]
    apart = np.abs(rest - extreme).min(initial=np.inf) / abs(extreme)
    if strong:
        return apart > 0.5 and (len(rest) > 0 or extreme < 0)
    # Such a number may be a set point or one spike, so it has to recur among varied readings.
    return apart > 0.6 and len(values) - len(rest) > 2 and len(np.unique(rest[:10_000])) > 10


def _tidy(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip().lower()
    return _TRUTHS.get(cell, cell)


def _marks(cell: str) -> str:
    """The decimal marks with which this cell is a number."""
    return "".join(mark for mark, style in _STYLES.items() if style.fullmatch(cell))


def numbers_in(option: object) -> list[float]:
    numbers = []
    for text in listed(option):
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".")))
    return numbers
