"""From a file or a DataFrame to series on the grid, with a line on what was inferred."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dts_stream.config.channels import ChannelConfig
from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import NAMELESS, is_text, quoted, spread
from dts_stream.formats.files.channels import Measurements, read_channels
from dts_stream.formats.files.clocks import refuse_skipped_hour, steadier_clock
from dts_stream.formats.files.dates import milliseconds, written_offsets
from dts_stream.formats.files.frames import OUTPUT_SUFFIXES, drop_remarks, flatten, index_names
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.habits import Habit, find_habits
from dts_stream.formats.files.keys import codes
from dts_stream.formats.files.kinds import infer_kinds
from dts_stream.formats.files.numbers import NumberReader
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.roles import Roles, find_roles
from dts_stream.formats.files.settings import (
    NO_SETTINGS,
    paths_in,
    quality_columns,
    renamed,
    with_settings,
)
from dts_stream.formats.files.step import format_step, infer_step, parse_step
from dts_stream.formats.files.tables import read_table, table_name
from dts_stream.formats.files.times import calendar_columns, find_time, parse_time
from dts_stream.formats.files.totals import find_totals, refuse_subtotals
from dts_stream.formats.files.zones import localise
from dts_stream.windows.grid import snap

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

_KINDS = ("angle", "state", "counter")
_GAPS = {
    "sentinel": "cells marked missing",
    "range": "cells outside input.valid taken as gaps",
    "quality": "cells of bad quality taken as gaps",
    "not_a_number": "cells that are not numbers taken as gaps",
    "inexact_integer": "integers too long to keep exactly taken as gaps",
}


class Source(NamedTuple):
    """What was read of the table, once flattened."""

    rows: pd.Index  # by position; `Grid.landed` follows these
    columns: list[str]
    narrow: bool


@dataclass(frozen=True)
class Dataset:
    grid: Grid
    channels: tuple[str, ...]
    time_name: str
    labels: pd.DataFrame  # the key columns, with one row for each series
    zone: tzinfo | None
    wall_clock: bool  # the grid follows the zone's clock through daylight saving
    kinds: Mapping[str, ChannelConfig]  # inferred for the channels that are no gauges, if no model
    habits: Sequence[Habit]
    source: Source
    unmet: Mapping[str, str]  # the names in rules that the table lacks, each with words for that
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
        return snap(milliseconds(pd.Series([moment])) - self.grid.phase_ms, self.grid.step_ms)[0]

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


def read_file(
    path: str | Path,
    options: ReadOptions,
    info: "ModelInfo | None" = None,
    settings: InputConfig = NO_SETTINGS,
    alone: bool = True,
) -> Dataset:
    """With a model's `info`, the step and the channels are the model's."""
    path, paths = Path(path), paths_in(settings)
    try:
        return read_frame(
            read_table(path, options, paths), options, info, table_name(path), settings, alone
        )
    except DtsError as error:
        raise DtsError(f"{path}: {error}") from None


def read_frame(
    frame: pd.DataFrame,
    options: ReadOptions,
    info: "ModelInfo | None" = None,
    name: str = "series",
    settings: InputConfig = NO_SETTINGS,
    alone: bool = True,
) -> Dataset:
    """`name` is the key of a table that has no key column.

    A rule that finds nothing to apply to is an error, unless the table is not `alone`.
    """
    if isinstance(frame.index, pd.DatetimeIndex) and not options.time:
        options = replace(options, time=index_names(frame))
    frame = flatten(frame)
    options, for_messages = with_settings(frame, options, settings)
    time_names = find_time(frame, options)
    frame, remarks = drop_remarks(frame, time_names[0])
    times = parse_time(frame, time_names, options, settings)
    if timeless := len(frame) - len(times):
        frame = frame.loc[times.index]
    offset_ms = None if options.timezone else written_offsets(frame[time_names[-1]])
    frame = renamed(frame.drop(columns=time_names), settings)

    roles, read, unused = _read_columns(frame, milliseconds(times), options, info, settings)
    if alone and read.unmet:
        raise DtsError(next(iter(read.unmet.values())))
    series = codes(frame, roles.keys)
    labels = frame[roles.keys].iloc[np.unique(series, return_index=True)[1]].reset_index(drop=True)
    keys = ["/".join(map(str, row)) for row in labels.to_numpy(object)] if roles.keys else [name]
    channels = read.names
    source = series if read.channel is None else series * len(channels) + read.channel
    totals = find_totals(
        frame[[n for n in frame if n in unused]], times, source, read.values, options
    )
    # For a large file the raw columns are half of the peak, and Arrow keeps what is freed.
    del frame
    pa.default_memory_pool().release_unused()
    if totals.any():
        times, series, source, read = (
            times[~totals],
            series[~totals],
            source[~totals],
            read.rows(~totals),
        )
        offset_ms = None if offset_ms is None else offset_ms[~totals]

    times = localise(times, source, options.timezone)
    step_ms = _step(source, milliseconds(times), read.values, options, info)
    time_ms, zone, wall_clock = steadier_clock(times, offset_ms, source, step_ms, options.timezone)
    grid = Grid.of(keys, series, time_ms, read.values, step_ms, read.channel)
    if zone is None:
        refuse_skipped_hour(grid)
    if grid.shared:
        refuse_subtotals(read, source, time_ms, options)

    kinds = {} if info else infer_kinds(channels, grid)
    habits = [] if options.habitual == "fill" else find_habits(grid)
    habitual = list(dict.fromkeys(channels[habit.channel] for habit in habits))
    notes = {
        f"time built from {quoted(time_names)}": len(time_names) > 1,
        f"local times, whose offsets are those of {zone}": zone != times.dt.tz,
        f"one row a reading, named by {roles.tag!r}": roles.tag,
        **_kind_notes(kinds),
        f"left missing where absent at the same hours by habit: {quoted(habitual)}": habitual,
        f"left out {quoted(unused)}": unused,
        f"no column for {', '.join(for_messages)}, so that applies to messages only": for_messages,
        f"{remarks:,} rows of remarks skipped": remarks,
        f"{totals.sum():,} rows that total others skipped": totals.any(),
        f"{timeless:,} rows with an impossible time skipped": timeless,
        **{f"{read.gaps[why]:,} {words}": read.gaps[why] for why, words in _GAPS.items()},
        f"{grid.shared:,} readings shared a step, where the nearest was kept": grid.shared,
    }
    said = tuple(note for note, applies in notes.items() if applies)
    nameless = len(time_names) > 2 or re.fullmatch(NAMELESS, time_names[0])
    time_name = "time" if nameless and "time" not in channels else time_names[0]
    _refuse_clash([time_name, *roles.keys], channels)
    source_of = Source(times.index, [*time_names, *roles.read], roles.tag is not None)
    return Dataset(
        grid,
        channels,
        time_name,
        labels,
        zone,
        wall_clock,
        kinds,
        habits,
        source_of,
        read.unmet,
        said,
    )


def _read_columns(
    frame: pd.DataFrame,
    time_ms: np.ndarray,
    options: ReadOptions,
    info: "ModelInfo | None",
    settings: InputConfig,
) -> tuple[Roles, Measurements, list[str]]:
    """The roles of the columns beside the time, the channels' values, and what is left out."""
    wanted = info.channels if info else list(dict.fromkeys(listed(options.channel)))
    numbers, named = NumberReader(frame, options), [*wanted, *listed(options.key), options.tag]
    quality = quality_columns(frame, settings)
    aside = [name for name in {*calendar_columns(frame), *quality} if name not in named]
    numeric = [name for name in frame if name not in aside and numbers.is_numeric(name)]
    roles = find_roles(frame.drop(columns=aside), numeric, time_ms, options, wanted)
    unused = [name for name in frame if name not in (*roles.read, *quality)]
    unused = [n for n in unused if not re.fullmatch(NAMELESS, n) or len(spread(frame[n]))]
    for name in unused if not (wanted or roles.tag) else ():
        if is_text(frame[name]) and name not in aside:
            numbers.refuse_mixed_units(frame[name], name)
    read = read_channels(frame, roles, numbers, wanted, options, settings)
    return roles, read, unused + read.other_tags


def _kind_notes(kinds: Mapping[str, ChannelConfig]) -> dict[str, list[str]]:
    names = {kind: [name for name in kinds if kinds[name].kind == kind] for kind in _KINDS}
    return {f"{k}s, unless --kind says otherwise: {quoted(names[k])}": names[k] for k in _KINDS}


def _refuse_clash(labels: list[str], channels: Sequence[str]) -> None:
    names = pd.Index(labels + [c + suffix for c in channels for suffix in ("", *OUTPUT_SUFFIXES)])
    if names.has_duplicates:
        raise DtsError(
            f"the output would have two columns {names[names.duplicated()][0]!r}; rename one"
        )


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
