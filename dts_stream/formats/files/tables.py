"""A file as a DataFrame of raw columns. Text stays text until its column's role is known."""

import io
import json
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from bs4.dammit import UnicodeDammit

from dts_stream.errors import DtsError
from dts_stream.formats.files.delimited import read_delimited

PARQUET = (".parquet", ".pq")
JSON = (".jsonl", ".ndjson", ".json")
_ENCODINGS = ["utf-8", "windows-1252"]


def read_table(path: Path, encoding: str | None = None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET:
            return _read_parquet(path)
        if suffix in (".xls", ".xlsx", ".ods", ".zip", ".gz"):
            raise DtsError(f"{suffix} files are not read; save the table as CSV or Parquet")
        text = (
            UnicodeDammit(
                path.read_bytes(), [encoding] if encoding else [], user_encodings=_ENCODINGS
            ).unicode_markup
            or ""
        )
        if suffix in JSON or re.match(r'\s*\{\s*"', text):
            return _read_json(text)
        return read_delimited(text)
    except pa.ArrowException as error:
        raise DtsError(f"it cannot be read: {error}") from None


def _read_parquet(path: Path) -> pd.DataFrame:
    """A column at a time, so that the table is never in memory twice."""
    columns = {}
    with pq.ParquetFile(path) as file:
        for field in file.schema_arrow:
            unnamed = field.name.startswith("__index_level_")
            name = ("time" if pa.types.is_timestamp(field.type) else "") if unnamed else field.name
            columns[name] = file.read([field.name], use_threads=False)[field.name].to_pandas()
    return pd.DataFrame(columns, copy=False)


def _read_json(text: str) -> pd.DataFrame:
    """One object a line, or one array of them. Nested fields get dotted names."""
    whole = text.lstrip().startswith("[")
    records = []
    for number, line in enumerate([text] if whole else io.StringIO(text, newline=None), 1):
        try:
            records += json.loads(line if whole else f"[{line}]")
        except (ValueError, RecursionError) as error:
            number += getattr(error, "lineno", 1) - 1 if whole else 0
            raise DtsError(f"line {number} is not JSON: {getattr(error, 'msg', error)}") from None
    if not all(isinstance(record, dict) for record in records):
        raise DtsError("each of its records must be a JSON object")
    return pd.json_normalize(records)
