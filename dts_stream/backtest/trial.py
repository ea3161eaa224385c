"""The backtest: hide measured values in the later part of a table, and estimate them again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import pandas as pd

from dts_stream.backtest import patterns
from dts_stream.backtest.baselines import simple_fills
from dts_stream.config.windows import MAX_STEPS, WindowConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.grid import Grid, ranges
from dts_stream.formats.files.results import (
    Extents,
    Progress,
    Rows,
    fill_rows,
    find_suspects,
    forecast_rows,
)
from dts_stream.windows.gaps import next_measured, previous_measured

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

TRAIN_SHARE = 0.7
MIN_ROWS = 200
_HIDDEN_SHARE = 0.15
_BLOCK_STEPS = 512
_FEWEST_LONG = 6  # a long gap is tested if the later rows of a series are so many times as long
# Enough for steady figures, so a huge file takes no longer to test than this.
_MOST_STEPS, _MOST_BLOCKS, _MOST_ORIGINS = 16_384, 512, 256


@dataclass(frozen=True)
class Trial:
    """Three tables have a row for each value tested: its `channel` and `truth`, each method's
    estimate, and the model's interval from `lo` to `hi`.
    """

    fills: pd.DataFrame  # also the `pattern`, and the length of the `gap`
    long_fills: pd.DataFrame  # likewise, with `max_gap` raised; empty if the series are too short
    forecasts: pd.DataFrame  # also how many steps `ahead`
    example: Rows  # the longest block, with outages cut in and filled, and with its parts
    example_truth: np.ndarray
    suspects: (
        pd.DataFrame
    )  # by channel, of the whole table: its `values`, and how many are `suspect`


def later_rows(grid: Grid) -> np.ndarray:
    """Which rows are tested. All others come before them in time, and may be trained on."""
    time_ms = grid.time_ms
    later = time_ms > np.quantile(time_ms, TRAIN_SHARE, method="lower")
    if len(later) < MIN_ROWS or not later.any():
        raise DtsError(f"a backtest needs {MIN_ROWS} rows or more, at different times")
    return later


def run_trial(
    model: "Imputer", grid: Grid, config: WindowConfig, seed: int, progress: Progress
) -> Trial:
    rng, later = np.random.default_rng(seed), later_rows(grid)
    # A suspect is no truth to test against, and would spoil the simple methods' estimates.
    suspect = find_suspects(model.info, grid, config)
    suspects = pd.DataFrame(
        {"values": (~np.isnan(grid.values)).sum(axis=0), "suspect": suspect.sum(axis=0)},
        pd.Index(model.info.channels, name="channel"),
    )
    if suspect.any():
        grid = replace(grid, values=np.where(suspect, np.nan, grid.values))
    blocks = _blocks(grid.rows(later), rng)
    cuts: dict[str, Callable] = {
        "scatter": patterns.scatter,
        "outages": patterns.outages,
        "blackouts": patterns.blackouts,
    }
    if len(own := _gap_lengths(grid, _limits(model, config))):
        cuts["own gaps"] = partial(patterns.outages, lengths=own)
    fills = []
    for done, (name, cut) in enumerate(cuts.items(), 1):
        gappy = _hide(grid, later, cut, rng)
        fills.append(_fills(model, grid, gappy, blocks, config).assign(pattern=name))
        if name == "outages":
            longest = Extents(*(part[[(blocks.stop - blocks.first).argmax()]] for part in blocks))
            example = _joined(fill_rows(model, gappy, longest, config, parts=True))
        progress(done / (len(cuts) + 1))
    tested = pd.concat(fills, ignore_index=True)
    if tested.empty:
        raise DtsError("the later rows have too few measurements in a row to test on")
    truth = grid.take(example.series, example.step, 1)[:, 0]
    forecasts, long = _forecasts(model, grid, blocks, config, rng), [tested[:0]]
    first, last = grid.rows(later).runs()
    lengths = patterns.LONG_STEPS[(last - first).max() >= patterns.LONG_STEPS * _FEWEST_LONG]
    raised = msgspec.structs.replace(config, max_gap=2 * int(lengths.max(initial=0)))
    for name in ("outages", "blackouts") if len(lengths) else ():
        gappy = _hide(grid, later, partial(cuts[name], lengths=lengths), rng)
        long.append(_fills(model, grid, gappy, blocks, raised).assign(pattern=f"long {name}"))
    return Trial(tested, pd.concat(long, ignore_index=True), forecasts, example, truth, suspects)


def _hide(grid: Grid, later: np.ndarray, cut: Callable, rng: np.random.Generator) -> Grid:
    hidden = np.zeros(grid.values.shape, bool)
    hidden[later] = cut(rng, hidden[later].shape, _HIDDEN_SHARE)
    return replace(grid, values=np.where(hidden, np.nan, grid.values))


def _limits(model: "Imputer", config: WindowConfig) -> np.ndarray:
    """The longest gap to test in each channel."""
    return np.minimum(config.max_gaps(model.info.channels, model.info.step_ms), MAX_STEPS)


def _blocks(later: Grid, rng: np.random.Generator) -> Extents:
    """The later part in blocks, or a random choice of them if it is large."""
    first, last = later.runs(_BLOCK_STEPS)
    begin, end = later.step[first], later.step[last] + 1
    run, number = ranges(np.zeros_like(begin), (end - begin - 1) // _BLOCK_STEPS + 1)
    start = begin[run] + number * _BLOCK_STEPS
    stop = np.minimum(start + _BLOCK_STEPS, end[run])
    order = rng.permutation(len(run))[:_MOST_BLOCKS]
    chosen = np.sort(order[(stop - start)[order].cumsum() <= _MOST_STEPS])
    return Extents(later.series[first][run][chosen], start[chosen], stop[chosen])


def _gap_lengths(grid: Grid, limits: np.ndarray) -> np.ndarray:
    """The lengths of the table's own gaps that would be filled, if it has some."""
    lengths = []
    for column, max_gap in zip(grid.values.T, limits, strict=True):
        rows = ~np.isnan(column)
        gaps = (np.diff(grid.step[rows]) - 1)[np.diff(grid.series[rows]) == 0]
        lengths.append(gaps[(gaps > 0) & (gaps <= max_gap)])
    return np.concatenate(lengths)


