"""The rows of a filled result, matched with those of the DataFrame that was given."""

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import as_floats
from dts_stream.formats.files.dataset import Dataset
from dts_stream.formats.files.frames import named_columns
from dts_stream.formats.files.keys import codes


def result_rows(data: Dataset, result: pd.DataFrame) -> np.ndarray:
    """For each of `data.source.rows`, its row in the result of a fill."""
    grid = data.grid
    times = data.times(grid.series, grid.step).as_unit("ms").asi8
    written = pd.DatetimeIndex(result[data.time_name]).as_unit("ms").asi8
    # The result has the series in the grid's order.
    rows = pd.MultiIndex.from_arrays([codes(result, list(data.labels)), written])
    distinct = np.flatnonzero(~rows.duplicated(keep="last"))  # a step may fall in a skipped hour
    at = distinct[rows[distinct].get_indexer(pd.MultiIndex.from_arrays([grid.series, times]))]
    return at if grid.landed is None else at[grid.landed]


def with_other_columns(source: pd.DataFrame, data: Dataset, result: pd.DataFrame) -> pd.DataFrame:
    """The result, and the source's columns that it lacks: each step has its first row's cells."""
    at, first = np.unique(result_rows(data, result), return_index=True)
    rows, others = data.source.rows[first], {}
    for name, cells in named_columns(source).items():
        if name in data.source.columns or name in result:
            continue
        if len(at) < len(result) and cells.dtype.kind in "biu":
            cells = cells.convert_dtypes()  # so that a gap turns no integer into a float
        others[name] = cells.iloc[rows].set_axis(at).reindex(result.index)
    return pd.concat([result, pd.DataFrame(others, result.index)], axis=1)


def with_estimates(source: pd.DataFrame, data: Dataset, result: pd.DataFrame) -> pd.DataFrame:
    """The source with its own rows and columns, and the result's values in its channels."""
    if data.source.narrow:
        raise DtsError(
            "the table has a row for each reading; pivot it to a column for each channel"
        )
    if data.grid.shared:
        raise DtsError(
            f"{data.grid.shared:,} rows share a step with another, so not every measurement could "
            "be kept; drop the repeated times, or give a shorter step"
        )
    filled, at = source.copy(), result_rows(data, result)
    names = list(named_columns(source))[-source.shape[1] :]
    for channel in data.channels:
        if channel not in names:
            raise DtsError(f"the channel {channel!r} must be a column of that name")
        values = as_floats(source.iloc[:, names.index(channel)]).to_numpy(copy=True)
        values[data.source.rows] = result[channel].to_numpy()[at]
        filled.isetitem(names.index(channel), values)
    return filled
