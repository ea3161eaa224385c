"""A spreadsheet's sheet as delimited text, so that its layout is read as a CSV's is."""

import csv
import io
import re
import zipfile
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted
from dts_stream.formats.files.packing import check_size

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# A sheet is loaded as a full rectangle, at 32 bytes a cell, however few of them are used.
_MAX_CELLS = 50_000_000
_HEAD_ROWS = 400  # as many as may stand above the data in a CSV
_EXTENT = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')


def sheet_text(content: bytes, sheet: str | None) -> str:
    try:
        _refuse_huge(content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        rows = _rows(book, _choose(book, sheet))
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DtsError(f"it cannot be read as a workbook: {error}") from None
    csv.writer(text := io.StringIO(), delimiter="\t").writerows(map(_text, row) for row in rows)
    return text.getvalue()


def _choose(book: CalamineWorkbook, sheet: str | None) -> str:
    if sheet is not None:
        if sheet not in book.sheet_names:
            raise DtsError(
                f"--sheet names {sheet!r}, but its sheets are {quoted(book.sheet_names)}"
            )
        return sheet
    names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if len(names) > 1:
        names = [name for name in names if _holds_readings(_rows(book, name, _HEAD_ROWS))]
    if len(names) > 1:
        raise DtsError(f"the sheets {quoted(names)} each hold data; choose one with --sheet")
    if not names:
        raise DtsError("it has no data rows")
    return names[0]


def _rows(book: CalamineWorkbook, name: str, most: int | None = None) -> list[list[Any]]:
    return book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=most)


def _holds_readings(rows: list[list[Any]]) -> bool:
    """Whether two rows or more could each have a time and a value, as a sheet of notes has not."""
    return (
        sum(
            sum(bool(re.search(r"(?i)\d|^(true|false|on|off)$", str(c))) for c in row) > 1
            for row in rows
        )
        > 1
    )


def _text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _refuse_huge(content: bytes) -> None:
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as part:
                extent = _EXTENT.search(part.read(4096))
            if extent:
                letters, rows = extent[1].decode(), int(extent[2])
                columns = sum((ord(c) - 64) * 26**i for i, c in enumerate(reversed(letters)))
                if rows * columns > _MAX_CELLS:
                    raise DtsError(
                        f"a sheet reaches to cell {letters}{rows}, but the limit is "
                        f"{_MAX_CELLS:,} cells; clear the stray cells, or save the table as CSV"
                    )
