"""The live self-audit: hide measured values in a few windows, fill them, and score the fills."""

import threading
import time
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.filling import Flag, MaxGap, fill_spans
from dts_stream.model.kinds import nearest_turn
from dts_stream.monitoring import metrics
from dts_stream.windows.batch import Layout, Spans
from dts_stream.windows.gaps import straight_line

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

GAP_STEPS = (1, 2, 4, 8, 16)
BATCH_WINDOWS = 32
BATCH_WAIT_S = 10.0


@dataclass
class _Waiting:
    """A model call costs about as much for one window as for many, so the chosen ones gather."""

    windows: list[tuple[int, np.ndarray, int]] = field(default_factory=list)
    deadline: float = -np.inf


_waiting: defaultdict[tuple[str, Layout], _Waiting] = defaultdict(_Waiting)
_lock = threading.Lock()


def audit(model: "Imputer", spans: Spans, max_gap: MaxGap, share: float) -> None:
    """Score a share of the windows, on copies. A window's own content decides if it is one.

    A small fleet would take weeks to give a verdict that way, so a batch that has not filled
    in `BATCH_WAIT_S` is topped up with other windows.
    """
    if not share or not len(spans):
        return
    starts, own, now = spans.start.tolist(), spans.values[:, spans.layout.own], time.monotonic()
    digests = [zlib.crc32(own[row].tobytes(), start % 2**32) for row, start in enumerate(starts)]
    count = sum(digest < share * 2**32 for digest in digests)
    with _lock:
        waiting = _waiting[model.info.id, spans.layout]
        overdue = now >= waiting.deadline
        if overdue:
            count = max(count, BATCH_WINDOWS - len(waiting.windows))
        for row in np.argsort(digests)[:count]:
            waiting.windows.append((starts[row], spans.values[row].copy(), digests[row]))
        if not overdue and len(waiting.windows) < BATCH_WINDOWS:
            return
        firsts, copies, seeds = zip(*waiting.windows, strict=True)
        waiting.windows, waiting.deadline = [], now + BATCH_WAIT_S
    with metrics.stage("audit"):
        _score(model, Spans(spans.layout, np.array(firsts), np.stack(copies)), seeds, max_gap)


def _score(model: "Imputer", spans: Spans, seeds: tuple[int, ...], max_gap: MaxGap) -> None:
    own, truth = spans.layout.own, spans.values[:, spans.layout.own]
    hidden = np.stack([_gap(seed, *truth.shape[1:]) for seed in seeds]) & ~np.isnan(truth)
    values = spans.values.copy()
    values[:, own][hidden] = np.nan
    filled = fill_spans(model, Spans(spans.layout, spans.start, values), max_gap)
    estimate = filled.estimate
    with np.errstate(all="ignore"):
        # Dividing by each span's spread lets channels and series of any scale add up.
        spread = np.ma.masked_invalid(spans.values).std(axis=1, keepdims=True).filled(0)
        moves = np.fmax.reduce(spans.values, axis=1) > np.fmin.reduce(spans.values, axis=1)
        guesses = np.stack([estimate.value, straight_line(values)[:, own]])
        truths = nearest_turn(truth, guesses, np.array([c.turn for c in model.info.columns]))
        ours, line = np.abs(guesses - truths) / spread
        scored = hidden & moves[:, None] & (filled.flags == Flag.IMPUTED) & np.isfinite(ours + line)
    inside = (estimate.lo <= truths[0]) & (truths[0] <= estimate.hi)
    totals = [np.where(scored, cells, 0).sum(axis=(0, 1)) for cells in (1, inside, ours, line)]
    for channel, *sums in zip(model.info.channels, *(t.tolist() for t in totals), strict=True):
        metrics.audited(channel, *sums)


def _gap(seed: int, window: int, channels: int) -> np.ndarray:
    """(window, channel), True in one run of steps: of every channel, or of about a third."""
    rng = np.random.default_rng(seed)
    length = min(rng.choice(GAP_STEPS), window)
    first = rng.integers(window - length + 1)
    count = rng.choice([channels, -(-channels // 3)])
    gap = np.zeros((window, channels), bool)
    gap[first : first + length, rng.permutation(channels)[:count]] = True
    return gap
