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
_SENTINEL = re.compile(
    r"-?9{4,}(\.9+)?|-?999\.9+|-999|-99\.9+|-?[67]999|-?3276[78]|65535|4294967295|-?214748364[78]"
)


class NumberReader:
    """Reads the columns of one table, which share a decimal mark and the codes for `missing`."""

    def __init__(self, frame: pd.DataFrame, options: ReadOptions) -> None:
        self._frame, self._decimal = frame, options.decimal
        self._missing_text = {_tidy(code) for code in listed(options.missing)} | set(_BLANKS)
        self._missing, self._keep = _floats(options.missing), _floats(options.keep)
        self._samples = {name: self._sample(frame[name]) for name in frame if is_text(frame[name])}
        self.unreadable = 0  # words and infinities among the numbers, taken as gaps
        self.coded = 0  # cells that hold a `missing` number

    def is_numeric(self, name: str) -> bool:
        """Whether the column holds numbers, with perhaps a few words such as `Bad` among them."""
        if name not in self._samples:
            return self._frame[name].dtype.kind in "biuf"
        cells = self._samples[name][0]
        numbers = sum(any(style.fullmatch(cell) for style in _STYLES.values()) for cell in cells)
        return numbers > 0 and numbers >= len({cell for cell in cells if not _marks(cell)})

    def read(self, name: str) -> np.ndarray:
        column = self._frame[name]
        values = self._parse(column) if is_text(column) else column.to_numpy(float, na_value=np.nan)
        infinite, coded = np.isinf(values), np.isin(values, self._missing)
        self.unreadable += int(infinite.sum())
        self.coded += int(coded.sum())
        return np.where(infinite | coded, np.nan, values)

    def refuse_sentinels(self, name: str, values: np.ndarray) -> None:
        """Stop at an extreme that loggers use for `no reading`, if it lies far from the rest."""
        values = values[~np.isnan(values)]
        for extreme in {values.min(), values.max()} - set(self._keep) if len(values) else ():
            text = f"{extreme:.15g}"
            known = _SENTINEL.fullmatch(f"{extreme:.7g}") or _SENTINEL.fullmatch(text)
            if not (known or abs(extreme) >= 1e30 or (extreme < 0 and extreme % 100 == 0)):
                continue
            rest = values[values != extreme]
            count, apart = len(values) - len(rest), np.abs(rest - extreme).min(initial=np.inf)
            if known or abs(extreme) >= 1e30:
                likely = apart > abs(extreme) / 2 and (len(rest) > 0 or extreme < 0)
            else:
                likely = count > 2 and apart > -0.8 * extreme and len(np.unique(rest[:1000])) > 10
            if likely:
                code = repr(float(extreme)).removesuffix(".0")
                raise DtsError(
                    f"channel {name!r} holds {code} in {count} rows, far from its other values; "
                    f"give --missing {code} if it means no reading, or --keep {code} if it is real"
                )

    def _sample(self, column: pd.Series) -> tuple[list[str], str]:
        """Some of the cells that hold something, without the unit, if all end in the same one."""
        cells = [cell for cell in map(_tidy, spread(column)) if cell not in self._missing_text]
        units = Counter(
            unit[0] if (unit := _UNIT.search(cell)) else ""
            for cell in cells
            if re.search(r"\d", cell)
        )
        unit = next(iter(units)) if len(units) == 1 else ""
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


def _tidy(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip().lower()
    return _TRUTHS.get(cell, cell)


def _marks(cell: str) -> str:
    """The decimal marks with which this cell is a number."""
    return "".join(mark for mark, style in _STYLES.items() if style.fullmatch(cell))


def _floats(option: object) -> list[float]:
    numbers = []
    for text in listed(option):
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".")))
    return numbers
