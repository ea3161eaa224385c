"""Fit candidates to a kind's recent readings, and set them against the serving model.

The newest windows are kept from the fit. Values are hidden in them, and every model fills those.
"""

from typing import NamedTuple

import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.fleet.recent import Window, stretches
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.kinds import infer_kinds
from dts_stream.model.guided import GuidedModel
from dts_stream.model.imputer import Imputer
from dts_stream.model.span import LEAD, MARGIN, PAST, WINDOW
from dts_stream.model.training import train
from dts_stream.monitoring.audit import score
from dts_stream.windows.batch import Layout, Series, Spans, cut
from dts_stream.windows.gaps import LONG
from dts_stream.windows.readings import DeviceKind

HELD_OUT, MOST_HELD_OUT = 0.2, 512  # a share of the rows, and rows: no model may have seen them
TRIALS = 256  # windows with a gap each; two models' errors on them differ by about 1% by chance
LEAST_GAIN = 0.005  # of the error: less is not worth a new version
AFTER_DRIFT = 2048, 512  # the newest rows, for further candidates
# A candidate that knows under half the rows that its rival does must win by more, over enough
# blocks of time to tell: a spell that suits it would otherwise undo weeks. With so many rows it is
# one standard error more. With 400 it is 2.5, and with 2,000, when little is at stake, a half.
_FAIR_ROWS, _FEWEST_BLOCKS = 1000, 8
_LAYOUT = Layout(PAST + LEAD, WINDOW, MARGIN)


class Verdict(NamedTuple):
    winner: Imputer | None  # None where the serving model stays
    error: float  # the best model's, as a share of a straight line's
    outdated: int = 0  # the oldest windows, without which the winner did better


class Entry(NamedTuple):
    """By what it saves of the line's error, so that a value which it fails on gains it nothing."""

    model: Imputer
    saved: np.ndarray  # (block,)
    linear: float

    @property
    def error(self) -> float:
        return float(1 - self.saved.sum() / self.linear) if self.linear else np.nan

    def beats(self, rival: "Entry") -> bool:
        gains, needed = self.saved - rival.saved, LEAST_GAIN * (rival.linear - rival.saved.sum())
        if 2 * (rows := _rows_known(self.model)) < _rows_known(rival.model):
            if len(gains) < _FEWEST_BLOCKS:
                return False
            needed += _FAIR_ROWS / max(rows, 1) * gains.std(ddof=1) * len(gains) ** 0.5
        return bool(self.linear and gains.sum() > needed)


class Trials:
    """Spans whose own rows lie in the windows `held_out`, which are among `windows`."""

    def __init__(self, windows: list[Window], held_out: list[Window]) -> None:
        whole, places = stretches(windows), list[tuple[int, int]]()
        for part in stretches(held_out):
            index = max(
                n
                for n, each in enumerate(whole)
                if each.key == part.key and each.start <= part.start
            )
            last = max(len(part.values) - WINDOW, 0)
            places += [(index, part.start + row) for row in range(0, last + 1, 2)]
        chosen = np.random.default_rng(len(windows)).choice(places, TRIALS)
        values = []
        for index, step in chosen.tolist():
            first = step - whole[index].start - _LAYOUT.context
            values.append(cut(whole[index].values[None], first, first + _LAYOUT.span)[0])
        self._spans = Spans(_LAYOUT, chosen[:, 1], np.array(values))
        self._block = np.unique(chosen // (1, WINDOW), axis=0, return_inverse=True)[1].ravel()

    def enter(self, model: Imputer) -> Entry:
        scores = score(model, self._spans, range(TRIALS), LONG)
        saved = np.bincount(self._block, (scores.linear - scores.error).sum(axis=1))
        return Entry(model, saved, float(scores.linear.sum()))


@np.errstate(all="ignore")
def hold_contest(kind: DeviceKind, windows: list[Window], serving: Imputer) -> Verdict:
    """`windows` are oldest first."""
    size = len(windows[0].values)
    end = len(windows) - max(min(int(HELD_OUT * len(windows)), MOST_HELD_OUT // size), 1)
    trials, outdated = Trials(windows, windows[end:]), 0
    best = holder = trials.enter(serving)
    counts = (-(-rows // size) for rows in AFTER_DRIFT)
    for first in 0, *(end - count for count in counts if 2 * count < end):
        entry = trials.enter(fit(kind, stretches(windows[first:end])))
        if entry.beats(holder) and entry.beats(best):
            best, outdated = entry, first
    if best is holder:
        return Verdict(None, holder.error)
    # The newest rows say most about those to come, so the winner is fitted to them too.
    final = trials.enter(fit(kind, stretches(windows[outdated:])))
    winner = final if final.error < best.error else best
    return Verdict(winner.model, best.error, outdated)


def fit(kind: DeviceKind, history: list[Series]) -> Imputer:
    """In closed form, on the CPU, which leaves a GPU to the stream."""
    (step_ms, channels), lengths = kind.schema, [len(each.values) for each in history]
    steps = np.concatenate([each.start + np.arange(len(each.values)) for each in history])
    values, owner = (
        np.concatenate([each.values for each in history]),
        np.repeat(range(len(history)), lengths),
    )
    grid = Grid(
        [each.key for each in history], step_ms, np.zeros(len(history), int), owner, steps, values
    )
    declared = {n: k for n, k in zip(channels, kind.kinds, strict=False) if k != ChannelConfig()}
    kinds = infer_kinds(channels, grid) | declared
    return train(history, channels, step_ms, budget_s=0, kinds=kinds, device="cpu")


def _rows_known(model: Imputer) -> float:
    groups = model.model.each_group() if isinstance(model.model, GuidedModel) else []
    return max((float(group.prior.rows) for group in groups), default=0)
