"""The data that the speed benchmarks share: simulated plants, side by side."""

import numpy as np

from dts_stream import plant

MISSING = 0.1


def wide_plant(rows: int, channels: int, seed: int) -> np.ndarray:
    units = -(-channels // len(plant.CHANNELS))
    return np.hstack([plant.simulate(rows, seed * units + n) for n in range(units)])[:, :channels]
