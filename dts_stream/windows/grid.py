"""Readings onto the grid: the rules that files and streams share."""

from typing import Any, TypeVar

import numpy as np

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
ROUND_MS = (DAY_MS, HOUR_MS, 300_000, 60_000, 5000, 1000, 100, 10, 1)
_FEWEST_ASTRAY = 8  # so many readings in a row do not lie far off the grid by jitter

Times = TypeVar("Times", int, np.ndarray)


def snap(time_ms: Times, step_ms: int) -> tuple[Times, Times]:
    """Each time's nearest step, and its signed distance from that step in ms. Halfway goes down."""
    step = (time_ms + (step_ms - 1) // 2) // step_ms
    return step, time_ms - step * step_ms


def distance(offset_ms: np.ndarray) -> np.ndarray:
    """Orders the readings of a step: the one nearest the step's time first, then the later one."""
    return 2 * np.abs(offset_ms) + (offset_ms < 0)


def offset_of(distances: Any) -> Any:
    """The inverse of `distance`."""
    return (distances >> 1) * (1 - 2 * (distances & 1))


def winners(cell: np.ndarray, offset_ms: np.ndarray, value: np.ndarray) -> np.ndarray:
    """The index of the one reading kept in each cell: by `distance`, then the larger value."""
    order = np.lexsort((-value, distance(offset_ms), cell))
    first = np.ones(len(order), bool)
    first[1:] = cell[order[1:]] != cell[order[:-1]]
    return order[first]


def keep_apart(
    series: np.ndarray, step: np.ndarray, offset_ms: np.ndarray, step_ms: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each reading's step and offset, where a run of them about halfway all go the same way.

    A logger that restarts may go on half a step off. Its jitter would then send some readings down
    and some up, so that two share a step and the next has none.
    """
    if np.count_nonzero(np.abs(offset_ms) > step_ms / 4) < _FEWEST_ASTRAY:
        return step, offset_ms
    order = np.lexsort((offset_ms, step, series))
    offset, astray = offset_ms[order], np.abs(offset_ms[order]) > step_ms / 4
    in_phase = np.abs(snap(np.diff(offset), step_ms)[1]) < step_ms / 4
    follows = astray[1:] & astray[:-1] & in_phase & (np.diff(series[order]) == 0)
    run = np.r_[0, np.cumsum(~follows)]
    new_step = np.r_[True, ~follows | (np.diff(step[order]) > 0)]
    # Repeats, and the channels of one moment in separate rows, are no further evidence.
    steps, times = (
        np.bincount(run, new) for new in (new_step, new_step | np.r_[True, np.diff(offset) != 0])
    )
    late = (2 * np.bincount(run, offset > 0) >= np.bincount(run))[run]
    moved = np.zeros_like(step)
    moved[order] = (steps[run] >= _FEWEST_ASTRAY / 2) * (times[run] >= _FEWEST_ASTRAY)
    moved[order] *= (offset > 0).astype(int) - late
    return step + moved, offset_ms - moved * step_ms


def phases(series: np.ndarray, time_ms: np.ndarray, step_ms: int) -> np.ndarray:
    """Each series' steady offset from the epoch's grid, or 0 where jitter explains it.

    Series are numbered from 0, and each has a reading.
    """
    offset, count = snap(time_ms, step_ms)[1], np.bincount(series)
    if not np.ptp(offset):
        return np.full(len(count), offset[0])
    # Offsets lie on a circle: those about half a step have both signs.
    turn = 2 * np.pi / step_ms
    sin, cos = (np.bincount(series, part(offset * turn)) for part in (np.sin, np.cos))
    mean = (np.arctan2(sin, cos) / turn).astype(np.int64)
    around = snap(offset - mean[series], step_ms)[1]
    around, first = around[np.lexsort((around, series))], count.cumsum() - count
    low, middle, high = (
        around[first + np.rint(share * (count - 1)).astype(int)] for share in (0.1, 0.5, 0.9)
    )
    phase = snap(mean + middle, step_ms)[1]
    # Under jitter the median is a little off the round time that the logger aims at. Of few
    # readings it is further off: the second term is about four of its standard errors.
    slack = (high - low) * np.maximum(0.25, 2.5 / np.sqrt(count))
    aimed = phase
    for unit in reversed(ROUND_MS):
        rounded = snap(phase, unit)[0] * unit
        aimed = np.where(np.abs(rounded - phase) <= slack, rounded, aimed)
    return np.where(np.abs(aimed) <= high - low, 0, snap(aimed, step_ms)[1])
