"""JSON as a table: an object a line, an array of objects, or an object around the readings."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted
from dts_stream.formats.paths import getter


def read_json(text: str, paths: Iterable[str] = ()) -> pd.DataFrame:
    """Nested fields get dotted names. Each of `paths` that leads somewhere is a column too."""
    records = _parse(text)
    if len(records) == 1 and isinstance(records[0], dict):
        tables = dict(_tables(records[0]))
        if len(tables) > 1:
            raise DtsError(f"it holds the tables {quoted(list(tables))}; save one of them alone")
        records = next(iter(tables.values()), records)
    if not all(isinstance(record, dict) for record in records):
        raise DtsError("its records are not JSON objects, so their fields have no names")
    frame = pd.json_normalize(records)
    for path in set(paths) - set(frame):
        if (cells := pd.Series(map(getter(path), records))).notna().any():
            frame[path] = cells
    return frame


def _parse(text: str) -> list[Any]:
    records: list[Any] = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            found = json.loads(f"[{line}]")
        except (ValueError, RecursionError) as error:
            if records:
                raise _not_json(number, error) from None
            break  # the first value runs on over several lines
        records += found
    else:
        return records[0] if len(records) == 1 and isinstance(records[0], list) else records
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(getattr(error, "lineno", 1), error) from None
    return whole if isinstance(whole, list) else [whole]


def _not_json(line: int, error: Exception) -> DtsError:
    return DtsError(f"line {line} is not JSON: {getattr(error, 'msg', error)}")


def _tables(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """The path and the records of each array of records, and of each set of parallel arrays."""
    columns = {}
    for name, value in node.items():
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, dict):
            yield from _tables(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value:
            if isinstance(value[0], dict | list):
                yield prefix + name, value
            else:
                columns[name] = value
    if len(columns) > 1 and len(set(map(len, columns.values()))) == 1:
        yield prefix.removesuffix("."), pd.DataFrame(columns).to_dict("records")
