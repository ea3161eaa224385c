"""Daylight saving in times that name no zone: where it shows, follow it or stop."""

from datetime import tzinfo
from itertools import chain
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.dates import milliseconds
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.step import DAY_MS, HOUR_MS, intervals
from dts_stream.windows.grid import snap

# One for each rule of daylight saving that many people live under.
_ZONES = (
    "America/New_York",
    "America/Chicago",
    "America/Denver",
    "America/Los_Angeles",
    "Europe/London",
    "Europe/Berlin",
    "Europe/Helsinki",
    "Australia/Sydney",
    "Pacific/Auckland",
)
_CHANGES_A_YEAR = 6  # the distinct hours that those zones skip
_CHANCE = 0.02  # a table with many one-hour holes may have one there by accident


def steadier_clock(
    times: pd.Series,
    offset_ms: np.ndarray | None,
    source: np.ndarray,
    step_ms: int,
    timezone: str | None,
) -> tuple[np.ndarray, tzinfo | None, bool]:
    """The times to put on the grid, their zone, and whether they are its clock's and not UTC.

    `offset_ms` has the UTC offsets as written, if they differ. `timezone` is the user's.
    """
    time_ms, zone = milliseconds(times), times.dt.tz
    if zone is None or step_ms <= HOUR_MS:
        return time_ms, zone, False
    offset_ms = offset_ms if timezone is None else None
    wall_ms = milliseconds(times.dt.tz_localize(None)) if offset_ms is None else time_ms + offset_ms
    if _keeps_to_wall_clock(source, time_ms, wall_ms, step_ms):
        return wall_ms, zone if offset_ms is None else _zone_of(times, offset_ms), True
    if timezone is None and offset_ms is None and (wall_ms == time_ms).all():
        _refuse_moving_midnight(source, time_ms, step_ms)
    return time_ms, zone, False


def _keeps_to_wall_clock(
    source: np.ndarray, time_ms: np.ndarray, wall_ms: np.ndarray, step_ms: int
) -> bool:
    """Whether the readings are steadier by the local clock than in UTC, as at local midnight."""
    wall, utc = (np.abs(snap(intervals(source, ms), step_ms)[1]).sum() for ms in (wall_ms, time_ms))
    return bool(wall < utc)


def _zone_of(times: pd.Series, offset_ms: np.ndarray) -> ZoneInfo:
    """A zone whose clocks had these offsets at these times."""
    moments = pd.DataFrame({"time": times.array, "offset": offset_ms}).drop_duplicates()
    wall_ms = milliseconds(moments["time"]) + moments["offset"].to_numpy()
    for zone in map(ZoneInfo, chain(_ZONES, sorted(available_timezones()))):
        local = moments["time"].dt.tz_convert(zone).dt.tz_localize(None)
        if (milliseconds(local) == wall_ms).all():
            return zone
    raise DtsError("the times' UTC offsets change as in no known zone; give the --timezone")


def _refuse_moving_midnight(source: np.ndarray, time_ms: np.ndarray, step_ms: int) -> None:
    """Stop at local days written in UTC: on one grid, a season of them would get the wrong date."""
    if step_ms % DAY_MS:
        return
    rows = np.flatnonzero(source == np.bincount(source).argmax())
    own = np.unique(time_ms[rows])
    moved = snap(np.diff(own), DAY_MS)[1]
    at = np.flatnonzero(np.abs(moved) > HOUR_MS / 4)
    by_an_hour = np.abs(np.abs(moved[at]) - HOUR_MS) < HOUR_MS / 10
    if len(at) and by_an_hour.all() and (np.diff(own[at]) > 90 * DAY_MS).all():
        raise DtsError(
            f"the readings move by an hour at {own[at[0] + 1].astype('datetime64[ms]')} UTC, as "
            "local days do with daylight saving; give their --timezone, or --timezone UTC"
        )


def refuse_skipped_hour(grid: Grid) -> None:
    """Stop if the readings jump just the hour that clocks skip in spring."""
    if grid.step_ms > HOUR_MS:
        return
    lost_ms = (np.diff(grid.step) - 1) * grid.step_ms
    at = np.flatnonzero((abs(lost_ms - HOUR_MS) <= grid.step_ms / 2) & (np.diff(grid.series) == 0))
    if not len(at):
        return
    time_ms = grid.time_ms
    ends = [pd.to_datetime(time_ms[rows], unit="ms") for rows in (at, at + 1)]
    for zone in _ZONES:
        before, after = (end.tz_localize(zone, "NaT", "NaT") for end in ends)
        skips = (after - before) < (ends[1] - ends[0])
        if not skips.any():
            continue
        years, others = ends[0].year.nunique(), np.sum(~skips) / (len(time_ms) / len(grid.keys))
        # Series side by side each have that hole; by accident, hardly more than one would.
        chance = (others / len(grid.keys) * _CHANGES_A_YEAR * years) ** skips.sum()
        every = pd.to_datetime(np.unique(time_ms), unit="ms")
        exist = every.tz_localize(zone, np.ones(len(every), bool), "NaT").notna()
        if chance <= _CHANCE and exist.all():
            raise DtsError(
                f"the times jump from {ends[0][skips][0]} to {ends[1][skips][0]}, as when daylight "
                "saving starts; give the clock's --timezone, or --timezone UTC for a real gap"
            )
