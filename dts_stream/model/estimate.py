"""What a model call returns, and the estimate that stands in when it fails. Needs no torch."""

from dataclasses import dataclass, replace

import numpy as np

from dts_stream.windows.gaps import next_measured, previous_measured, straight_line

PART_NAMES = ("trend", "season", "residual")
Z90 = 1.645
_LARGEST = np.finfo(np.float64).max


@dataclass(frozen=True)
class Estimate:
    """float64 in the channels' own units; `lo` to `hi` is the 90% interval."""

    bands: np.ndarray  # (3, batch, time, channel): value, lo and hi
    strength: np.ndarray  # (batch,) size of guidance's correction; 0 where none ran
    residual: np.ndarray  # (batch,) the denoiser's error on measured values before it
    parts: np.ndarray | None = None  # (batch, time, channel, 3), in the order of PART_NAMES
    ahead: "Estimate | None" = None  # the forecast from each span's end, if the same pass made it

    @property
    def value(self) -> np.ndarray:
        return self.bands[0]

    @property
    def lo(self) -> np.ndarray:
        return self.bands[1]

    @property
    def hi(self) -> np.ndarray:
        return self.bands[2]

    @classmethod
    def empty(cls, shape: tuple[int, ...], parts: bool = False) -> "Estimate":
        """Its bands are not set."""
        strength, residual = np.zeros((2, shape[0]))
        split = np.full((*shape, len(PART_NAMES)), np.nan) if parts else None
        return cls(np.empty((3, *shape)), strength, residual, split)

    @classmethod
    def blank(cls, shape: tuple[int, ...], parts: bool = False, horizon: int = 0) -> "Estimate":
        estimate = cls.empty(shape, parts)
        estimate.bands.fill(np.nan)
        ahead = cls.blank((shape[0], horizon, shape[2])) if horizon else None
        return replace(estimate, ahead=ahead)

    def take(self, rows: np.ndarray) -> "Estimate":
        """A copy of these rows' bands and figures."""
        return Estimate(self.bands[:, rows], self.strength[rows], self.residual[rows])

    def put(self, rows: np.ndarray | slice, other: "Estimate") -> None:
        """Overwrite these rows of the batch."""
        self.bands[:, rows] = other.bands
        self.strength[rows], self.residual[rows] = other.strength, other.residual
        if self.parts is not None:
            self.parts[rows] = np.nan if other.parts is None else other.parts
        if self.ahead and other.ahead:
            self.ahead.put(rows, other.ahead)


def line_estimate(values: np.ndarray, own: slice) -> Estimate:
    """A straight line over `values[:, own]`, with the interval of a Brownian bridge."""
    observed, length = ~np.isnan(values), values.shape[1]
    time = np.arange(length)[:, None]
    before, after = previous_measured(observed), next_measured(observed)
    since = np.where(before < 0, np.inf, time - before)[:, own]
    until = np.where(after == length, np.inf, after - time)[:, own]
    line = straight_line(values)
    with np.errstate(all="ignore"):
        # Between measurements g steps apart the line's squared steps sum to (change)² / g,
        # whose mean is the variance of one step.
        pairs = np.maximum(observed.sum(axis=1, keepdims=True) - 1, 1)
        variance = np.square(np.diff(line, axis=1)).sum(axis=1, keepdims=True) / pairs
        reach = np.nan_to_num(Z90 * np.sqrt(variance / (1 / since + 1 / until)))
        value = line[:, own]
        lo, hi = ((value + sign * reach).clip(-_LARGEST, _LARGEST) for sign in (-1, 1))
    return Estimate(np.stack([value, lo, hi]), *np.zeros((2, len(values))))
