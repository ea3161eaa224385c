import numpy as np
import pandas as pd

from dts_stream import plant
from dts_stream.config.windows import WindowConfig
from dts_stream.filling import fill_spans, layout_for
from dts_stream.model.imputer import Imputer
from dts_stream.model.training import train
from dts_stream.windows.batch import Layout, Series, Spans, cut
from dts_stream.windows.gaps import straight_line

LAYOUT = Layout(192, 32, 16)
OWN = LAYOUT.own


def fit(values, steps=0, **options):
    """A model of one series, or of a list of them."""
    many = values if isinstance(values, list) else [values]
    history = [Series(f"s{n}", plant.FIRST_STEP, one) for n, one in enumerate(many)]
    names = [f"c{n}" for n in range(many[0].shape[1])]
    return train(history, names, plant.STEP_MS, max_steps=steps, budget_s=steps and 600, **options)


def pretrained(channels=4, device=None):
    """The base model, with nothing known."""
    return Imputer.load(device=device).bound([f"c{n}" for n in range(channels)], plant.STEP_MS)


def spans_of(values):
    """Every whole window of a series that starts where the plant does."""
    offsets = np.arange(0, len(values) - LAYOUT.span + 1, LAYOUT.window)
    taken = values[offsets[:, None] + np.arange(LAYOUT.span)]
    return Spans(LAYOUT, plant.FIRST_STEP + LAYOUT.context + offsets, taken)


def with_gaps(values, seed=0):
    """Scattered gaps, and an outage of 10 steps in each channel now and then."""
    rng = np.random.default_rng(seed)
    hidden = rng.random(values.shape) < 0.1
    hidden |= (rng.random((len(values), values.shape[1])) < 0.1).repeat(10, axis=0)[: len(values)]
    return np.where(hidden, np.nan, values)


def fill(model, values):
    filled = fill_spans(model, spans_of(values), max_gap=48)
    assert not any(filled.fallback)
    return filled.estimate


def versus_line(model, truth, gappy=None):
    """Each channel's error over the straight line's, and the share that the intervals cover."""
    gappy = with_gaps(truth) if gappy is None else gappy
    estimate, wanted = fill(model, gappy), spans_of(truth).values[:, OWN]
    line, hidden = straight_line(spans_of(gappy).values)[:, OWN], ~np.isnan(estimate.lo)
    ours, theirs = (
        np.where(hidden, np.abs(guess - wanted), 0).sum((0, 1)) for guess in (estimate.value, line)
    )
    covered = ((estimate.lo <= wanted) & (wanted <= estimate.hi))[hidden].mean()
    return (ours + 1e-9) / (theirs + 1e-9), covered


def streamed(model, values, revised=True, **settings):
    """Bands and flags by step, from spans as a stream cuts them: when final, or when first due."""
    config, info = WindowConfig(**settings), model.info
    layout, skipped = layout_for(config, info), plant.FIRST_STEP % config.window
    starts = np.arange(-skipped, len(values), layout.window)
    firsts = starts - layout.context
    spans = np.concatenate([cut(values[None], first, first + layout.span) for first in firsts])
    if not revised:
        spans[:, layout.due :] = np.nan
    carried = pd.DataFrame(values).ffill().to_numpy()
    before = np.concatenate([cut(carried[None], first - 1, first)[0] for first in firsts])
    max_gaps = config.max_gaps(info.channels, info.step_ms)
    filled = fill_spans(model, Spans(layout, plant.FIRST_STEP + starts, spans, before), max_gaps)
    steps = slice(skipped, skipped + len(values))
    bands = filled.estimate.bands.reshape(3, -1, values.shape[1])
    return bands[:, steps], np.vstack(filled.flags)[steps]
