"""Where the gaps are, and the straight lines across them. Arrays are (batch, time, channel)."""

import numpy as np

LONG = 48  # steps: the network fills no longer gap, and the default `max_gap` asks for none
AFTER = 16  # steps from a long gap's far end on, that its estimate depends on


def lead_in(max_gap: int) -> int:
    """The most steps before a long gap that its estimate depends on."""
    # 104 is what the network's context has left. Beyond 16,384 there is little more to learn.
    return 104 if max_gap <= LONG else min(max(2 * max_gap, 512), 16_384)


def previous_measured(observed: np.ndarray) -> np.ndarray:
    """The time index of the newest measurement at or before each cell, or -1."""
    time = np.arange(observed.shape[1], dtype=np.int32)[:, None]
    return np.maximum.accumulate(np.where(observed, time, np.int32(-1)), axis=1)


def next_measured(observed: np.ndarray) -> np.ndarray:
    """The time index of the oldest measurement at or after each cell, or the length."""
    return observed.shape[1] - 1 - previous_measured(observed[:, ::-1])[:, ::-1]


def measured_within(observed: np.ndarray, limit: int | np.ndarray) -> np.ndarray:
    """Whether each cell, or one at most so many steps before it, is measured.

    The limit may be each channel's own.
    """
    if np.ptp(limit):
        before = previous_measured(observed)
        return (before >= 0) & (np.arange(observed.shape[1])[:, None] - before <= limit)
    steps = min(int(np.max(limit)), observed.shape[1])
    found, covered = observed.copy(), 0
    while covered < steps:
        shift = min(covered + 1, steps - covered)
        found[:, shift:] = found[:, shift:] | found[:, :-shift]
        covered += shift
    return found


def gap_lengths(values: np.ndarray) -> np.ndarray:
    """The length of the gap that each cell lies in: 0 if measured, and endless at either edge."""
    observed = ~np.isnan(values)
    before, after = previous_measured(observed), next_measured(observed)
    return np.where((before < 0) | (after == values.shape[1]), np.inf, (after - before - 1).clip(0))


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
