"""Where the gaps are, and the straight lines across them. Arrays are (batch, time, channel)."""

import numpy as np


def previous_measured(observed: np.ndarray) -> np.ndarray:
    """The time index of the newest measurement at or before each cell, or -1."""
    time = np.arange(observed.shape[1], dtype=np.int32)[:, None]
    return np.maximum.accumulate(np.where(observed, time, np.int32(-1)), axis=1)


def next_measured(observed: np.ndarray) -> np.ndarray:
    """The time index of the oldest measurement at or after each cell, or the length."""
    return observed.shape[1] - 1 - previous_measured(observed[:, ::-1])[:, ::-1]


def measured_within(observed: np.ndarray, steps: int) -> np.ndarray:
    """Whether each cell, or one at most so many steps before it, is measured."""
    found, covered = observed.copy(), 0
    while covered < steps:
        shift = min(covered + 1, steps - covered)
        found[:, shift:] = found[:, shift:] | found[:, :-shift]
        covered += shift
    return found


def gap_ends(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The measurements before and after each cell, and how far along it lies, from 0 to 1.

    Where one end does not exist, the other stands in for it.
    """
    observed, length = ~np.isnan(values), values.shape[1]
    before, after = previous_measured(observed), next_measured(observed)
    before = np.where(before < 0, np.minimum(after, length - 1), before)
    after = np.where(after == length, before, after)
    along = (np.arange(length)[:, None] - before) / np.maximum(after - before, 1)
    left, right = (np.take_along_axis(values, index, axis=1) for index in (before, after))
    return left, right, along.clip(0, 1)


def straight_line(values: np.ndarray) -> np.ndarray:
    """Linear interpolation, level past either end. A channel with no measurement stays NaN."""
    left, right, along = gap_ends(values)
    return np.where(left == right, left, left * (1 - along) + right * along)
