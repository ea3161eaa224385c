"""Gaps as sensors have them. Each is a (row, channel) mask, True where a value is hidden."""

import numpy as np

Shape = tuple[int, ...]
OUTAGE_STEPS = np.arange(6, 25)
BLACKOUT_STEPS = np.arange(3, 13)
LONG_STEPS = np.geomspace(60, 700, 32).round().astype(int)


def scatter(rng: np.random.Generator, shape: Shape, share: float) -> np.ndarray:
    """Single readings, lost at random."""
    return rng.random(shape) < share


def outages(
    rng: np.random.Generator, shape: Shape, share: float, lengths: np.ndarray = OUTAGE_STEPS
) -> np.ndarray:
    """One sensor at a time drops out, for a number of steps drawn from `lengths`."""
    return np.column_stack([_runs(rng, shape[0], share, lengths) for _ in range(shape[1])])


def blackouts(
    rng: np.random.Generator, shape: Shape, share: float, lengths: np.ndarray = BLACKOUT_STEPS
) -> np.ndarray:
    """The whole device drops out."""
    return _runs(rng, shape[0], share, lengths)[:, None].repeat(shape[1], axis=1)


def mixed(rng: np.random.Generator, shape: Shape, share: float) -> np.ndarray:
    """All three at once, hiding about `share` together."""
    each = 1 - (1 - share) ** (1 / 3)
    return scatter(rng, shape, each) | outages(rng, shape, each) | blackouts(rng, shape, each)


def _runs(rng: np.random.Generator, rows: int, share: float, lengths: np.ndarray) -> np.ndarray:
    if share <= 0:
        return np.zeros(rows, bool)
    pause = max(lengths.mean() * (1 - share) / share, 1)
    count = int(2 * rows / (pause + lengths.mean())) + 2
    pauses = np.round(rng.uniform(0.25, 1.75, count) * pause).clip(1, rows).astype(int)
    spells = np.column_stack([pauses, rng.choice(lengths, count)]).ravel()
    return np.searchsorted(spells.cumsum(), np.arange(rows), side="right") % 2 == 1
