"""Fit a candidate to a kind's recent readings, and set it against the serving model.

The newest part of each stretch is kept from the fit. Values are hidden in it, and both fill them.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.kinds import infer_kinds
from dts_stream.model.span import LEAD, MARGIN, PAST, WINDOW
from dts_stream.monitoring.audit import score
from dts_stream.windows.batch import Layout, Series, Spans, cut
from dts_stream.windows.gaps import LONG
from dts_stream.windows.readings import DeviceKind

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

HELD_OUT, MOST_HELD_OUT = 0.2, 1024  # a share of the rows, and rows: they must be recent
TRIALS = 256  # windows with a gap each; two models' errors on them differ by about 1% by chance
# Each candidate's share of the rows, newest first, and how far it must beat the best before it.
# The later ones are for a drift. As their win discards the older rows, it must be clear.
CANDIDATES = (1, 0.99), (0.3, 0.97), (0.1, 0.97)
LEAST_ROWS = 400
_LAYOUT = Layout(PAST + LEAD, WINDOW, MARGIN)


class Verdict(NamedTuple):
    winner: "Imputer | None"  # None where the serving model stays
    error: float  # the best model's, as a share of a straight line's
    share: float = 1  # of the readings, that the winner was fitted to


def hold_contest(kind: DeviceKind, stretches: list[Series], serving: "Imputer") -> Verdict:
    rows = sum(len(each.values) for each in stretches)
    held_out = min(HELD_OUT, MOST_HELD_OUT / rows)
    ends = [len(each.values) - int(held_out * len(each.values)) for each in stretches]
    if not len(trials := _trials(stretches, ends)):
        return Verdict(None, np.nan)
    best = Verdict(None, _error(serving, trials))
    for share, margin in CANDIDATES:
        if share < 1 and share * sum(ends) < LEAST_ROWS:
            break
        firsts = (int((1 - share) * end) for end in ends)
        history = [
            Series(each.key, each.start + first, each.values[first:end])
            for each, first, end in zip(stretches, firsts, ends, strict=True)
        ]
        candidate = fit(kind, history)
        if (error := _error(candidate, trials)) < margin * best.error:
            best = Verdict(candidate, error, share)
    return best


def fit(kind: DeviceKind, history: list[Series]) -> "Imputer":
    """In closed form, on the CPU, which leaves a GPU to the stream."""
    from dts_stream.model.training import train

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


def _trials(stretches: list[Series], ends: list[int]) -> Spans:
    places = [
        (each, at)
        for each, end in zip(stretches, ends, strict=True)
        for at in range(end, len(each.values) - WINDOW + 1, 2)
    ]
    rng = np.random.default_rng(len(places))
    chosen = [places[index] for index in rng.integers(len(places), size=TRIALS)] if places else []
    values = [
        cut(each.values[None], at - _LAYOUT.context, at - _LAYOUT.context + _LAYOUT.span)[0]
        for each, at in chosen
    ]
    return Spans(_LAYOUT, np.array([each.start + at for each, at in chosen]), np.array(values))


def _error(model: "Imputer", trials: Spans) -> float:
    scores = score(model, trials, range(len(trials)), LONG)
    return float(scores.error.sum() / max(scores.linear.sum(), 1e-12))
