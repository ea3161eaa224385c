"""From a file or a DataFrame to series on the grid, with a line on what was inferred."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import FORMULA, is_text, quoted
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.numbers import NumberReader
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.roles import Roles, codes, find_roles
from dts_stream.formats.files.step import HOUR_MS, format_step, infer_step, parse_step
from dts_stream.formats.files.tables import read_table
from dts_stream.formats.files.times import calendar_columns, find_time, localise, parse_time
from dts_stream.windows.grid import snap

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

MAX_CHANNELS = 1000
_OUR_SUFFIX = re.compile("__(flag|lo|hi|trend|season|residual)$")


@dataclass(frozen=True)
class Dataset:
    grid: Grid
    channels: tuple[str, ...]
    time_name: str
    labels: pd.DataFrame  # the key columns, with one row for each series
    zone: tzinfo | None
    wall_clock: bool  # the grid follows the zone's clock through daylight saving
    notes: tuple[str, ...] = ()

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
    frame = _flatten(frame)
    time_names = find_time(frame, options)
    frame, remarks = _drop_remarks(frame, time_names[0])
    times = parse_time(frame, time_names, options)
    frame = frame.drop(columns=time_names)

    wanted = info.channels if info else listed(options.channel)
    numbers = NumberReader(frame, options)
    repeats = calendar_columns(frame)
    numeric = [name for name in frame if numbers.is_numeric(name) and name not in repeats]
    roles = find_roles(frame, numeric, _milliseconds(times), options, wanted)
    for key in roles.keys:
        if is_text(frame[key]):
            frame[key] = frame[key].str.strip().str.replace(rf"^'({FORMULA})", r"\1", regex=True)
    series = codes(frame, roles.keys)
    labels = frame[roles.keys].iloc[np.unique(series, return_index=True)[1]].reset_index(drop=True)
    channels, channel, values = _read_channels(frame, roles, numbers, wanted)

    source = series if channel is None else series * len(channels) + channel
    times = localise(times, source, options.timezone)
    time_ms = _milliseconds(times)
    step_ms = _step(source, time_ms, values, options, info)
    wall_clock = False
    if times.dt.tz is not None and step_ms > HOUR_MS:
        wall_ms = _milliseconds(times.dt.tz_localize(None))
        wall_clock = len(np.unique(wall_ms % step_ms)) < len(np.unique(time_ms % step_ms))
        time_ms = wall_ms if wall_clock else time_ms
    keys = ["/".join(map(str, row)) for row in labels.to_numpy(object)] if roles.keys else [name]
    grid = Grid.of(keys, series, time_ms, values, step_ms, channel)

    unused = [name for name in frame if name not in (*roles.keys, roles.tag, *roles.values)]
    unused = [n for n in unused if not re.fullmatch(r"column \d+", n) or (frame[n] != "").any()]
    notes = {
        f"one row a reading, named by {roles.tag!r}": roles.tag,
        f"left out {quoted(unused)}": unused,
        f"{remarks:,} rows of remarks skipped": remarks,
        f"{numbers.coded:,} cells marked missing": numbers.coded,
        f"{numbers.unreadable:,} cells that are not numbers taken as gaps": numbers.unreadable,
        f"{grid.shared:,} readings shared a step, where the nearest was kept": grid.shared,
    }
    time_name = time_names[0] if len(time_names) < 3 or "time" in channels else "time"
    data = Dataset(grid, channels, time_name, labels, times.dt.tz, wall_clock)
    if len(time_names) > 1:
        notes = {f"time built from {quoted(time_names)}": True} | notes
    return replace(data, notes=tuple(note for note, applies in notes.items() if applies))


def index_names(frame: pd.DataFrame) -> list[str]:
    """The names as columns of the index levels that hold times or keys."""
    levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
    if len(levels) == 1 and levels[0].name is None and levels[0].dtype.kind in "iu":
        return []
    return [
        str(level.name or ("time" if level.dtype.kind == "M" else f"level_{i}"))
        for i, level in enumerate(levels)
    ]


def _flatten(frame: pd.DataFrame) -> pd.DataFrame:
    """Plain columns of times, numbers or text, with distinct names, and rows counted from 0."""
    named = [(n, frame.index.get_level_values(i)) for i, n in enumerate(index_names(frame))]
    named = [(name, level) for name, level in named if name not in frame]
    columns, seen = {}, Counter[str]()
    for i, (name, cells) in enumerate([*named, *frame.items()], 1):
        name = str(name) or f"column {i}"
        seen[name] += 1
        column = pd.Series(cells.array, copy=False)
        if column.dtype.kind == "O":
            column = column.infer_objects()
        if column.dtype.kind == "O":
            column = column.astype(pd.StringDtype("pyarrow"))
        elif isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
            column = pd.Series(pd.DatetimeIndex(column))
        columns[name if seen[name] == 1 else f"{name} ({seen[name]})"] = column
    # A table that we filled is read as its measurements: estimates are never learned from.
    for name in [name for name in columns if f"{name}__flag" in columns]:
        columns[name] = columns[name].where(columns[f"{name}__flag"].isin(["measured"]))
    ours = [n for n in columns if _OUR_SUFFIX.search(n) and _OUR_SUFFIX.sub("", n) in columns]
    frame = pd.DataFrame({n: cells for n, cells in columns.items() if n not in ours}, copy=False)
    if frame.empty:
        raise DtsError("it has no data rows")
    return frame


def _drop_remarks(frame: pd.DataFrame, time_name: str) -> tuple[pd.DataFrame, int]:
    """Drop empty rows, totals and repeated headers. A reading with no time stays, to be refused."""
    time = frame[time_name]
    timeless = ~time.str.contains(r"^[^#]*\d", na=False) if is_text(time) else time.isna()
    if not timeless.any():
        return frame, 0
    cells = frame[timeless].astype("string").fillna("").apply(lambda column: column.str.strip())
    blank = (cells == "").all(axis=1)
    worded = (cells[time_name] != "") & ~cells[time_name].str.fullmatch("(?i)na[nt]?|n/a|null|none")
    total = cells.apply(lambda column: column.str.match("(?i)total|sum")).any(axis=1)
    frame = frame.drop(cells.index[blank | worded | total])
    if frame.empty:
        raise DtsError(f"column {time_name!r} holds no times; name another with --time")
    return frame, int((worded | total).sum())


def _read_channels(
    frame: pd.DataFrame, roles: Roles, numbers: NumberReader, wanted: Sequence[str]
) -> tuple[tuple[str, ...], np.ndarray | None, np.ndarray]:
    """The channels' names, each row's channel if the table is narrow, and (row, column) values."""
    tags = frame[roles.tag].astype("string").fillna("").str.strip() if roles.tag else None
    present = list(frame if tags is None else tags.unique())
    channels = tuple(wanted or (roles.values if tags is None else present))
    if absent := [name for name in channels if name not in present]:
        raise DtsError(
            f"it lacks the channels {quoted(absent)} and has {quoted(present)}; "
            "rename them, or train a model on this data"
        )
    if not channels:
        raise DtsError("no column beside the time holds numbers")
    if len(channels) > MAX_CHANNELS:
        raise DtsError(
            f"it has {len(channels):,} channels, but the limit is {MAX_CHANNELS:,}; "
            "choose some with --channel, or name the column of series with --key"
        )
    values = np.empty((len(frame), len(roles.values)))
    for i, name in enumerate(roles.values):
        values[:, i] = column = numbers.read(name)
        if tags is None:
            numbers.refuse_sentinels(name, column)
    if tags is None:
        return channels, None, values
    channel = pd.Index(channels).get_indexer(tags)
    values[channel < 0] = np.nan
    for i, name in enumerate(channels):
        numbers.refuse_sentinels(name, values[channel == i, 0])
    return channels, channel.clip(0), values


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
