"""The simple methods that a fill has to beat."""

import numpy as np

from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.step import DAY_MS
from dts_stream.windows.gaps import gap_ends, straight_line

# The straight line may see much further ahead than the model does.
_MARGIN = 256
_SEASONS_BACK = 3


def season_steps(step_ms: int) -> int:
    """A day; for daily or slower readings, seven steps."""
    return round(DAY_MS / step_ms) if step_ms < DAY_MS else 7


def simple_fills(
    grid: Grid,
    series: np.ndarray,
    start: np.ndarray,
    length: int,
    forecast: bool = False,
    gap: int = 0,
) -> dict[str, np.ndarray]:
    """Each method's (batch, length, channel) estimates. A forecast sees nothing from `start` on.

    The line reaches across a `gap` of so many steps.
    """
    margin = max(_MARGIN, gap + 1)
    around = grid.take(series, start - margin, length + 2 * margin)
    if forecast:
        around[:, margin:] = np.nan
    own = slice(margin, margin + length)
    last = gap_ends(around)[0][:, own]
    seasonal, season = last, season_steps(grid.step_ms)
    for back in range(_SEASONS_BACK + length // season * forecast, 0, -1):
        earlier = grid.take(series, start - back * season, length)
        if forecast:
            earlier[:, back * season :] = np.nan
        seasonal = np.where(np.isnan(earlier), seasonal, earlier)
    return {"linear": straight_line(around)[:, own], "last": last, "seasonal": seasonal}
