"""Made-up tables: random drivers, a causal graph of channels, and imperfect sensors.

The numbers here are only ranges, chosen to be wider than real sensors need.
"""

import numpy as np
from numpy.random import Generator

from dts_stream.model.variograms import DAY_MS

STEPS_MS = (1000, 10_000, 60_000, 300_000, 600_000, 900_000, 1_800_000, 3_600_000, DAY_MS)
_STEP_SHARES = (0.08, 0.07, 0.15, 0.1, 0.15, 0.1, 0.07, 0.24, 0.04)


def table(rng: Generator, rows: int, channels: int) -> tuple[np.ndarray, int]:
    """(row, channel) values, and their step."""
    step_ms = int(rng.choice(STEPS_MS, p=_STEP_SHARES))
    if rng.random() < 0.04:  # nothing to find: the line is best, and the network must see that
        return rng.standard_t(log_uniform(rng, 2.5, 30), (rows, channels)).cumsum(axis=0), step_ms
    causes = [_driver(rng, rows, step_ms) for _ in range(rng.integers(1, channels + 2))]
    columns = []
    for _ in range(channels):
        signal = effect(rng, causes)
        own = _driver(rng, rows, step_ms) if rng.random() < 0.3 else noise(rng, rows)
        signal = _bend(rng, signal + own * log_uniform(rng, 0.02, 1.5) * pace(signal) / pace(own))
        if rng.random() < 0.6:
            causes.append(signal)
        columns.append(sense(rng, signal))
    return np.column_stack(columns)[:, rng.permutation(channels)], step_ms


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def pace(signal: np.ndarray) -> float:
    return float(np.abs(np.diff(signal)).mean() + 1e-4 * signal.std() + 1e-9)


def standard(signal: np.ndarray) -> np.ndarray:
    return (signal - signal.mean()) / (signal.std() + 1e-9)


def effect(rng: Generator, causes: list[np.ndarray]) -> np.ndarray:
    """A sum of a few causes, each perhaps delayed or lagged, and perhaps scaled by another."""
    total = np.zeros_like(causes[0])
    for chosen in rng.choice(len(causes), rng.choice([1, 1, 2, 2, 3])):
        cause = causes[chosen]
        if rng.random() < 0.15:
            cause = np.roll(cause, int(log_uniform(rng, 1, 12)))
        if rng.random() < 0.3:
            cause = _lag(cause, log_uniform(rng, 0.5, 30))
        total += standard(cause) * rng.choice([1, 1, -1]) * log_uniform(rng, 0.2, 1)
    if rng.random() < 0.2:
        gain = causes[rng.integers(len(causes))] if rng.random() < 0.5 else _drift(rng, len(total))
        total *= 1 + np.tanh(standard(gain)) * rng.uniform(0.2, 1)
    return standard(total)


def noise(rng: Generator, rows: int) -> np.ndarray:
    """From white to very smooth, with heavy tails and spells of calm."""
    shocks = rng.standard_t(log_uniform(rng, 2.5, 30), rows)
    if rng.random() < 0.4:
        shocks *= np.exp(
            standard(_lag(rng.normal(size=rows), log_uniform(rng, 5, 200))) * rng.random()
        )
    elif rng.random() < 0.3:
        shocks *= np.exp(standard(_steps(rng, rows)) * rng.random())
    signal = _lag(shocks, log_uniform(rng, 0.3, 1000))
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        signal = _lag(signal, log_uniform(rng, 0.3, 10))
    return standard(signal)


def sense(rng: Generator, signal: np.ndarray) -> np.ndarray:
    """What an instrument reports of a signal."""
    rows, size = len(signal), pace(signal)
    if rng.random() < 0.03:  # a meter
        signal = np.cumsum((signal - np.quantile(signal, rng.uniform(0, 0.4))).clip(0))
    elif rng.random() < 0.65:
        error = rng.standard_t(log_uniform(rng, 3, 30), rows) * size * log_uniform(rng, 0.03, 4)
        height = signal - signal.min()
        signal = signal + error * (height / (height.mean() + 1e-9)) ** rng.choice([0, 0, 0.5, 1])
    if rng.random() < 0.08:
        wild = rng.random(rows) < log_uniform(rng, 0.001, 0.02)
        signal = signal + wild * rng.normal(rng.choice([0, 2]), 1, rows) * size * log_uniform(
            rng, 3, 50
        )
    if rng.random() < 0.35:
        resolution = pace(signal) * log_uniform(rng, 0.2, 10)
        signal = (signal / resolution).round()
        if rng.random() < 0.15:  # the mean of a few coarse samples
            signal = signal + (np.roll(signal, 1) - signal) * rng.integers(0, 4, rows) / 4
    if rng.random() < 0.04:  # it reports less often than it is read, or sticks for a while
        fresh = np.arange(rows) % rng.integers(2, 7) == 0
        fresh = fresh if rng.random() < 0.5 else _steps(rng, rows) < 1
        signal = signal[np.maximum.accumulate(np.arange(rows) * fresh)]
    return signal


