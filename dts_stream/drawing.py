"""Sample paths through the gaps of spans."""

from typing import TYPE_CHECKING

import numpy as np

from dts_stream import long_gaps
from dts_stream.filling import Flag, MaxGap, fill_spans
from dts_stream.model import kinds
from dts_stream.model.estimate import Z90
from dts_stream.model.view import View
from dts_stream.windows.batch import Spans

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

# A long gap's errors lose their likeness over a third of it, and over no fewer steps than these.
_MEMORY = 16


def draw_spans(model: "Imputer", spans: Spans, max_gap: MaxGap, count: int) -> np.ndarray:
    """Joint draws of each window, (batch, count, time, channel); NaN where a fill is `missing`.

    Across a long gap they wander about its estimate, each channel on its own.
    """
    own, columns = spans.layout.own, model.info.columns
    view = View.of(spans.values, slice(0, spans.layout.due), columns, spans.before)
    drawn = model.paths(view.tame(slice(None)), spans.start, own, count)
    limits = np.broadcast_to(max_gap, len(columns))
    for piece in long_gaps.in_windows(model, spans, view.values, limits):
        column, (value, lo, hi) = columns[piece.channel], piece.bands
        seed = [int(spans.start[piece.row]) % 2**63, piece.place.start, piece.channel]
        noise = _wander(np.random.default_rng(seed), count, len(value)) / Z90
        if column.kind in ("counter", "state"):  # one rank throughout keeps a counter from falling
            noise = noise[:, :1].clip(-1, 1)
            noise = np.trunc(noise) if column.kind == "state" else noise
        paths = (value + noise * np.where(noise < 0, value - lo, hi - value))[..., None]
        if column.kind in ("gauge", "angle"):
            paths = kinds.plausible(paths, [column])
        drawn[piece.row, :, piece.place, piece.channel] = paths[..., 0]
    filled = fill_spans(model, spans, max_gap)
    estimated = (filled.flags != Flag.MISSING) & np.isnan(view.values[:, own])
    return np.where(estimated[:, None], drawn, view.values[:, None, own])


def _wander(rng: np.random.Generator, count: int, steps: int) -> np.ndarray:
    """(count, steps) of a stationary Ornstein-Uhlenbeck process with variance 1."""
    noise, keep = rng.standard_normal((count, steps)), np.exp(-1 / max(steps / 3, _MEMORY))
    for step in range(1, steps):
        noise[:, step] = keep * noise[:, step - 1] + np.sqrt(1 - keep**2) * noise[:, step]
    return noise
