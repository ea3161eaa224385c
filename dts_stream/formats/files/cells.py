"""What cells and column names look like."""

import re

import pandas as pd

from dts_stream.errors import DtsError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = (
    r"(?i)\s*(?:[a-z]{3,9},? )?(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d\b)"
    r"|\d\d \d\d \d{4} \d\d?:"
    rf"|\d{{8}}[T :]\d\d|\d\d?[-/ ]?{_MONTH}[-/ ]?\d\d|{_MONTH} \d\d?,? \d{{4}})"
)
CLOCK = (
    r"(?i)\s*\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d)(?: ?[ap]m)?(?:z|[+-]\d\d:?\d\d)?\s*$"
)
TIME_NAME = r"time|date|datum|zeit|fecha|epoch|yyyymm|^(?:ts|t|dt|utc|year|yy)$"
NAMELESS = r"column \d+"  # what a column with no name is called
# A spreadsheet takes text that starts so for a formula.
FORMULA = r"[=+\-@\t\r]"
_SAMPLE_CELLS = 500


def plain(name: str) -> str:
    """A column's name in lower case, without punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def is_text(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.StringDtype)


def as_floats(column: pd.Series) -> pd.Series:
    """Close enough for times and counters; measurements go through `NumberReader`."""
    return pd.to_numeric(column, errors="coerce").astype(float)


def spread(column: pd.Series) -> pd.Series:
    """Some cells that are not empty, from all over the column."""
    given = column[column.notna() & (column != "")] if is_text(column) else column.dropna()
    return given.iloc[:: len(given) // _SAMPLE_CELLS + 1]


def mostly(column: pd.Series, pattern: str) -> bool:
    """Whether this is text whose cells, for the most part, start with the pattern."""
    if not is_text(column):
        return False
    found = [bool(re.match(pattern, cell)) for cell in spread(column)]
    return 2 * sum(found) > len(found)


def holds_dates(column: pd.Series) -> bool:
    return column.dtype.kind == "M" or mostly(column, DATE)


def require(frame: pd.DataFrame, names: list[str], option: str) -> list[str]:
    """The names, which an option gave, if the table has such columns."""
    for name in names:
        if name not in frame:
            raise DtsError(f"{option} names {name!r}, but the columns are {quoted(list(frame))}")
    return names


def quoted(names: list[str] | tuple[str, ...], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + more


def first_cell(column: pd.Series, wrong: pd.Series) -> str:
    """Words for the first wrong cell. The index counts the table's data rows from 0."""
    row = wrong.idxmax()
    return f"{str(column[row])[:60]!r} in data row {row + 1} of column {column.name!r}"
