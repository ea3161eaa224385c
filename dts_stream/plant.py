"""A simulated pumping plant, for the demo, tests and benchmarks. None of it is measured data."""

import numpy as np

CHANNELS = ("flow", "pressure", "power", "temperature")
STEP_MS = 600_000
FIRST_STEP = 1_767_225_600_000 // STEP_MS  # 2026-01-01T00:00:00Z


def simulate(rows: int, seed: int = 0) -> np.ndarray:
    """(row, channel) readings: daily demand, a duty cycle, drift, thermal lag and sensor noise."""
    rng = np.random.default_rng(seed)
    day = np.arange(rows) * STEP_MS / 86_400_000
    demand = np.sin(2 * np.pi * day) + 0.5 * np.sin(4 * np.pi * day + 1)
    duty = np.sin(2 * np.pi * (day * 8 + rng.random()))
    flow = 40 + 8 * demand + 3 * duty + _lag(rng.normal(0, 12, rows), 0.93)
    pressure = 6.5 - 0.0011 * flow**2 + _lag(rng.normal(0, 0.3, rows), 0.97)
    power = flow * pressure * 0.04 + 0.1 * flow
    temperature = 45 + 2.5 * _lag(power - power.mean(), 0.85) + _lag(rng.normal(0, 6, rows), 0.98)
    clean = np.column_stack([flow, pressure, power, temperature])
    return (clean + rng.normal(0, [0.25, 0.02, 0.04, 0.05], clean.shape)).round(3)


def _lag(signal: np.ndarray, keep: float) -> np.ndarray:
    """A first-order lag."""
    return np.convolve(signal, (1 - keep) * keep ** np.arange(300))[: len(signal)]
