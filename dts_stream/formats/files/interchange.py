"""Tables of other libraries, to pandas and back."""

import sys
from typing import Any

import pandas as pd
import pyarrow as pa

from dts_stream.errors import DtsError
from dts_stream.formats.files.frames import column_from_arrow


def is_table(given: object) -> bool:
    return isinstance(given, pd.DataFrame | pd.Series) or hasattr(given, "__arrow_c_stream__")


def to_pandas(given: Any) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame | pd.Series | dict | list):
        return pd.DataFrame(given)
    if not is_table(given):
        raise DtsError(
            f"the data is a {type(given).__name__}, but must be a pandas or Polars DataFrame, "
            "or an Arrow table"
        )
    table = pa.table(given).replace_schema_metadata()
    return pd.DataFrame(dict(column_from_arrow(table, name) for name in table.column_names))


def from_pandas(result: pd.DataFrame, given: object) -> Any:
    """The result as the kind of table that was given; Arrow stands in for any other library."""
    if isinstance(given, pd.DataFrame | pd.Series | dict | list):
        return result
    table = pa.Table.from_pandas(result, preserve_index=False).replace_schema_metadata()
    polars = sys.modules.get("polars")
    return polars.from_arrow(table) if polars and isinstance(given, polars.DataFrame) else table
