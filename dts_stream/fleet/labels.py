"""Numeric fields that label a message and measure nothing: ids, times and sequence numbers."""

import re

import numpy as np

from dts_stream.windows.grid import DAY_MS

_NAME = re.compile(
    r"(^|[._ -])(id|uid|eui|imei|iccid|serial(_?(no|number))?"
    r"|seq|seq_?(no|num|nr)|sequence(_?(no|number))?|f_?cnt|frame_?count(er)?)$",
    re.IGNORECASE,
)
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LEAST_SERIAL = 1e11  # a UPC's 12 digits
_FEWEST_IN_SEQUENCE = 8


def is_label(name: str, time_ms: np.ndarray, values: np.ndarray, step_ms: int = 0) -> bool:
    """By its name, or by its values at these times, which are in order."""
    for unit_ms in (1000, 1, 1e-3, 1e-6):
        behind_ms = values * unit_ms - time_ms

        if (np.abs(behind_ms) < DAY_MS).all():
            return True
    if (values % 1).any():
        return False
    if (named := _NAME.search(_CAMEL.sub("_", name))) or len(values) < 2:
        return bool(named)
    if values[0] >= _LEAST_SERIAL and not np.ptp(values):
        return True
    rises, steps = np.diff(values), np.rint(np.diff(time_ms) / (step_ms or np.inf))
    # One more for each message that was sent, whether or not those that were lost count.
    return (
        len(values) >= _FEWEST_IN_SEQUENCE
        and bool(((rises == 1) | (rises == steps)).all())
        and bool(rises.any())
    )
