"""From a file or a DataFrame to series on the grid, with a line on what was inferred."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted, spread
from dts_stream.formats.files.frames import OUTPUT_SUFFIXES, drop_remarks, flatten, index_names
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.numbers import NumberReader
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.roles import Roles, codes, find_angles, find_roles
from dts_stream.formats.files.step import HOUR_MS, format_step, infer_step, parse_step
from dts_stream.formats.files.tables import read_table
from dts_stream.formats.files.times import calendar_columns, find_time, parse_time
from dts_stream.formats.files.zones import localise
from dts_stream.windows.grid import snap

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

MAX_CHANNELS = 1000
_NAMELESS = r"column \d+"


@dataclass(frozen=True)
class Dataset:
    grid: Grid
    channels: tuple[str, ...]
    time_name: str
    labels: pd.DataFrame  # the key columns, with one row for each series
    zone: tzinfo | None
    wall_clock: bool  # the grid follows the zone's clock through daylight saving
    angles: tuple[str, ...]  # channels that look like compass directions
    notes: tuple[str, ...]

    def times(self, series: np.ndarray, step: np.ndarray) -> pd.DatetimeIndex:
        """These steps' times, as the input would give them."""
        times = pd.DatetimeIndex(self.grid.times(series, step).astype("datetime64[ms]"))
        if self.wall_clock:
            first = np.ones(len(times), bool)
            return times.tz_localize(self.zone, ambiguous=first, nonexistent="shift_forward")
        return times.tz_localize("UTC").tz_convert(self.zone)

    def steps(self, time: str | datetime) -> np.ndarray:
        """Each series' step at this time. A time without a zone is in the table's."""
        moment = pd.Timestamp(time)
        if moment.tz is None and self.zone is not None:
            moment = moment.tz_localize(self.zone)
        if self.wall_clock:
            moment = moment.tz_convert(self.zone).tz_localize(None)
        return snap(_milliseconds(pd.Series([moment])) - self.grid.phase_ms, self.grid.step_ms)[0]

    @property
    def summary(self) -> str:
        grid = self.grid
        first, last = grid.runs()
        steps, oldest = (grid.step[last] - grid.step[first] + 1).sum(), [grid.step.argmin()]
        start = self.times(grid.series[oldest], grid.step[oldest])[0]
        keys = f"{len(first):,} series by {quoted(list(self.labels))}; " if self.labels.size else ""
        return (
            f"time {self.time_name!r}; {steps:,} steps of {format_step(grid.step_ms)} "
            f"from {start}; {keys}channels ({len(self.channels)}) {quoted(self.channels)}"
            + "".join(f"; {note}" for note in self.notes)
        )


def read_file(path: str | Path, options: ReadOptions, info: "ModelInfo | None" = None) -> Dataset:
    """With a model's `info`, the step and the channels are the model's."""
    path = Path(path)
    try:
        return read_frame(read_table(path, options.encoding), options, info, path.stem)
    except DtsError as error:
        raise DtsError(f"{path}: {error}") from None


def read_frame(
    frame: pd.DataFrame, options: ReadOptions, info: "ModelInfo | None" = None, name: str = "series"
) -> Dataset:
    """`name` is the key of a table that has no key column."""
    if isinstance(frame.index, pd.DatetimeIndex) and not options.time:
        options = replace(options, time=index_names(frame))
    frame = flatten(frame)
    time_names = find_time(frame, options)
    frame, remarks = drop_remarks(frame, time_names[0])
    times = parse_time(frame, time_names, options)
    frame = frame.drop(columns=time_names)

    wanted = info.channels if info else listed(options.channel)
    numbers, named = NumberReader(frame, options), [*wanted, *listed(options.key), options.tag]
    calendar = [name for name in calendar_columns(frame) if name not in named]
    numeric = [name for name in frame if numbers.is_numeric(name) and name not in calendar]
    roles = find_roles(frame.drop(columns=calendar), numeric, _milliseconds(times), options, wanted)
    series = codes(frame, roles.keys)
    labels = frame[roles.keys].iloc[np.unique(series, return_index=True)[1]].reset_index(drop=True)
    keys = ["/".join(map(str, row)) for row in labels.to_numpy(object)] if roles.keys else [name]
    channels, channel, values, unused = _read_channels(frame, roles, numbers, wanted)
    coded, unreadable = numbers.coded, numbers.unreadable
    # For a large file the raw columns are half of the peak, and Arrow keeps what is freed.
    del frame, numbers
    pa.default_memory_pool().release_unused()

    source = series if channel is None else series * len(channels) + channel
    times = localise(times, source, options.timezone)
    step_ms = _step(source, _milliseconds(times), values, options, info)
    time_ms, wall_clock = _steadier_clock(times, step_ms)
    grid = Grid.of(keys, series, time_ms, values, step_ms, channel)

    angles = () if info else tuple(find_angles(channels, grid.values))
    notes = {
        f"time built from {quoted(time_names)}": len(time_names) > 1,
        f"one row a reading, named by {roles.tag!r}": roles.tag,
        f"angles, unless --kind says otherwise: {quoted(angles)}": angles,
        f"left out {quoted(unused)}": unused,
        f"{remarks:,} rows of remarks skipped": remarks,
        f"{coded:,} cells marked missing": coded,
        f"{unreadable:,} cells that are not numbers taken as gaps": unreadable,
        f"{grid.shared:,} readings shared a step, where the nearest was kept": grid.shared,
    }
    said = tuple(note for note, applies in notes.items() if applies)
    nameless = len(time_names) > 2 or re.fullmatch(_NAMELESS, time_names[0])
    time_name = "time" if nameless and "time" not in channels else time_names[0]
    _refuse_clash([time_name, *roles.keys], channels)
    return Dataset(grid, channels, time_name, labels, times.dt.tz, wall_clock, angles, said)


