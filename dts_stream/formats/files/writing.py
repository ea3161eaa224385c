"""Output that appears whole or not at all."""

import re
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import FORMULA
from dts_stream.formats.files.tables import PARQUET

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
TABLES = (*_SEPARATORS, *PARQUET, ".jsonl", ".ndjson")
_ROW_GROUP_BYTES = 16 << 20  # at least, since readers are slow on many small ones
_FORMULA = re.compile(rf"^(?![-+]?[\d.]+$)(?={FORMULA})")


def check_target(path: Path, *sources: Path, suffixes: tuple[str, ...] = TABLES) -> None:
    """Refuse, before any long work, an output that could not or should not be written."""
    if path.suffix.lower() not in suffixes:
        raise DtsError(f"{path} must end in one of {', '.join(suffixes)}")
    if not path.parent.is_dir():
        raise DtsError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise DtsError(f"cannot write {path}: it is not a plain file")
    if path.exists() and any(path.samefile(source) for source in sources):
        raise DtsError(f"{path} is the input; give the output another name")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once the block has ended well."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        scratch.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_table(path: Path, chunks: Iterable[pa.Table]) -> None:
    """Write one or more chunks of a table, in the format that the path's suffix names."""
    check_target(path)
    suffix, chunks = path.suffix.lower(), _joined(chunks)
    if suffix in _SEPARATORS:
        chunks = map(_for_spreadsheet, chunks)
    with replacing(path) as scratch, scratch.open("wb") as file:
        first = next(chunks)
        if suffix in PARQUET:
            # Measurements rarely repeat, so a dictionary of them costs more time than it saves.
            repeating = [
                f.name
                for f in first.schema
                if pa.types.is_dictionary(f.type) or pa.types.is_large_string(f.type)
            ]
            writer = pq.ParquetWriter(file, first.schema, use_dictionary=repeating)
        elif suffix in _SEPARATORS:
            dialect = pyarrow.csv.WriteOptions(delimiter=_SEPARATORS[suffix])
            writer = pyarrow.csv.CSVWriter(file, first.schema, write_options=dialect)
        else:
            for chunk in chain([first], chunks):
                file.write(msgspec.json.Encoder().encode_lines(chunk.to_pylist()))
            return
        # Each chunk is written while the next is being made.
        with writer, ThreadPoolExecutor(1) as behind:
            written = behind.submit(writer.write_table, first)
            for chunk in chunks:
                written.result()
                written = behind.submit(writer.write_table, chunk)
            written.result()


def _joined(chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        if (size := size + chunk.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _for_spreadsheet(table: pa.Table) -> pa.Table:
    """Put an apostrophe before text that a spreadsheet would run. The reader takes it off again."""
    columns = []
    for column in table.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            distinct = pc.unique(column)
            safe = [text and _FORMULA.sub("'", text) for text in distinct.to_pylist()]
            column = pa.array(safe, column.type).take(pc.index_in(column, distinct))
        columns.append(column)
    return pa.table(columns, [_FORMULA.sub("'", name) for name in table.column_names])
