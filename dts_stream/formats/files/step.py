"""The step of a series' grid."""

import re
from datetime import timedelta

import numpy as np
import pandas as pd

from dts_stream.errors import DtsError
from dts_stream.windows.grid import DAY_MS, HOUR_MS
from dts_stream.windows.step import common_step, roundest

_UNITS = {"d": DAY_MS, "h": HOUR_MS, "min": 60_000, "s": 1000, "ms": 1}
_SAMPLE_ROWS = 500_000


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
    if not (step_ms := common_step(apart)):
        # Rows may each bring a few channels of one step, so follow a single channel.
        measured = ~np.isnan(values)
        rows = measured[:, measured.sum(axis=0).argmax()]
        own = intervals(series[rows], time_ms[rows])
        step_ms = roundest(own[own > 0] if own.any() else apart)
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
