"""Changes to a history's spans (batch, channel, SPAN), so that fine-tuning keeps the base model's
wariness of conditions that the history does not show.
"""

import numpy as np

from dts_stream.model.span import SPAN

_SWAPPED = 0.04


def swap_channels(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """In a few spans, swap some channels for those of another time: ties can break."""
    swapped = (rng.random((len(values), 1)) < _SWAPPED) & (rng.random(values.shape[:2]) < 0.5)
    return np.where(swapped[..., None], np.roll(values, 1, axis=0), values)


def add_noise(rng: np.random.Generator, values: np.ndarray, share: float) -> np.ndarray:
    """Add noise, jitter or spikes to this share of the channels: sensors age."""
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