def _driver(rng: Generator, rows: int, step_ms: int) -> np.ndarray:
    kind, day = rng.random(), DAY_MS / step_ms
    if kind < 0.27:
        return noise(rng, rows)
    if kind < 0.35:
        return standard(np.cumsum(rng.standard_t(log_uniform(rng, 2.5, 30), rows)))
    if kind < 0.62:
        return _cycle(rng, rows, day if day > 1 else 7)
    if kind < 0.69:
        return _cycle(rng, rows, log_uniform(rng, 4, 200))
    if kind < 0.74:
        return _resonance(rng, rows)
    if kind < 0.9:
        levels = _steps(rng, rows)
        return standard(_lag(levels, log_uniform(rng, 0.3, 40)) if rng.random() < 0.6 else levels)
    wet = _lag(rng.normal(size=rows), log_uniform(rng, 0.3, 10))
    bursts = (wet - np.quantile(wet, 1 - log_uniform(rng, 0.01, 0.3))).clip(0)
    bursts *= rng.lognormal(0, rng.random(), rows)
    return standard(_lag(bursts, log_uniform(rng, 0.5, 30)) if rng.random() < 0.5 else bursts)


def _cycle(rng: Generator, rows: int, period: float) -> np.ndarray:
    """Smooth, square, sawtooth or sunlike, with days that differ and perhaps quiet weekends."""
    turns = np.arange(rows) / period + rng.random()
    if rng.random() < 0.4:
        turns += _drift(rng, rows, period * log_uniform(rng, 0.5, 10)) * log_uniform(
            rng, 0.005, 0.1
        )
    phase, kind = turns % 1, rng.random()
    if kind < 0.5:
        harmonic, grid = np.arange(1, 11)[:, None], np.linspace(0, 1, 257)
        waves = np.sin(2 * np.pi * (harmonic * grid + rng.random((10, 1))))
        shape = (waves * rng.rayleigh(1, (10, 1)) * harmonic ** -rng.uniform(0.7, 2.5)).sum(0)
        signal = np.interp(phase, grid, shape - shape.min())
    elif kind < 0.68:
        signal = _lag((phase < rng.uniform(0.15, 0.7)) * 1.0, period * log_uniform(rng, 0.003, 0.2))
    elif kind < 0.73:
        signal = np.interp(phase, [0, rng.uniform(0.02, 0.98), 1], [0, 1, 0])
    else:
        clouds = noise(rng, rows) * log_uniform(rng, 0.5, 4) + 2 * _drift(rng, rows, period)
        sun = (np.sin(2 * np.pi * phase) + rng.uniform(-0.3, 0.4)).clip(0)
        signal = sun * (0.7 + clouds / 3).clip(0.15, 1)
    signal = signal * np.exp(_drift(rng, rows, period * 3) * log_uniform(rng, 0.02, 0.5))
    if rng.random() < 0.35:
        signal *= np.where((turns + rng.integers(7)) % 7 < 2, rng.random(), 1)
    return standard(signal)


def _resonance(rng: Generator, rows: int) -> np.ndarray:
    period = log_uniform(rng, 4, 100)
    pole = np.exp(-1 / (period * log_uniform(rng, 0.3, 10)) + 2j * np.pi / period)
    return standard(_filter(rng.normal(size=rows), pole, pole.conjugate()))


def _steps(rng: Generator, rows: int) -> np.ndarray:
    """Levels that hold for a while: two, a few, or any."""
    regime = np.cumsum(rng.random(rows) < 1 / log_uniform(rng, 8, 400))
    levels = rng.normal(size=rng.choice([2, 2, 4, 100]))
    return levels[rng.integers(len(levels), size=regime[-1] + 1)][regime]


def _drift(rng: Generator, rows: int, steps: float = 300) -> np.ndarray:
    return standard(_lag(_lag(rng.normal(size=rows), steps), steps / 4))


def _bend(rng: Generator, signal: np.ndarray) -> np.ndarray:
    signal, kind = standard(signal), rng.random()
    if kind < 0.15:
        return np.exp(signal.clip(-5, 5) * rng.uniform(0.3, 1.2))
    if kind < 0.27:
        return signal.clip(np.quantile(signal, rng.uniform(0.05, 0.8)))
    if kind < 0.33:
        return signal.clip(*np.quantile(signal, [rng.uniform(0, 0.3), rng.uniform(0.6, 0.97)]))
    return np.tanh(signal * rng.uniform(0.5, 2)) if kind < 0.38 else signal


def _lag(signal: np.ndarray, steps: float) -> np.ndarray:
    """A first-order lag with this time constant."""
    keep = np.exp(-1 / steps)
    return (1 - keep) * _filter(signal, keep)


def _filter(signal: np.ndarray, *poles: complex) -> np.ndarray:
    """A recursive filter, taken round the circle so that it is one FFT."""
    spectrum, delay = np.fft.rfft(signal), np.exp(-2j * np.pi * np.fft.rfftfreq(len(signal)))
    for pole in poles:
        spectrum /= 1 - pole * delay
    return np.fft.irfft(spectrum, len(signal))
