"""The usual time between readings: the rule that files and streams share."""

import numpy as np

from dts_stream.windows.grid import ROUND_MS

# Intervals at random are this near whole steps six times in ten, so hardly ever nine.
_OFF_STEP, _NEARLY_ALL = 0.3, 0.9


def usual_step(apart: np.ndarray) -> int:
    """From the intervals between one channel's readings, none of which is 0."""
    step_ms = common_step(apart)
    # Among a few intervals, jitter can leave a common divisor that is far too short.
    return step_ms if 2 * step_ms > np.quantile(apart, 0.25) else roundest(apart)


def common_step(apart: np.ndarray) -> int:
    """The step that all intervals are multiples of, if it is a usual one itself. Else 0."""
    step_ms = int(np.gcd.reduce(apart))
    rare = np.mean(apart == step_ms) < 0.05 or np.quantile(apart, 0.9) > 50 * step_ms
    return 0 if rare else step_ms


def roundest(apart: np.ndarray) -> int:
    """The roundest length that fits the shortest common interval, through jitter and gaps."""
    centre = np.quantile(apart, 0.25, method="higher")
    for _ in range(3):
        near = apart[np.abs(apart - centre) <= centre / 2]
        centre = np.quantile(near, 0.5, method="higher")
    if np.mean(near == centre) > 0.75:
        return int(centre)
    slack = 0.005 * centre + 3 * near.std() / np.sqrt(len(near))
    rounded = (max(round(near.mean() / unit), 1) * unit for unit in ROUND_MS)
    return next((ms for ms in rounded if abs(ms - near.mean()) <= slack), int(centre))


def is_regular(time_ms: np.ndarray, step_ms: int, share: float = 0.5) -> bool:
    """Whether this share of the readings come a step apart, and nearly all whole steps apart."""
    steps = np.diff(time_ms) / step_ms
    whole = np.abs(steps - np.rint(steps).clip(1)) <= _OFF_STEP
    return bool(whole.mean() >= _NEARLY_ALL and np.mean(whole & (steps < 1.5)) >= share)
