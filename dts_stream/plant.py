"""A simulated plant and its site, for the demo, tests and benchmarks. None of it is measured."""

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


def weather(rows: int, seed: int = 0) -> np.ndarray:
    """Temperature, dew point, humidity and pressure, every five minutes."""
    rng, day = np.random.default_rng(seed), np.arange(rows) / 288
    front = _lag(rng.normal(0, 25, rows), 0.99)
    temperature = 12 - 6 * np.cos(2 * np.pi * day) + front + _lag(rng.normal(0, 2, rows), 0.8)
    dew_point = 3 + 0.7 * front + _lag(rng.normal(0, 1.5, rows), 0.9)
    humidity = 100 * np.exp(0.064 * (dew_point - temperature))
    pressure = 1013 - 2 * front + 0.6 * np.sin(4 * np.pi * day)
    clean = np.column_stack([temperature, dew_point, humidity, pressure])
    return (clean + rng.normal(0, [0.03, 0.03, 0.2, 0.03], clean.shape)).round(2)


def meter(rows: int, seed: int = 0) -> np.ndarray:
    """Power, current and voltage, every quarter of an hour."""
    rng, day = np.random.default_rng(seed), np.arange(rows) / 96
    power = 30 + 12 * np.tanh(3 * np.sin(2 * np.pi * day - 2)) + _lag(rng.normal(0, 7, rows), 0.7)
    voltage = 234 - 0.15 * power + _lag(rng.normal(0, 2, rows), 0.9)
    clean = np.column_stack([power, power * 1000 / (3 * voltage), voltage])
    return (clean + rng.normal(0, [0.1, 0.15, 0.05], clean.shape)).round(2)


# Each kind of device on the site: its step in ms, its channels, and its readings.
DEVICES = {
    "pump": (STEP_MS, CHANNELS, simulate),
    "weather": (300_000, ("temperature", "dew_point", "humidity", "pressure"), weather),
    "meter": (900_000, ("power", "current", "voltage"), meter),
}


def _lag(signal: np.ndarray, keep: float) -> np.ndarray:
    """A first-order lag."""
    return np.convolve(signal, (1 - keep) * keep ** np.arange(300))[: len(signal)]
