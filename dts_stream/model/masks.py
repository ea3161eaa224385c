"""The gaps that training cuts into its spans."""

import numpy as np

from dts_stream.model.frame import AHEAD, CORE, LEAD, LIVE, PAST, SPAN, WINDOW

SCATTER, DENSE, OUTAGE, BLACKOUT, FORECAST, SILENCE = range(6)
PATTERNS = 6
_SHARES = (0.17, 0.13, 0.24, 0.17, 0.26, 0.03)
_ESTRANGED = 0.04
FAR = 48  # the longest horizon that the model forecasts in one call


def cut(rng: np.random.Generator, count: int, channels: int, exam: bool) -> tuple[np.ndarray, ...]:
    """Cells to hide (batch, channel, SPAN), steps to score (batch, CORE), and the patterns."""
    pattern = np.searchsorted(np.cumsum(_SHARES), (np.arange(count) + rng.random()) / count)
    pattern = pattern.clip(max=PATTERNS - 1)
    kind = pattern[:, None, None]
    time = np.arange(SPAN)

    rate = np.select(
        [kind == SCATTER, kind == DENSE],
        [rng.uniform(0.03, 0.25, kind.shape), rng.uniform(0.25, 0.65, kind.shape)],
        rng.uniform(0, 0.2, kind.shape) * (rng.random(kind.shape) < 0.2),
    )
    hidden = rng.random((count, channels, SPAN), np.float32) < rate

    def runs(rows: int, longest: np.ndarray, chance: float, first: int, last: int) -> np.ndarray:
        length = 2 + rng.random((count, rows, 1)) * longest
        start = rng.integers(first, last, length.shape) - length / 2
        return (time >= start) & (time < start + length) & (rng.random(length.shape) < chance)

    longest = np.where(rng.random(kind.shape) < 0.85, 24, 56)
    outage = runs(channels, longest, max(0.55, 1 / channels), PAST + LEAD - 8, PAST + LIVE - 8)
    outage |= runs(channels, longest, 0.7, 0, PAST)
    blackout = runs(1, longest / 2, 1, PAST + LEAD - 2, PAST + LIVE - 14)
    blackout |= runs(1, longest / 2, 1, 0, PAST + LIVE)
    hidden |= outage & (kind == OUTAGE) | blackout & (kind == BLACKOUT)

    ahead = np.select([kind == FORECAST, kind == SILENCE], [AHEAD, FAR], 0)
    # Some spans end early, start late, or lack a channel throughout.
    short = rng.integers(0, 32, kind.shape) * (rng.random(kind.shape) < 0.04)
    young = rng.integers(0, PAST + LEAD + 8, kind.shape) * (rng.random(kind.shape) < 0.08)
    hidden |= (time >= SPAN - np.maximum(ahead, AHEAD + short * (ahead == 0))) | (time < young)
    hidden |= rng.random((count, channels, 1)) < 0.01
    core = np.arange(CORE)
    # Only the window is given out, but there is as much to learn from the steps around it.
    window = (core >= LEAD) & (core < LEAD + WINDOW) if exam else core < LIVE - 4
    scored = np.where(ahead[:, 0] > 0, core >= CORE - ahead[:, 0], window)
    return hidden, scored, pattern


def estrange(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """In a few spans (batch, channel, SPAN), swap some channels for those of another time.

    Ties between channels can break, and the model must learn to see that from the span.
    """
    swapped = (rng.random((len(values), 1)) < _ESTRANGED) & (rng.random(values.shape[:2]) < 0.5)
    return np.where(swapped[..., None], np.roll(values, 1, axis=0), values)


def roughen(rng: np.random.Generator, values: np.ndarray, share: float) -> np.ndarray:
    """Add noise, jitter or spikes to a few channels of spans (batch, channel, SPAN).

    Sensors age and conditions change, and a short history shows too little of that.
    """
    rows = np.nonzero(rng.random(values.shape[:2]) < share)
    chosen = values[rows]
    count = len(chosen)
    size = np.nan_to_num(np.abs(np.diff(chosen))).mean(1, keepdims=True)
    noise = rng.standard_t(rng.uniform(2, 8, (count, 1)), chosen.shape)
    memory = rng.choice([0, 0.5, 0.8, 0.95], (count, 1))
    spectrum = np.fft.rfft(noise) / (1 - memory * np.exp(-2j * np.pi * np.fft.rfftfreq(SPAN)))
    onset = rng.integers(-SPAN, SPAN, (count, 1))
    noise = np.fft.irfft(spectrum, SPAN) * (np.arange(SPAN) >= onset)
    values[rows] = chosen + noise * size * np.exp(rng.uniform(-1, 2, (count, 1)))
    return values
