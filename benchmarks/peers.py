"""The peers that the benchmarks run beside. They come with the `bench` extra."""

import contextlib
import logging
import sys
from collections.abc import Callable

import numpy as np

LENGTH, STRIDE = 48, 24


def saits(channels: int, device: str = "cpu") -> Callable[[np.ndarray], np.ndarray]:
    """PyPOTS SAITS, 2 layers of width 64, on (batch, 48, channel) with NaN for gaps.

    It is untrained, since its speed does not depend on its weights.
    """
    with contextlib.redirect_stdout(sys.stderr):
        from pypots.imputation import SAITS
    logging.getLogger("PyPOTS running log").setLevel(logging.ERROR)
    sizes = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_k": 16, "d_v": 16, "d_ffn": 128}
    batch = 128 if device == "cpu" else 2048
    model = SAITS(LENGTH, channels, **sizes, batch_size=batch, device=device, verbose=False)
    return lambda windows: model.impute({"X": windows})
