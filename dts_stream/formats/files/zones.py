"""Local times, through daylight saving."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import first_cell


def localise(times: pd.Series, source: np.ndarray, timezone: str | None) -> pd.Series:
    """Put local times in their zone. `source` tells apart the sensors that each keep a clock."""
    if timezone is None:
        if times.dt.tz is None:
            _refuse_repeated_hour(times, source)
        return times
    try:
        zone = ZoneInfo(str(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DtsError(
            f"--timezone is {timezone!r}, but must be a name such as Europe/Berlin or UTC"
        ) from None
    if times.dt.tz is not None:
        return times.dt.tz_convert(zone)
    # When clocks go back an hour comes twice, and only the order of the rows tells which is which.
    unclear = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").isna()
    twice = pd.DataFrame({"source": source, "time": times})[unclear]
    twice = twice.iloc[:: -1 if times.iloc[0] > times.iloc[-1] else 1]
    newest = twice.groupby(["source", twice["time"].dt.date])["time"].cummax()
    second = (twice.duplicated() | (twice["time"] < newest)).reindex(times.index, fill_value=False)
    local = times.dt.tz_localize(zone, ambiguous=~second.to_numpy(), nonexistent="NaT")
    if local.isna().any():
        raise DtsError(
            f"{first_cell(times, local.isna())} is a time that clocks in {timezone} skipped; "
            "if the logger ignores daylight saving, give a fixed --timezone such as UTC"
        )
    return local


def _refuse_repeated_hour(times: pd.Series, source: np.ndarray) -> None:
    """Stop if times repeat only on the Sunday nights when clocks go back."""
    hour = (times.to_numpy().astype("datetime64[h]").view(np.int64) - 72) % 168  # from Sunday 00:00
    clocks, night = pd.DataFrame({"source": source, "time": times}, copy=False), hour < 4
    again = times[night][clocks[night].duplicated()]
    again = again[again.dt.month.isin([4, 10, 11])]
    if len(again) and len(again) == clocks.duplicated().sum():
        raise DtsError(
            f"the hour of {again.iloc[0]} comes twice, as when daylight saving ends; "
            "give the clock's --timezone, or --timezone UTC if these rows are mere repeats"
        )
