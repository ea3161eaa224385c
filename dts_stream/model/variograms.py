"""How a group's channels change together, over lags of one step to thousands. Needs no torch.

A cross-variogram is the mean product of two features' changes over a lag. It knows no level, so
those of a history and of the steps around a gap can be pooled, and any regression read from them.
"""

from typing import NamedTuple

import numpy as np

from dts_stream.windows.gaps import straight_line

DAY_MS = 86_400_000
WEEK_MS = 7 * DAY_MS
LAGS = 3 ** np.arange(10)
# Of the week: the day's own down to waves of three hours, and those that shape a weekend.
WAVES = np.array([*range(7, 57, 7), 1, 2, 3, 4, 5, 6, 8, 9, 13, 15])
BRIDGED = 4  # steps: a line across such a gap is nearly a measurement, at any lag
_MOST_PAIRS = 2048  # a lag: more change the estimates by under 1%


class Variograms(NamedTuple):
    """The features are the channels, then the WAVES' cosines, then their sines."""

    products: np.ndarray  # (lag, feature, feature)
    pairs: np.ndarray  # (lag, channel) how many changes they stand for; 0 if it was left out

    @classmethod
    def blank(cls, channels: int) -> "Variograms":
        size = channels + 2 * len(WAVES)
        return cls(np.zeros((len(LAGS), size, size)), np.zeros((len(LAGS), channels)))


def features(values: np.ndarray, step: np.ndarray, step_ms: int) -> np.ndarray:
    """(row, feature), with straight lines across the gaps of `values` (row, channel)."""
    angle = (step * step_ms % WEEK_MS * (2 * np.pi / WEEK_MS)).astype("f")[:, None] * WAVES.astype(
        "f"
    )
    return np.hstack([np.nan_to_num(straight_line(values[None])[0]), np.cos(angle), np.sin(angle)])


def measure(
    table: np.ndarray, gaps: np.ndarray, used: np.ndarray, piece: np.ndarray | None = None
) -> Variograms:
    """Of the `features` in `table`. `gaps` (row, channel) has each cell's gap length.

    A change counts if it lies in one `piece` of a series, and none of the `used` channels has a
    gap at either end that is longer than the lag.
    """
    found, widest = Variograms.blank(len(used)), gaps[:, used].max(axis=1, initial=0)
    for at, lag in enumerate(LAGS[: np.searchsorted(LAGS, len(table))]):
        known = widest <= max(lag, BRIDGED)
        rows = np.flatnonzero(known[lag:] & known[:-lag])
        if piece is not None:
            rows = rows[piece[rows + lag] == piece[rows]]
        found.pairs[at, used] = len(rows)
        if len(rows) > _MOST_PAIRS:  # at random, since an even stride could keep step with a cycle
            rows = np.random.default_rng(0).choice(rows, _MOST_PAIRS, replace=False)
        changes = table[rows + lag] - table[rows]
        found.products[at] = changes.T @ changes / max(len(rows), 1)
    return found
