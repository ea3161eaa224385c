"""A table's readings on the grid. Steps without a reading take no memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dts_stream.windows.batch import Series
from dts_stream.windows.grid import keep_apart, phases, snap, winners

# Training gains nothing from a hole that is longer than the model's context.
_STRETCH_HOLE = 256


@dataclass(frozen=True)
class Grid:
    """One row for each step of a series that has a reading, in order of series and step."""

    keys: Sequence[str]
    step_ms: int
    phase_ms: np.ndarray  # (key,) how far a series' own times lie from the epoch's grid
    series: np.ndarray  # (row,) int64, an index into keys
    step: np.ndarray  # (row,) int64
    values: np.ndarray  # (row, channel) float64, NaN where nothing was measured
    shared: int = 0  # rows of the input that brought a value to a step that already had one
    landed: np.ndarray | None = None  # each row of the input's row here; None if they are the same

    @classmethod
    def of(
        cls,
        keys: Sequence[str],
        series: np.ndarray,
        time_ms: np.ndarray,
        values: np.ndarray,
        step_ms: int,
        channel: np.ndarray | None = None,
    ) -> "Grid":
        """Readings in any order. With `channel`, each has one value, which is of that channel."""
        phase_ms = phases(series, time_ms, step_ms)
        step, offset_ms = keep_apart(series, *snap(time_ms - phase_ms[series], step_ms), step_ms)
        cell = series * (np.ptp(step) + 1) + (step - step.min())
        if channel is None and (cell[1:] > cell[:-1]).all():
            return cls(keys, step_ms, phase_ms, series, step, values)
        _, first, row = np.unique(cell, return_index=True, return_inverse=True)
        if channel is None:
            merged = np.empty((len(first), values.shape[1]))
            extra = np.zeros(len(first), np.int64)
            for i, given in enumerate(values.T):
                merged[:, i], beaten = _settle(row, offset_ms, given, len(first))
                extra = np.maximum(extra, beaten)  # a row counts once, for all its channels
        else:
            width = channel.max() + 1
            flat, extra = _settle(
                row * width + channel, offset_ms, values[:, 0], len(first) * width
            )
            merged = flat.reshape(-1, width)
        shared = int(extra.sum())
        return cls(keys, step_ms, phase_ms, series[first], step[first], merged, shared, row)

    @property
    def time_ms(self) -> np.ndarray:
        return self.times(self.series, self.step)

    def times(self, series: np.ndarray, step: np.ndarray) -> np.ndarray:
        return step * self.step_ms + self.phase_ms[series]

    def rows(self, wanted: np.ndarray) -> "Grid":
        return replace(
            self, series=self.series[wanted], step=self.step[wanted], values=self.values[wanted]
        )

    def runs(self, hole: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
        """The first and last row of each series, or of its parts between holes above this size."""
        cut = np.flatnonzero((np.diff(self.series) != 0) | (np.diff(self.step) - 1 > hole))
        return np.r_[0, cut + 1], np.r_[cut, len(self.step) - 1]

    def stretches(self) -> list[Series]:
        """Dense pieces to train on."""
        pieces = []
        for first, last in zip(*self.runs(_STRETCH_HOLE), strict=True):
            values, at = self.values[first : last + 1], self.step[first : last + 1]
            if at[-1] - at[0] >= len(at):
                values, sparse = np.full((at[-1] - at[0] + 1, values.shape[1]), np.nan), values
                values[at - at[0]] = sparse
            pieces.append(Series(self.keys[self.series[first]], int(at[0]), values))
        return pieces

    def take(self, series: np.ndarray, start: np.ndarray, length: int) -> np.ndarray:
        """(batch, length, channel): the steps from each `start`, NaN where there is no reading."""
        cells, origin, width = self._cells
        first, stop = (
            np.searchsorted(cells, series * width + (step - origin).clip(0, width))
            for step in (start, start + length)
        )
        index, holed = first[:, None] + np.arange(length), np.flatnonzero(stop - first < length)
        owner, rows = ranges(first[holed], stop[holed])
        index[holed] = -1
        index[holed[owner], self.step[rows] - start[holed][owner]] = rows
        taken = self.values.take(index, axis=0)
        taken[index < 0] = np.nan
        return taken

    @cached_property
    def _cells(self) -> tuple[np.ndarray, int, int]:
        origin, width = self.step.min(), np.ptp(self.step) + 1
        return self.series * width + (self.step - origin), origin, width


def _settle(
    slot: np.ndarray, offset_ms: np.ndarray, given: np.ndarray, slots: int
) -> tuple[np.ndarray, np.ndarray]:
    """The value kept in each slot, and how many others it beat."""
    rows, kept = np.flatnonzero(~np.isnan(given)), np.full(slots, np.nan)
    kept[slot[rows]] = given[rows]
    count = np.bincount(slot[rows], minlength=slots)
    rivals = rows[count[slot[rows]] > 1]
    best = rivals[winners(slot[rivals], offset_ms[rivals], given[rivals])]
    kept[slot[best]] = given[best]
    return kept, (count - 1).clip(0)


def ranges(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number of every range, end to end, and before it the range that it belongs to."""
    count = stop - start
    owner = np.repeat(np.arange(len(count)), count)
    return owner, np.arange(len(owner)) + (stop - count.cumsum())[owner]
