"""A file as a DataFrame of raw columns. Text stays text until its column's role is known."""

import re
from pathlib import Path

import msgspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from charset_normalizer import from_bytes

from dts_stream.errors import DtsError
from dts_stream.formats.files.delimited import read_delimited

PARQUET = (".parquet", ".pq")
JSON = (".jsonl", ".ndjson", ".json")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_table(path: Path, encoding: str | None = None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET:
            return pq.read_table(path).to_pandas(split_blocks=True, self_destruct=True)
        if suffix in (".xls", ".xlsx", ".ods", ".zip", ".gz"):
            raise DtsError(f"{suffix} files are not read; save the table as CSV or Parquet")
        allowed = [encoding] if encoding else _ENCODINGS
        decoded = from_bytes(path.read_bytes(), cp_isolation=allowed, threshold=100).best()
        if decoded is None:
            raise DtsError(f"it is not text in {', '.join(allowed)}; name its --encoding")
        text = str(decoded)
        if suffix in JSON or re.match(r'\s*\{\s*"', text):
            return _read_json(text)
        return read_delimited(text)
    except pa.ArrowException as error:
        raise DtsError(f"it cannot be read: {error}") from None


def _read_json(text: str) -> pd.DataFrame:
    """One object a line, or one array of them. Nested fields get dotted names."""
    whole = text.lstrip().startswith("[")
    records: list[dict] = []
    for number, line in enumerate([text] if whole else text.split("\n"), 1):
        try:
            if line.strip():
                records += msgspec.json.decode(line if whole else f"[{line}]", type=list[dict])
        except (msgspec.DecodeError, RecursionError) as error:
            where = (
                "it is not an array of JSON objects"
                if whole
                else f"line {number} is not a JSON object"
            )
            raise DtsError(f"{where}: {error}") from None
    return pd.json_normalize(records)
