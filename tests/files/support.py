"""Made-up tables."""

import numpy as np
import pandas as pd


def wave(count, level=20.0, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.05, count)
    return (level + 3 * np.sin(np.arange(count) / 23) + noise).round(2)


def table(count=200, step="10min", start="2025-05-05", **columns):
    times = pd.date_range(start, periods=count, freq=step)
    return pd.DataFrame({"time": times, "temp": wave(count), **columns})


def csv(frame):
    return frame.to_csv(index=False)


def column(data, name):
    return data.grid.values[:, data.channels.index(name)]


def times(data):
    return data.times(data.grid.series, data.grid.step)
