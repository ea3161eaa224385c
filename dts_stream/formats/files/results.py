"""Fill and forecast a grid in chunks of bounded size, and lay the results out as tables."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from dts_stream.config.windows import MAX_STEPS, WindowConfig
from dts_stream.drawing import draw_spans
from dts_stream.errors import DtsError
from dts_stream.filling import FLAG_NAMES, Filled, Flag, fill_spans, forecast_after, layout_for
from dts_stream.formats.files.dataset import Dataset
from dts_stream.formats.files.grid import Grid, ranges
from dts_stream.formats.files.habits import absent
from dts_stream.formats.files.spans import Cutter, GridSpans
from dts_stream.model.estimate import PART_NAMES, Estimate
from dts_stream.model.folder import ModelInfo
from dts_stream.model.span import SPAN
from dts_stream.model.view import View
from dts_stream.windows.batch import Layout

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

Progress = Callable[[float], None]
_CHUNK_CELLS = 4_000_000
# Empty steps are written out up to the lower of these, plus ten for each row that was read.
MAX_EMPTY_STEPS, MAX_EMPTY_CELLS = 1_000_000, 2_000_000


class Extents(NamedTuple):
    """Runs of steps, each of one series: from `first` up to but not including `stop`."""

    series: np.ndarray
    first: np.ndarray
    stop: np.ndarray


class Rows(NamedTuple):
    """Consecutive rows of a result."""

    series: np.ndarray  # (row,), as is step
    step: np.ndarray
    value: np.ndarray  # (row, channel), as are lo, hi, flags and suspect
    lo: np.ndarray
    hi: np.ndarray
    flags: np.ndarray | None
    suspect: np.ndarray | None
    parts: np.ndarray | None  # (row, channel, 3)


def fill_rows(
    model: "Imputer",
    grid: Grid,
    extents: Extents,
    config: WindowConfig,
    parts: bool = False,
    progress: Progress | None = None,
) -> Iterator[Rows]:
    """Every step of the extents, through the windows that a stream has."""
    cutter, layout = Cutter(grid, model.info, config), layout_for(config, model.info)
    windows = _Windows(cutter, layout.near(model.info.context), extents)

    def work(chunk: slice) -> tuple[Rows, float]:
        spans, step, inside = windows.cut(chunk)
        filled = fill_spans(model, spans, cutter.max_gaps, parts)
        rows = _rows(spans.series, step, inside, filled.estimate, filled)
        return rows, chunk.stop / len(windows)

    for rows, done in model.share(work, len(windows), _CHUNK_CELLS // windows.cells_each):
        yield rows
        if progress:
            progress(done)


def find_suspects(info: ModelInfo, grid: Grid, config: WindowConfig) -> np.ndarray:
    """(row, channel): the measurements that a fill marks, with no run of the network."""
    layout, (first, last) = layout_for(config, info).near(info.context), grid.runs(0)
    extents, found = Extents(grid.series[first], grid.step[first], grid.step[last] + 1), []
    windows = _Windows(Cutter(grid, info, config), layout, extents)
    for spans, _, inside in map(windows.cut, _chunks(len(windows), windows.cells_each, None)):
        view = View.of(spans.values, slice(0, layout.span), info.columns, spans.before)
        found.append(view.suspect(layout.own)[inside])
    return np.concatenate(found)


def forecast_rows(
    model: "Imputer",
    grid: Grid,
    series: np.ndarray,
    start: np.ndarray,
    horizon: int,
    config: WindowConfig,
    progress: Progress | None = None,
) -> Iterator[Rows]:
    """`horizon` steps from each `start`, knowing only what came before it."""
    if not 1 <= horizon <= MAX_STEPS:
        raise DtsError(f"horizon is {horizon}, but must be from 1 to {MAX_STEPS} steps")
    cutter = Cutter(grid, model.info, config)
    # As much as a stream's forecast sees, unless that is more than any series has.
    context = min(layout_for(config, model.info).due, max(cutter.longest, SPAN))
    for chunk in _chunks(len(start), (context + horizon) * grid.values.shape[1], progress):
        past = cutter.spans(Layout(context, 0, 0), series[chunk], start[chunk])
        ahead = forecast_after(
            model, past.values, past.start, horizon, cutter.max_gaps, before=past.before
        )
        step = start[chunk, None] + np.arange(horizon)
        yield _rows(series[chunk], step, np.ones(step.shape, bool), ahead.estimate)


def fill_tables(
    model: "Imputer",
    data: Dataset,
    config: WindowConfig,
    parts: bool = False,
    progress: Progress | None = None,
) -> Iterator[pa.Table]:
    """Every step from each series' first row to its last."""
    extents = _extents(data.grid, max(config.max_gaps(data.channels, data.grid.step_ms)))
    filled = fill_rows(model, data.grid, extents, config, parts, progress)
    return (table(data, rows) for rows in filled)


def forecast_tables(
    model: "Imputer",
    data: Dataset,
    horizon: int,
    config: WindowConfig,
    progress: Progress | None = None,
) -> Iterator[pa.Table]:
    grid, last = data.grid, data.grid.runs()[1]
    ahead = forecast_rows(
        model, grid, grid.series[last], grid.step[last] + 1, horizon, config, progress
    )
    return (table(data, rows) for rows in ahead)