def _read_channels(
    frame: pd.DataFrame, roles: Roles, numbers: NumberReader, wanted: Sequence[str]
) -> tuple[tuple[str, ...], np.ndarray | None, np.ndarray, list[str]]:
    """The channels; each row's, if the table is narrow; (row, column) values; what is left out."""
    tags = frame[roles.tag].astype("string").fillna("") if roles.tag else None
    present = list(frame if tags is None else tags.unique())
    channels = tuple(wanted or (roles.values if tags is None else present))
    if not channels:
        raise DtsError("no column beside the time holds numbers")
    if len(channels) > MAX_CHANNELS:
        raise DtsError(
            f"it has {len(channels):,} channels, but the limit is {MAX_CHANNELS:,}; "
            "choose some with --channel, or name the column of series with --key"
        )
    if absent := [name for name in channels if name not in present]:
        raise DtsError(
            f"it lacks the channels {quoted(absent)} and has {quoted(present)}; "
            "rename them, or train a model on this data"
        )
    unused = [name for name in frame if name not in (*roles.keys, roles.tag, *roles.values)]
    unused = [n for n in unused if not re.fullmatch(_NAMELESS, n) or len(spread(frame[n]))]
    values = np.empty((len(frame), len(roles.values)))
    for i, name in enumerate(roles.values):
        values[:, i] = column = numbers.read(name)
        if tags is None:
            numbers.refuse_sentinels(name, column)
    if tags is None:
        return channels, None, values, unused
    channel = pd.Index(channels).get_indexer(tags)
    for i, own in pd.Series(values[channel >= 0, 0]).groupby(channel[channel >= 0]):
        numbers.refuse_sentinels(channels[i], own.to_numpy())
    values[channel < 0] = np.nan
    return channels, channel.clip(0), values, unused + list(tags[channel < 0].unique())


def _refuse_clash(labels: list[str], channels: Sequence[str]) -> None:
    names = pd.Index(labels + [c + suffix for c in channels for suffix in ("", *OUTPUT_SUFFIXES)])
    if names.has_duplicates:
        raise DtsError(
            f"the output would have two columns {names[names.duplicated()][0]!r}; rename one"
        )


def _steadier_clock(times: pd.Series, step_ms: int) -> tuple[np.ndarray, bool]:
    """UTC, or the zone's own clock if the readings keep to that, as at local midnight."""
    time_ms = _milliseconds(times)
    if times.dt.tz is not None and step_ms > HOUR_MS:
        wall_ms = _milliseconds(times.dt.tz_localize(None))
        if len(np.unique(wall_ms % step_ms)) < len(np.unique(time_ms % step_ms)):
            return wall_ms, True
    return time_ms, False


def _step(
    source: np.ndarray,
    time_ms: np.ndarray,
    values: np.ndarray,
    options: ReadOptions,
    info: "ModelInfo | None",
) -> int:
    if options.step is None:
        return infer_step(source, time_ms, values, info.step_ms if info else None)
    step_ms = parse_step(options.step)
    if info and step_ms != info.step_ms:
        raise DtsError(
            f"--step is {format_step(step_ms)}, but the model's step is {format_step(info.step_ms)}"
        )
    return step_ms


def _milliseconds(times: pd.Series) -> np.ndarray:
    return pd.DatetimeIndex(times).as_unit("ms").asi8
