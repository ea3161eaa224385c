"""Readings onto the grid: the rules that files and streams share."""

import numpy as np


def snap(time_ms: np.ndarray, step_ms: int) -> tuple[np.ndarray, np.ndarray]:
    """Each time's nearest step, and its signed distance from that step in ms. Halfway goes down."""
    step = (time_ms + (step_ms - 1) // 2) // step_ms
    return step, time_ms - step * step_ms


def winners(cell: np.ndarray, offset_ms: np.ndarray, value: np.ndarray) -> np.ndarray:
    """The index of the one reading kept in each cell, whatever order they came in.

    The reading nearest the step's time wins; then the later one; then the larger value.
    """
    order = np.lexsort((-value, -offset_ms, np.abs(offset_ms), cell))
    first = np.ones(len(order), bool)
    first[1:] = cell[order[1:]] != cell[order[:-1]]
    return order[first]
