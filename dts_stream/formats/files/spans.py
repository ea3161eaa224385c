"""Spans cut from a grid. They hold what the network sees, and read further only for a long gap."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from dts_stream.config.windows import WindowConfig
from dts_stream.formats.files.grid import Grid
from dts_stream.model import kinds
from dts_stream.model.folder import ModelInfo
from dts_stream.windows.batch import Layout, Spans

_KEPT_SERIES = 64  # whose measured steps are kept: each thread's windows come in order of series


class Cutter:
    """One grid, for one model and its settings. Threads may share it."""

    def __init__(self, grid: Grid, info: ModelInfo, config: WindowConfig) -> None:
        config.check_channels(info.channels)
        self.grid, self.max_gaps = grid, config.max_gaps(info.channels, info.step_ms)
        self._held = kinds.held(info.columns)
        first, last = grid.runs()
        self.longest = int((grid.step[last] - grid.step[first]).max()) + 1
        self._measured = lru_cache(_KEPT_SERIES)(lambda _: dict[int, np.ndarray]())

    def spans(self, layout: Layout, series: np.ndarray, start: np.ndarray) -> "GridSpans":
        first = start - layout.context
        values = self.grid.take(series, first, layout.span)
        before = np.full((len(start), values.shape[2]), np.nan)
        for one in np.unique(series).tolist() if self._held else ():
            rows, own = np.flatnonzero(series == one), self.rows(one)
            for channel in self._held:
                reported = self.measured(one, channel)
                earlier = np.searchsorted(reported, first[rows])
                last = np.searchsorted(self.grid.step[own], reported[earlier[earlier > 0] - 1])
                before[rows[earlier > 0], channel] = self.grid.values[own][last, channel]
        return GridSpans(layout, start, values, before, cutter=self, series=series)

    def rows(self, series: int) -> slice:
        return slice(*np.searchsorted(self.grid.series, [series, series + 1]))

    def measured(self, series: int, channel: int) -> np.ndarray:
        """The steps of a series at which a channel has a measurement."""
        if channel not in (kept := self._measured(series)):
            rows = self.rows(series)
            seen = ~np.isnan(self.grid.values[rows, channel])
            kept[channel] = self.grid.step[rows][seen]
        return kept[channel]


@dataclass(frozen=True)
class GridSpans(Spans):
    cutter: Cutter = field(kw_only=True)
    series: np.ndarray = field(kw_only=True)  # (batch,)

    def measured(self, row: int, channel: int) -> np.ndarray:
        return self.cutter.measured(int(self.series[row]), channel)

    def end(self, row: int) -> int:
        last = self.cutter.grid.step[self.cutter.rows(self.series[row])][-1]
        return max(int(last) + 1, int(self.start[row]) + self.layout.window)

    def take(self, row: int, first: int, stop: int) -> np.ndarray:
        return self.cutter.grid.take(self.series[[row]], np.array([first]), stop - first)[0]

    def identity(self, row: int, first: int, stop: int) -> Hashable:
        return int(self.series[row])
