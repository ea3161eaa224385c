"""The step of a series' grid, and where its times sit within the step."""

import re
from datetime import timedelta

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.windows.grid import snap

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
_UNITS = {"d": DAY_MS, "h": HOUR_MS, "min": 60_000, "s": 1000, "ms": 1}
_ROUND_MS = (DAY_MS, HOUR_MS, 300_000, 60_000, 5000, 1000, 100, 10, 1)
_SAMPLE_ROWS = 500_000
_FEWEST_ASTRAY = 8  # so many readings in a row do not lie far off the grid by jitter


def parse_step(step: str | timedelta) -> int:
    """Milliseconds, from a length such as `10min`. A bare number is seconds."""
    text = str(step).strip()
    try:
        length = pd.Timedelta(
            text + "s" if re.fullmatch(r"[\d.]+", text) else re.sub(r"d$", "D", text)
        )
        step_ms = length / pd.Timedelta(milliseconds=1)
    except (ValueError, OverflowError):
        step_ms = 0
    if not (step_ms >= 1 and step_ms % 1 == 0):
        raise DtsError(f"--step is {text!r}, but must be a length such as 500ms, 10s, 5min or 1h")
    return int(step_ms)


def format_step(step_ms: int) -> str:
    return next(f"{step_ms // ms}{unit}" for unit, ms in _UNITS.items() if step_ms % ms == 0)


def intervals(series: np.ndarray, time_ms: np.ndarray) -> np.ndarray:
    """The times between each series' consecutive readings; 0 where a time repeats."""
    apart, onward = np.diff(time_ms), np.diff(series)
    if (onward < 0).any() or (apart[onward == 0] < 0).any():
        order = np.lexsort((time_ms, series))
        apart, onward = np.diff(time_ms[order]), np.diff(series[order])
    return apart[onward == 0]


def infer_step(
    series: np.ndarray, time_ms: np.ndarray, values: np.ndarray, expected_ms: int | None = None
) -> int:
    """The usual time between readings. Given a model's step, check that the readings fit it."""
    if len(series) > _SAMPLE_ROWS:
        sample = np.argsort(series, kind="stable")[:_SAMPLE_ROWS]
        series, time_ms, values = series[sample], time_ms[sample], values[sample]
    apart = intervals(series, time_ms)
    apart = apart[apart > 0]
    if not len(apart):
        if expected_ms:
            return expected_ms
        raise DtsError("no series has two different times, so the step is unknown; give --step")
    step_ms = int(np.gcd.reduce(apart))
    if np.mean(apart == step_ms) < 0.05 or np.quantile(apart, 0.9) > 50 * step_ms:
        # Rows may each bring a few channels of one step, so follow a single channel.
        measured = ~np.isnan(values)
        rows = measured[:, measured.sum(axis=0).argmax()]
        own = intervals(series[rows], time_ms[rows])
        step_ms = _usual(own[own > 0] if own.any() else apart)
    if expected_ms:
        # A few readings far apart are gaps, not evidence of a longer step.
        sparse = step_ms > expected_ms and (len(apart) < 8 or np.mean(apart == expected_ms) > 0.02)
        if not sparse and abs(step_ms / expected_ms - 1) > 0.1:
            wanted = format_step(expected_ms)
            raise DtsError(
                f"the readings are {format_step(step_ms)} apart, but the model's step is {wanted}; "
                f"train a model on this data, or give --step {wanted} to put it on that grid"
            )
        return expected_ms
    if np.ptp(apart) and np.mean((apart >= 28 * DAY_MS) & (apart <= 31 * DAY_MS)) > 0.9:
        raise DtsError("the readings are calendar months apart, which is no fixed step")
    return step_ms


def _usual(apart: np.ndarray) -> int:
    """The roundest length that fits the shortest common interval, through jitter and gaps."""
    centre = np.quantile(apart, 0.25, method="higher")
    for _ in range(3):
        near = apart[np.abs(apart - centre) <= centre / 2]
        centre = np.quantile(near, 0.5, method="higher")
    if np.mean(near == centre) > 0.75:
        return int(centre)
    slack = 0.005 * centre + 3 * near.std() / np.sqrt(len(near))
    rounded = (max(round(near.mean() / unit), 1) * unit for unit in _ROUND_MS)
    return next((ms for ms in rounded if abs(ms - near.mean()) <= slack), int(centre))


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
    steps = np.bincount(run, np.r_[True, ~follows | (np.diff(step[order]) > 0)])
    late = (2 * np.bincount(run, offset > 0) >= np.bincount(run))[run]
    moved = np.zeros_like(step)
    moved[order] = (steps[run] >= _FEWEST_ASTRAY / 2) * (np.bincount(run)[run] >= _FEWEST_ASTRAY)
    moved[order] *= (offset > 0).astype(int) - late
    return step + moved, offset_ms - moved * step_ms


def phases(series: np.ndarray, time_ms: np.ndarray, step_ms: int) -> np.ndarray:
    """Each series' steady offset from the epoch's grid, or 0 where jitter explains it."""
    offset = snap(time_ms, step_ms)[1]
    if not np.ptp(offset):
        return np.full(series.max() + 1, offset[0])
    # Offsets lie on a circle: those about half a step have both signs.
    turn = 2 * np.pi / step_ms
    sin, cos = (np.bincount(series, part(offset * turn)) for part in (np.sin, np.cos))
    mean = (np.arctan2(sin, cos) / turn).astype(np.int64)
    around = pd.Series(snap(offset - mean[series], step_ms)[1]).groupby(series)
    low, middle, high = (around.quantile(q, "nearest").to_numpy(np.int64) for q in (0.1, 0.5, 0.9))
    phase = snap(mean + middle, step_ms)[1]
    # Under jitter the median is a little off the round time that the logger aims at.
    for unit in reversed(_ROUND_MS):
        rounded = snap(phase, unit)[0] * unit
        phase = np.where(np.abs(rounded - phase) <= (high - low) / 4, rounded, phase)
    return np.where(np.abs(phase) <= high - low, 0, phase)


def choose_step(
    source: np.ndarray,
    time_ms: np.ndarray,
    values: np.ndarray,
    given: str | timedelta | None,
    model_ms: int | None,
) -> int:
    """The step that was given, or else the readings' own. Either must be the model's, if any."""
    if given is None:
        return infer_step(source, time_ms, values, model_ms)
    step_ms = parse_step(given)
    if model_ms and step_ms != model_ms:
        raise DtsError(
            f"--step is {format_step(step_ms)}, but the model's step is {format_step(model_ms)}"
        )
    return step_ms
