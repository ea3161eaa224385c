"""From a file or a DataFrame to series on the grid, with a line on what was inferred."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from dts_stream.config.channels import ChannelConfig
from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted
from dts_stream.formats.files.channels import Measurements
from dts_stream.formats.files.clocks import refuse_skipped_hour, steadier_clock
from dts_stream.formats.files.dates import milliseconds
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.habits import Habit, find_habits
from dts_stream.formats.files.kinds import infer_kinds
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.readings import Source, applying, read_rows
from dts_stream.formats.files.settings import NO_SETTINGS, local_zone, paths_in
from dts_stream.formats.files.step import choose_step, format_step
from dts_stream.formats.files.tables import read_table, table_name
from dts_stream.formats.files.totals import refuse_subtotals
from dts_stream.formats.files.zones import localise
from dts_stream.model.kinds import held
from dts_stream.windows.grid import snap

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

_KINDS = ("angle", "state", "counter")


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
    declared: Mapping[str, ChannelConfig] | None = None,
) -> Dataset:
    """With a model's `info`, the step and the channels are the model's."""
    path, paths = Path(path), paths_in(settings)
    try:
        return read_frame(
            read_table(path, options, paths),
            options,
            info,
            table_name(path),
            settings,
            alone,
            declared,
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
    declared: Mapping[str, ChannelConfig] | None = None,
) -> Dataset:
    """`name` is the key of a table that has no key column. `declared` kinds are not inferred.

    A rule that finds nothing to apply to is an error, unless the table is not `alone`.
    """
    wanted = info.channels if info else list(dict.fromkeys(listed(options.channel)))
    rows = read_rows(frame, options, wanted, settings)
    measured, sensor, channels = rows.measured, rows.sensor, rows.measured.names
    if alone and measured.unmet:
        raise DtsError(next(iter(measured.unmet.values())))
    # For a large file the raw columns are half of the peak, and Arrow keeps what is freed.
    del frame
    pa.default_memory_pool().release_unused()

    timezone = local_zone(options, settings)
    times, model_ms = localise(rows.times, sensor, timezone), info.step_ms if info else None
    step_ms = choose_step(sensor, milliseconds(times), measured.values, options.step, model_ms)
    time_ms, zone, wall_clock = steadier_clock(times, rows.offset_ms, sensor, step_ms, timezone)
    keys = ["/".join(map(str, row)) for row in rows.labels.to_numpy(object)]
    keys = keys if rows.labels.size else [name]
    grid = Grid.of(keys, rows.series, time_ms, measured.values, step_ms, measured.channel)
    if zone is None:
        refuse_skipped_hour(grid)
    if grid.shared:
        refuse_subtotals(measured, sensor, time_ms, options)

    declared = {column.name: column for column in info.columns} if info else declared or {}
    holding = held([declared.get(channel, ChannelConfig()) for channel in channels])
    for index in holding if grid.shared else ():
        _keep_latest(grid, index, measured, time_ms)
    inferred = {} if info else infer_kinds(channels, grid)
    kinds = {channel: kind for channel, kind in inferred.items() if channel not in declared}
    habits = [] if options.habitual == "fill" else find_habits(grid)
    habits = [habit for habit in habits if habit.channel not in holding]
    habitual = list(dict.fromkeys(channels[habit.channel] for habit in habits))
    notes = {
        f"local times, whose offsets are those of {zone}": zone != times.dt.tz,
        **_kind_notes(kinds),
        f"left missing where absent at the same hours by habit: {quoted(habitual)}": habitual,
        f"{grid.shared:,} readings shared a step, where the nearest was kept": grid.shared,
    }
    return Dataset(
        grid=grid,
        channels=channels,
        time_name=rows.time_name,
        labels=rows.labels,
        zone=zone,
        wall_clock=wall_clock,
        kinds=kinds,
        habits=habits,
        source=rows.source,
        unmet=measured.unmet,
        notes=(*rows.notes, *applying(notes)),
    )


def _keep_latest(grid: Grid, channel: int, measured: Measurements, time_ms: np.ndarray) -> None:
    """Of a held channel's reports that share a step, the last is the one that goes on standing."""
    narrow = measured.channel is not None
    values = measured.values[:, 0 if narrow else channel]
    rows = np.flatnonzero(~np.isnan(values) & (measured.channel == channel if narrow else True))
    rows = rows[np.argsort(time_ms[rows], kind="stable")][::-1]
    landed, latest = np.unique(np.asarray(grid.landed)[rows], return_index=True)
    grid.values[landed, channel] = values[rows[latest]]


def _kind_notes(kinds: Mapping[str, ChannelConfig]) -> dict[str, list[str]]:
    names = {kind: [name for name in kinds if kinds[name].kind == kind] for kind in _KINDS}
    return {f"{k}s, unless --kind says otherwise: {quoted(names[k])}": names[k] for k in _KINDS}
