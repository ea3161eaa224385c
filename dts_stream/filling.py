"""The one model call that files and streams share: spans in, flagged windows and forecasts out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.model.estimate import Estimate, line_estimate
from dts_stream.windows.batch import Spans
from dts_stream.windows.gaps import measured_within

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)


class Flag(IntEnum):
    MEASURED = 0
    IMPUTED = 1
    FALLBACK = 2
    MISSING = 3


FLAG_NAMES = tuple(flag.name.lower() for flag in Flag)


@dataclass(frozen=True)
class Filled:
    """`estimate.value` holds the measurements too; `lo` and `hi` are NaN except on estimates."""

    estimate: Estimate
    flags: np.ndarray  # (batch, window, channel) uint8, of Flag
    fallback: list[str | None]  # for each window, why the model could not run


@dataclass(frozen=True)
class Forecast:
    """NaN for a channel whose last measurement is more than `max_gap` steps before `start`."""

    start: np.ndarray  # (batch,) int64, the first forecast step
    estimate: Estimate
    fallback: list[str | None]


def fill_spans(
    model: "Imputer", spans: Spans, max_gap: int, parts: bool = False, horizon: int = 0
) -> Filled:
    """Fill each window. The model sees only those with something to estimate, or to decompose.

    With a `horizon`, the result may hold forecasts that spare `forecast_spans` its own pass.
    """
    own = spans.layout.own
    reach = max(own.start - max_gap, 0)
    observed = ~np.isnan(spans.values[:, reach : own.stop])
    measured, known = (
        np.ascontiguousarray(cells[:, own.start - reach :])
        for cells in (observed, measured_within(observed, max_gap))
    )
    wanted, estimate = known & ~measured, Estimate.blank(known.shape, parts, horizon)
    fallback = _run(
        estimate,
        lambda rows: model.impute(spans.values[rows], spans.start[rows], own, parts, horizon),
        lambda rows: line_estimate(spans.values[rows], own),
        wanted,
        known if parts else None,
    )
    np.fmax(estimate.value, spans.values[:, own], out=estimate.value)  # one of the two is NaN
    ways = np.array([Flag.IMPUTED if why is None else Flag.FALLBACK for why in fallback], np.uint8)
    flags = wanted * ways[:, None, None] + ~known * np.uint8(Flag.MISSING)
    return Filled(estimate, flags, fallback)


def forecast_spans(
    model: "Imputer", spans: Spans, horizon: int, max_gap: int, filled: Filled | None = None
) -> Forecast:
    """Forecast from the step after the newest reading in each span."""
    layout, history, made = spans.layout, spans.values, filled.estimate.ahead if filled else None
    stop = np.full(len(spans), layout.span)
    if len(early := np.flatnonzero(np.isnan(history[:, -1]).all(axis=1))):
        stop[early] -= (~np.isnan(history[early])).any(axis=2)[:, ::-1].argmax(axis=1)
        index = stop[early, None] + np.arange(-layout.span, 0)
        history = history.copy()
        history[early] = np.where(index[..., None] < 0, np.nan, history[early[:, None], index])
        if made:
            made.value[early] = np.nan
    start = spans.start - layout.context + stop
    return forecast_after(model, history, start, horizon, max_gap, made)


def forecast_after(
    model: "Imputer",
    history: np.ndarray,
    start: np.ndarray,
    horizon: int,
    max_gap: int,
    made: Estimate | None = None,
) -> Forecast:
    """Forecast from the steps `start`, which directly follow `history` (batch, time, channel).

    `made` is completed in place, where some rows are at hand.
    """
    length = history.shape[1]
    alive = ~np.isnan(history[:, -max(max_gap, 1) :]).all(axis=1, keepdims=True)
    wanted = alive.repeat(horizon, axis=1)

    def hold(rows: np.ndarray) -> Estimate:
        padded = np.pad(history[rows], ((0, 0), (0, horizon), (0, 0)), constant_values=np.nan)
        return line_estimate(padded, slice(length, length + horizon))

    estimate = made or Estimate.blank(wanted.shape)
    fallback = _run(
        estimate, lambda rows: model.forecast(history[rows], start[rows], horizon), hold, wanted
    )
    return Forecast(start, estimate, fallback)


def _run(
    result: Estimate,
    model: Callable[[np.ndarray | slice], Estimate],
    simple: Callable[[np.ndarray], Estimate],
    wanted: np.ndarray,
    parts: np.ndarray | None = None,
) -> list[str | None]:
    """Estimate the wanted cells that `result` lacks: by the model, or simply where that fails.

    Returns the reason for each row where it did.
    """

    def lacking(cells: np.ndarray) -> np.ndarray:
        sound = np.isfinite(result.bands).all(axis=0)
        broken = ~np.isfinite(result.strength + result.residual)
        return np.flatnonzero((cells & ~sound).any(axis=(1, 2)) | broken)

    fallback: list[str | None] = [None] * len(wanted)
    rows = lacking(wanted if parts is None else parts)
    if len(rows):
        try:
            chosen = slice(None) if len(rows) == len(wanted) else rows  # a slice copies nothing
            result.put(chosen, model(chosen))
            rows = lacking(wanted)
            reason = "the model gave a value that is not finite"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if len(rows):
        log.warning("%d windows fall back to a straight line: %s", len(rows), reason)
        result.put(rows, simple(rows))
        for row in rows:
            fallback[row] = reason
    result.bands[:] *= np.array([np.nan, 1]).take(wanted)  # far quicker than assigning by a mask
    if result.parts is not None and parts is not None:
        result.parts[~parts] = np.nan
    return fallback