def _fills(
    model: "Imputer", grid: Grid, gappy: Grid, blocks: Extents, config: WindowConfig
) -> pd.DataFrame:
    filled = _joined(fill_rows(model, gappy, blocks, config))
    series, start, length = blocks.series, blocks.first, (blocks.stop - blocks.first).max()
    inside = np.arange(length) < (blocks.stop - start)[:, None]
    margin = int(_limits(model, config).max())
    observed = ~np.isnan(gappy.take(series, start - margin, length + 2 * margin))
    before, after = (
        end(observed)[:, margin : margin + length] for end in (previous_measured, next_measured)
    )
    # A gap with no far end has no straight line across it, so testing there would flatter us.
    truth = np.where(after < observed.shape[1], grid.take(series, start, length), np.nan)
    columns = {"truth": truth, "gap": after - before - 1}
    columns |= simple_fills(gappy, series, start, length, gap=margin)
    return _tested(filled, {name: cells[inside] for name, cells in columns.items()})


def _forecasts(
    model: "Imputer", grid: Grid, blocks: Extents, config: WindowConfig, rng: np.random.Generator
) -> pd.DataFrame:
    horizon = config.horizon or WindowConfig().horizon
    block, step = ranges(blocks.first, blocks.stop)
    chosen = rng.permutation(len(step))[:_MOST_ORIGINS]
    series, start = blocks.series[block[chosen]], step[chosen]
    forecast = _joined(forecast_rows(model, grid, series, start, horizon, config))
    truth = grid.take(series, start, horizon)
    columns = {"truth": truth, "ahead": np.indices(truth.shape)[1] + 1}
    columns |= simple_fills(grid, series, start, horizon, forecast=True)
    return _tested(forecast, {name: np.concatenate(cells) for name, cells in columns.items()})


def _tested(rows: Rows, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """The cells that have an estimate, a measurement to check it against, and a simple rival."""
    tested = ~np.isnan(rows.lo) & ~np.isnan(columns["truth"]) & ~np.isnan(columns["last"])
    columns = columns | {"model": rows.value, "lo": rows.lo, "hi": rows.hi}
    table = pd.DataFrame({name: cells[tested] for name, cells in columns.items()})
    return table.assign(channel=tested.nonzero()[1])


def _joined(chunks: Iterable[Rows]) -> Rows:
    fields = zip(*chunks, strict=True)
    return Rows._make(None if field[0] is None else np.concatenate(field) for field in fields)
