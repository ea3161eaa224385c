"""A messy stream, and a comparison of two runs' windows."""

import numpy as np
import pandas as pd

from dts_stream import plant
from tests.stream.checks import as_table, highest, messages

# Workers in a process apart from the command, as on a cluster.
WORKER = """
import sys
from dts_stream.beam.pool import start_pool
server, _ = start_pool(int(sys.argv[1]))
print(flush=True)
server.wait_for_termination()
"""


def gappy(series, steps, step_ms=plant.STEP_MS):
    """Several series in order of time, each with a whole reading or one value lost now and then."""
    rng, sent = np.random.default_rng(steps[0] % 1000), []
    for message in (m for name in series for m in messages(name, steps, step_ms)):
        if rng.random() < 0.2:
            message[rng.choice(plant.CHANNELS)] = None
        if rng.random() < 0.95:
            sent.append(message)
    return sorted(sent, key=lambda message: message["time"])


def revisions(windows):
    return {name: window["revision"] for name, window in highest(windows).items()}


def assert_same(windows, expected):
    ours, theirs = revisions(windows), revisions(expected)
    assert ours and ours == theirs, sorted(ours.items() ^ theirs.items())
    pd.testing.assert_frame_equal(as_table(windows), as_table(expected), rtol=1e-4, atol=1e-3)
