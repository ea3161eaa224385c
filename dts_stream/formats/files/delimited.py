"""CSV and its relatives: find the separator, the header and the first row of data."""

import csv
import io
import re
from collections import Counter
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import CLOCK, DATE, FORMULA, TIME_NAME, plain

# In order of preference: a comma may also be a decimal mark, and a space part of a time.
_SEPARATORS = "\t;|, "
_HEAD_LINES = 400
_TITLES_LIKE_DATA = 4
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?\s*$")
_ESCAPED = f"^'({FORMULA})"

Row = list[str]


def read_delimited(text: str) -> pd.DataFrame:
    """Every cell as text, under the file's own column names."""
    if text.count("\0", 0, 200) > 10:
        raise DtsError("it is not text; if it is UTF-16 without a mark, give --encoding utf-16-le")
    data = text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    head = [line.decode() for line in islice(io.BytesIO(data), _HEAD_LINES)]
    try:
        separator, width = _separator(head)
        reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
        rows, ends = zip(
            *((row, reader.line_num) for row in reader if "".join(row).strip()), strict=True
        )
        first = _first_data_row(rows, width)
        skipped = ends[first - 1] if first else 0
        body = data[len("".join(head[:skipped]).encode()) :]
        if separator == " " or any(f'{separator} "' in line for line in head):
            body, width = _tighten(body, separator)
    except csv.Error as error:
        raise DtsError(f"it is not a table: {error}") from None
    frame = _parse(body, separator, width, skipped)
    frame.columns = _names(
        rows[:first], rows[first], width, ends_empty=(frame.iloc[:, -1] == "").all()
    )
    return frame


def _separator(head: list[str]) -> tuple[str, int]:
    """The first separator that splits most of the later lines evenly, and into how many cells."""
    lines = [line for line in head if line.strip() and not line.startswith("#")]
    if len(lines) < 2:
        raise DtsError("it has no data rows")
    for separator in _SEPARATORS:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        later = [len(row) for row in rows[len(rows) // 2 :]]
        if 2 * sum(width > 1 for width in later) > len(later):
            return separator, Counter(width for width in later if width > 1).most_common(1)[0][0]
    raise DtsError("it has one column, but needs a time and at least one channel")


def _first_data_row(rows: tuple[Row, ...], width: int) -> int:
    """The first row that has a date, or else numbers, where the later rows do."""
    later = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    for pattern in (re.compile(DATE), _NUMBER):
        found = Counter(i for row in later for i, cell in enumerate(row) if pattern.match(cell))
        columns = [i for i, count in found.items() if 2 * count >= len(later)]
        if columns:
            break
    else:
        raise DtsError("it has no data rows with dates or numbers")

    def is_data(row: Row) -> bool:
        fits = [bool(pattern.match(row[i])) for i in columns if i < len(row) and row[i]]
        return 2 * sum(fits) > len(fits) and plain(row[0]) not in ("time", "timestamp")

    data = [i for i, row in enumerate(rows) if is_data(row)] or [0]
    # An export's date or a station's position may look like data, but stands above the header.
    top = rows[: data[:_TITLES_LIKE_DATA][-1]]
    headers = [i for i, row in enumerate(top) if _names_a_time(row) and len(row) >= width - 1]
    header = max((i for i in headers if top[i] not in top[:i]), default=-1)
    return next(i for i in data if i > header)


def _names_a_time(row: Row) -> bool:
    named = any(re.search(TIME_NAME, plain(cell)) for cell in row)
    return named and not any(map(_is_datum, row))


def _is_datum(cell: str) -> bool:
    return bool(re.match(DATE, cell) or _NUMBER.match(cell))


def _names(above: tuple[Row, ...], first: Row, width: int, ends_empty: bool) -> list[str]:
    """Of the rows above the data, the one that names the most columns; of equals, the first."""
    numbers = [
        i for i, row in enumerate(above[:-1]) if sum(bool(_NUMBER.match(c)) for c in row) > 1
    ]
    if numbers and _names_a_time(above[-1]) and _names_a_time(above[numbers[-1] + 1]):
        above = above[numbers[-1] + 1 :]  # a small table of metadata comes first
    fitting = [row for row in above if len(row) >= width - 1 and not "".join(row[width:]).strip()]
    if above and not fitting:
        raise DtsError(f"the header has {len(above[-1])} fields, but the data rows have {width}")
    header = max(fitting, key=lambda row: (len(set(row) - {""}), _names_a_time(row)), default=[])
    if len(header) == width - 1 and not ends_empty:
        if (
            _names_a_time(header[:1])
            and re.match(DATE, first[0])
            and not any(re.match(CLOCK, c) for c in first)
        ):
            raise DtsError(f"the header has {width - 1} fields, but the data rows have {width}")
        header = ["", *header]  # R writes no name above its row names
    names = [re.sub(_ESCAPED, r"\1", name.strip()) for name in header[:width]]
    return names + [""] * (width - len(names))


def _tighten(body: bytes, separator: str) -> tuple[bytes, int]:
    """Drop the spaces that pad cells, which Arrow would take for cells or for their text."""
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(body.decode()))
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    csv.writer(tight := io.StringIO(), delimiter=separator).writerows(rows)
    return tight.getvalue().encode(), Counter(map(len, filter(None, rows))).most_common(1)[0][0]


def _parse(body: bytes, separator: str, width: int, skipped: int) -> pd.DataFrame:
    ragged = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        cells = [cell.strip('" ') for cell in row.text.split(separator)]
        if row.text.startswith("#") or not any(map(_is_datum, cells)):
            return "skip"
        ragged.append(row)
        return "error"

    names = [str(i) for i in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise DtsError(
            f"line {skipped + row.number} has {row.actual_columns} fields, "
            f"but the others have {width}: {row.text[:60]!r}"
        ) from None
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    for column in columns if b'"' in body else ():
        swallowed = pc.match_substring_regex(
            column, rf"\n([^\n]*[{separator}]){{{min(width - 1, 4)}}}"
        )
        if (row := pc.index(swallowed, True).as_py()) >= 0:
            raise DtsError(f"a quote in data row {row + 1} is not closed, and takes in later rows")
    if b"'" in body:
        columns = [pc.replace_substring_regex(column, _ESCAPED, r"\1") for column in columns]
    return pa.table(columns, names).to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))
