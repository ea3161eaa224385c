"""A file as a DataFrame of raw columns. Text stays text until its column's role is known."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from bs4.dammit import UnicodeDammit

from dts_stream.errors import DtsError
from dts_stream.formats.files.delimited import read_delimited
from dts_stream.formats.files.frames import column_from_arrow
from dts_stream.formats.files.options import ReadOptions
from dts_stream.formats.files.packing import PACKED, unpack
from dts_stream.formats.files.records import read_json
from dts_stream.formats.files.workbooks import WORKBOOKS, sheet_text

PARQUET = (".parquet", ".pq")
JSON = (".jsonl", ".ndjson", ".json")
_ARCHIVES = (*PACKED, ".tar", ".tgz", ".7z", ".rar")
_ENCODINGS = ["utf-8", "windows-1252"]


def read_table(path: Path, options: ReadOptions, paths: Iterable[str] = ()) -> pd.DataFrame:
    """`paths` are those that the config expects in JSON."""
    name, content = unpack(path) if path.suffix.lower() in PACKED else (path, None)
    suffix = name.suffix.lower()
    if suffix in _ARCHIVES:
        raise DtsError(f"{name.name} is an archive that is not read; unpack it")
    if options.sheet is not None and suffix not in WORKBOOKS:
        raise DtsError("--sheet is given, but it is no workbook")
    try:
        if suffix in PARQUET:
            return _read_parquet(path if content is None else pa.BufferReader(content))
        content = path.read_bytes() if content is None else content
        if suffix in WORKBOOKS:
            return read_delimited(sheet_text(content, options.sheet))
        known = [options.encoding] if options.encoding else []
        text = UnicodeDammit(content, known, user_encodings=_ENCODINGS).unicode_markup or ""
        del content  # as large as the text
        if suffix in JSON or re.match(r'\s*\{\s*"', text):
            return read_json(text, paths)
        return read_delimited(text)
    except pa.ArrowException as error:
        raise DtsError(f"it cannot be read: {error}") from None


def table_name(path: PurePath) -> str:
    """The file's name, without the suffixes of its format and its compression."""
    return PurePath(path.stem).stem if path.suffix.lower() in PACKED else path.stem


def _read_parquet(source: Path | pa.BufferReader) -> pd.DataFrame:
    """A column at a time, so that the table is never in memory twice."""
    with pq.ParquetFile(source) as file:
        names = file.schema_arrow.names
        columns = dict(column_from_arrow(file.read([n], use_threads=False), n) for n in names)
    return pd.DataFrame(columns, copy=False)
