"""The readings that one series still needs, folded onto the grid.

A new reading is only appended to a log, as one row of bytes. The log is folded in when a window
is due, so that NumPy is called once a window and not once a reading.
"""

import operator
from bisect import bisect_left
from typing import NamedTuple

import msgspec
import numpy as np

from dts_stream.windows.grid import winners
from dts_stream.windows.readings import Readings

# The int64 columns of a log row, before the bits of its values.
_STEP, _DIGEST, _OFFSET, _MARK, _VALUES = range(5)
_SEEN_BYTES = 16


class Rows(NamedTuple):
    """One row for each step that has a reading, in order of time."""

    step: np.ndarray  # (row,) int64
    readings: np.ndarray  # (row,) int32, the number of distinct readings
    mark: np.ndarray  # (row,) int64, the lowest of their marks
    offset: np.ndarray  # (row, channel) int32, in ms, of the reading that won each cell
    values: np.ndarray  # (row, channel) float64


class Store(msgspec.Struct, array_like=True, gc=False):
    """The columns of `Rows` as bytes, and the digests of the readings that may yet be repeated."""

    step: bytes = b""
    readings: bytes = b""
    mark: bytes = b""
    offset: bytes = b""  # of the last rows only: those that can still get a reading
    values: bytes = b""
    seen: bytes = b""  # (reading, 2) int64: step and digest

    @property
    def open_readings(self) -> int:
        return len(self.seen) // _SEEN_BYTES

    def fold(self, log: bytearray, channels: int) -> tuple[Rows, np.ndarray]:
        """The rows and digests with the log's readings added. An exact repeat adds nothing."""
        rows = Rows(
            np.frombuffer(self.step, np.int64),
            np.frombuffer(self.readings, np.int32),
            np.frombuffer(self.mark, np.int64),
            np.frombuffer(self.offset.rjust(len(self.values) // 2, b"\0"), np.int32).reshape(
                -1, channels
            ),
            np.frombuffer(self.values, np.float64).reshape(-1, channels),
        )
        seen = np.frombuffer(self.seen, np.int64).reshape(-1, 2)
        if not log:
            return rows, seen
        new = np.frombuffer(log, np.int64).reshape(-1, _VALUES + channels)
        steps = rows.step[-1:].tolist() + new[:, _STEP].tolist()
        if all(map(operator.lt, steps, steps[1:])):
            rows = _join(rows, _as_rows(new))
        else:
            first = np.unique(np.concatenate([seen[:, 1], new[:, _DIGEST]]), return_index=True)[1]
            new = new[first[first >= len(seen)] - len(seen)]
            if len(new):
                cut = rows.step.searchsorted(new[:, _STEP].min())
                tail = _join(Rows(*(column[cut:] for column in rows)), _as_rows(new))
                rows = _join(Rows(*(column[:cut] for column in rows)), _one_per_step(tail))
        return rows, np.concatenate([seen, new[:, :_OFFSET]])

    @classmethod
    def of(cls, rows: Rows, seen: np.ndarray, first_row: int, first_open_step: int) -> "Store":
        return cls(
            rows.step[first_row:].tobytes(),
            rows.readings[first_row:].tobytes(),
            rows.mark[first_row:].tobytes(),
            rows.offset[bisect_left(rows.step.data, first_open_step, first_row) :].tobytes(),
            rows.values[first_row:].tobytes(),
            seen.compress(seen[:, 0] >= first_open_step, 0).tobytes(),
        )


def log_width(channels: int) -> int:
    return 8 * (_VALUES + channels)


def log_rows(readings: Readings, step: np.ndarray, offset_ms: np.ndarray) -> bytes:
    """The readings as log rows, end to end."""
    # One bit pattern for each of NaN and zero, so that equal readings have equal digests.
    bits = np.where(np.isnan(readings.values), np.nan, readings.values + 0.0).view(np.int64)
    words = np.column_stack([readings.time_ms, bits]).view(np.uint64)
    place = _mix(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    digest = _mix(words ^ place).sum(axis=1).view(np.int64)
    return np.column_stack([step, digest, offset_ms, readings.mark, bits]).tobytes()


def _mix(word: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


def _as_rows(log: np.ndarray) -> Rows:
    values = log[:, _VALUES:].view(np.float64)
    offset = log[:, _OFFSET, None].astype(np.int32).repeat(values.shape[1], axis=1)
    return Rows(log[:, _STEP], np.ones(len(log), np.int32), log[:, _MARK], offset, values)


def _join(first: Rows, second: Rows) -> Rows:
    return Rows(*map(np.concatenate, zip(first, second, strict=True)))


def _one_per_step(rows: Rows) -> Rows:
    step, row = np.unique(rows.step, return_inverse=True)
    shape = len(step), rows.values.shape[1]
    mark = np.full(len(step), np.iinfo(np.int64).max)
    np.minimum.at(mark, row, rows.mark)
    observed = ~np.isnan(rows.values)
    source, channel = observed.nonzero()
    cell = row[source] * shape[1] + channel
    offsets, numbers = rows.offset[observed], rows.values[observed]
    won = winners(cell, offsets, numbers)
    offset, values = np.zeros(shape, np.int32), np.full(shape, np.nan)
    offset.flat[cell[won]], values.flat[cell[won]] = offsets[won], numbers[won]
    return Rows(step, np.bincount(row, rows.readings).astype(np.int32), mark, offset, values)