def path_tables(
    model: "Imputer", data: Dataset, start: np.ndarray, steps: int, count: int, config: WindowConfig
) -> Iterator[pa.Table]:
    """Joint draws of `steps` steps from each series' `start`; NaN where a fill is `missing`."""
    if not (1 <= steps <= MAX_STEPS and count >= 1):
        raise DtsError(f"steps must be from 1 to {MAX_STEPS}, and count at least 1")
    layout = replace(layout_for(config, model.info).near(model.info.context), window=steps)
    cutter, every = Cutter(data.grid, model.info, config), np.arange(len(start))
    for chunk in _chunks(len(start), count * layout.span * len(data.channels), None):
        spans = cutter.spans(layout, every[chunk], start[chunk])
        drawn = draw_spans(model, spans, cutter.max_gaps, count)
        at, path, offset = np.indices(drawn.shape[:3]).reshape(3, -1)
        series, step = every[chunk][at], start[chunk][at] + offset
        drawn = np.where(
            absent(data.habits, data.grid, series, step), np.nan, drawn.reshape(len(at), -1)
        )
        columns, channels = _label_columns(data, series, step), map(_numbers, drawn.T)
        yield pa.table([*columns.values(), path, *channels], [*columns, "path", *data.channels])


def _label_columns(data: Dataset, series: np.ndarray, step: np.ndarray) -> dict[str, pa.Array]:
    """The time and the keys, under the input's names."""
    whole = data.grid.step_ms % 1000 == 0 and not (data.grid.phase_ms % 1000).any()
    times = data.times(series, step).as_unit("s" if whole else "ms")
    columns = {data.time_name: pa.array(times.asi8, pa.timestamp(times.unit, times.tz))}
    return columns | {name: pa.array(keys).take(series) for name, keys in data.labels.items()}


def table(data: Dataset, rows: Rows) -> pa.Table:
    if data.habits:
        _blank(rows, absent(data.habits, data.grid, rows.series, rows.step))
    columns = _label_columns(data, rows.series, rows.step)
    for i, name in enumerate(data.channels):
        columns[name] = _numbers(rows.value[:, i])
        if rows.flags is not None:
            flags = rows.flags[:, i].astype(np.int8)
            columns[f"{name}__flag"] = pa.DictionaryArray.from_arrays(flags, list(FLAG_NAMES))
        columns[f"{name}__lo"], columns[f"{name}__hi"] = (
            _numbers(rows.lo[:, i]),
            _numbers(rows.hi[:, i]),
        )
        if rows.suspect is not None:
            columns[f"{name}__suspect"] = pa.array(rows.suspect[:, i])
        if rows.parts is not None:
            for j, part in enumerate(PART_NAMES):
                columns[f"{name}__{part}"] = _numbers(rows.parts[:, i, j])
    return pa.table(columns)


def _blank(rows: Rows, cells: np.ndarray) -> None:
    for numbers in (rows.value, rows.lo, rows.hi, rows.parts):
        if numbers is not None:
            numbers[cells] = np.nan
    if rows.flags is not None:
        rows.flags[cells] = Flag.MISSING


def _numbers(values: np.ndarray) -> pa.Array:
    return pa.array(np.ascontiguousarray(values), from_pandas=True)


def _extents(grid: Grid, max_gap: int) -> Extents:
    first, last = grid.runs()
    stop = grid.step[last] + 1
    empty = (stop - grid.step[first]).sum() - len(grid.step)
    if empty > min(MAX_EMPTY_STEPS, MAX_EMPTY_CELLS / grid.values.shape[1]) + 10 * len(grid.step):
        widest = np.where(np.diff(grid.series) == 0, np.diff(grid.step), 0).argmax()
        log.warning(
            "%s steps have no reading, so rows that would be wholly missing are left out; "
            "check the times from %s to %s UTC",
            f"{empty:,}",
            *grid.time_ms[widest : widest + 2].astype("datetime64[ms]"),
        )
        ends, (first, last) = last, grid.runs(max_gap)
        stop = grid.step[last] + 1 + np.where(np.isin(last, ends), 0, max_gap)
    return Extents(grid.series[first], grid.step[first], stop)


class _Windows:
    """Those that cover some extents."""

    def __init__(self, cutter: Cutter, layout: Layout, extents: Extents) -> None:
        self._cutter, self._layout, self._extents = cutter, layout, extents
        self.cells_each, size = layout.span * cutter.grid.values.shape[1], layout.window
        self._run, self._number = ranges(extents.first // size, (extents.stop - 1) // size + 1)

    def __len__(self) -> int:
        return len(self._run)

    def cut(self, chunk: slice) -> tuple[GridSpans, np.ndarray, np.ndarray]:
        """Their spans, their steps, and which of those are in the extents."""
        (series, first, stop), layout = self._extents, self._layout
        at, start = self._run[chunk], self._number[chunk] * layout.window
        step = start[:, None] + np.arange(layout.window)
        inside = (step >= first[at, None]) & (step < stop[at, None])
        return self._cutter.spans(layout, series[at], start), step, inside


def _chunks(count: int, cells_each: int, progress: Progress | None) -> Iterator[slice]:
    size = max(_CHUNK_CELLS // cells_each, 1)
    for first in range(0, count, size):
        yield slice(first, first + size)
        if progress:
            progress(min(first + size, count) / count)


def _rows(
    series: np.ndarray,
    step: np.ndarray,
    inside: np.ndarray,
    estimate: Estimate,
    filled: Filled | None = None,
) -> Rows:
    return Rows(
        series.repeat(inside.sum(axis=1)),
        step[inside],
        estimate.value[inside],
        estimate.lo[inside],
        estimate.hi[inside],
        filled.flags[inside] if filled else None,
        filled.suspect[inside] if filled else None,
        None if estimate.parts is None else estimate.parts[inside],
    )
