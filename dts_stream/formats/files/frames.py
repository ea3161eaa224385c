"""A user's DataFrame as plain columns, and a result in the shape of that DataFrame."""

import re
from collections import Counter

import pandas as pd
import pyarrow as pa

from dts_stream.errors import DtsError
from dts_stream.filling import FLAG_NAMES
from dts_stream.formats.files.cells import is_text
from dts_stream.model.estimate import PART_NAMES

OUTPUT_SUFFIXES = tuple(f"__{name}" for name in ("flag", "lo", "hi", "suspect", *PART_NAMES))
_TOTALS = r"(?i)#|(grand |sub)?total|(sum|summe|mean|avg|average|min|minimum|max|maximum|count)\b"


def column_from_arrow(table: pa.Table, name: str) -> tuple[str, pd.Series]:
    """A column, with the name to use. Integers with gaps stay integers, so none is rounded."""
    column = table[name]
    if name.startswith("__index_level_"):  # pandas' name for an index that had none
        name = "time" if pa.types.is_timestamp(column.type) else ""
    nullable = pa.types.is_integer(column.type) and column.null_count
    return name, column.to_pandas(types_mapper=pd.ArrowDtype if nullable else None)


def index_names(frame: pd.DataFrame) -> list[str]:
    """The names as columns of the index levels that hold times or keys."""
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    if len(levels) == 1 and levels[0].name is None and levels[0].dtype.kind in "iu":
        return []
    return [
        str(level.name or ("time" if level.dtype.kind == "M" else f"level_{i}"))
        for i, level in enumerate(levels)
    ]


def named_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The index's levels and then the columns, under distinct names, with rows counted from 0."""
    named = [(n, frame.index.get_level_values(i)) for i, n in enumerate(index_names(frame))]
    named = [(name, level) for name, level in named if name not in frame]
    columns, seen = {}, Counter[str]()
    for i, (name, cells) in enumerate([*named, *frame.items()], 1):
        name = str(name) or f"column {i}"
        seen[name] += 1
        distinct = name if seen[name] == 1 else f"{name} ({seen[name]})"
        columns[distinct] = pd.Series(cells.array, copy=False)
    return columns


def flatten(frame: pd.DataFrame) -> pd.DataFrame:
    """The `named_columns`, each of times, numbers or text."""
    columns = named_columns(frame)
    for name, column in columns.items():
        if column.dtype == object:
            column = column.infer_objects()
        if column.dtype == object:
            column = column.map(str, na_action="ignore")
        if column.dtype.kind == "O":
            column = column.astype(pd.StringDtype("pyarrow"))
        elif isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
            column = pd.Series(pd.DatetimeIndex(column))
        columns[name] = column
    # A table that we filled is read as its measurements: estimates are never learned from.
    for name in list(columns):
        flags = columns.get(f"{name}__flag")
        if flags is not None and flags.isin(FLAG_NAMES).all():
            columns[name] = columns[name].where(flags == "measured")
            for suffix in OUTPUT_SUFFIXES:
                columns.pop(name + suffix, None)
    frame = pd.DataFrame(columns, copy=False)
    if frame.empty:
        raise DtsError("it has no data rows")
    return frame


def drop_remarks(frame: pd.DataFrame, time_name: str) -> tuple[pd.DataFrame, int]:
    """Drop empty rows, totals and repeated headers. A reading with no time stays, to be refused."""
    time = frame[time_name]
    timeless = ~time.str.contains(r"^[^#]*\d", na=False) if is_text(time) else time.isna()
    if not timeless.any():
        return frame, 0
    cells = frame[timeless].astype("string").fillna("")
    blank = (cells == "").all(axis=1)
    if (moved := (cells.isin(list(cells)) & (cells != list(cells))).any(axis=1)).any():
        raise DtsError(
            f"data row {moved.idxmax() + 1} is a header in another order; split the file there"
        )
    remark = cells.apply(lambda column: column.str.match(_TOTALS) | (column == column.name)).any(
        axis=1
    ) | ~cells.apply(lambda column: column.str.match(r"[-+.]?\d")).any(axis=1)
    frame = frame.drop(cells.index[remark])
    if frame.empty:
        raise DtsError(f"column {time_name!r} holds no times; name another with --time")
    return frame, int((remark & ~blank).sum())


def shaped_like(source: pd.DataFrame, result: pd.DataFrame, labels: list[str]) -> pd.DataFrame:
    """Put the result's `labels`, its time and keys, where the source had them, with their types."""
    levels = dict(zip(index_names(source), source.index.names, strict=False))
    types = {name: source.index.get_level_values(i).dtype for i, name in enumerate(levels)}
    types |= {str(name): dtype for name, dtype in source.dtypes.items()}
    time, *keys = labels
    if time in types and (finer := re.search(r"\[([mun]s)", str(types[time]))):
        result[time] = result[time].dt.as_unit(finer[1])
    result = result.astype({key: types[key] for key in keys if key in types})
    if index := [name for name in levels if name in labels]:
        result = result.set_index(index).rename_axis(index=[levels[name] for name in index])
    if result.index.equals(source.index) and result.index.dtype == source.index.dtype:
        result.index = source.index  # with its frequency
    return result.rename(columns={str(name): name for name in source.columns})
