"""The one model call that files and streams share: spans in, flagged windows and forecasts out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.model.estimate import Estimate, line_estimate
from dts_stream.windows.batch import Spans
from dts_stream.windows.gaps import previous_measured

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


def fill_spans(model: "Imputer", spans: Spans, max_gap: int, parts: bool = False) -> Filled:
    """Fill each window. The model sees only those with something to estimate, or to decompose."""
    own = spans.layout.own
    reach = max(own.start - max_gap, 0)
    observed = ~np.isnan(spans.values[:, reach : own.stop])
    previous = previous_measured(observed)[:, own.start - reach :]
    age = np.arange(own.start - reach, own.stop - reach)[:, None] - previous
    measured, known = age == 0, (previous >= 0) & (age <= max_gap)
    estimate, fallback = _run(
        lambda rows: model.impute(spans.values[rows], spans.start[rows], own, parts),
        lambda rows: line_estimate(spans.values[rows], own),
        wanted=known & ~measured,
        parts=known if parts else None,
    )
    np.copyto(estimate.value, spans.values[:, own], where=measured)
    failed = np.array([reason is not None for reason in fallback], bool)[:, None, None]
    flags = np.select(
        [measured, ~known, failed], [Flag.MEASURED, Flag.MISSING, Flag.FALLBACK], Flag.IMPUTED
    )
    return Filled(estimate, flags.astype(np.uint8), fallback)


def forecast_spans(model: "Imputer", spans: Spans, horizon: int, max_gap: int) -> Forecast:
    """Forecast from the step after the newest reading in each span."""
    layout = spans.layout
    stop = layout.span - (~np.isnan(spans.values)).any(axis=2)[:, ::-1].argmax(axis=1)
    index = stop[:, None] + np.arange(-layout.span, 0)
    history = spans.values[np.arange(len(spans))[:, None], index.clip(0)]
    history[index < 0] = np.nan
    return forecast_after(model, history, spans.start - layout.context + stop, horizon, max_gap)


def forecast_after(
    model: "Imputer", history: np.ndarray, start: np.ndarray, horizon: int, max_gap: int
) -> Forecast:
    """Forecast from the steps `start`, which directly follow `history` (batch, time, channel)."""
    length = history.shape[1]
    alive = ~np.isnan(history[:, -max(max_gap, 1) :]).all(axis=1, keepdims=True)

    def hold(rows: np.ndarray) -> Estimate:
        padded = np.pad(history[rows], ((0, 0), (0, horizon), (0, 0)), constant_values=np.nan)
        return line_estimate(padded, slice(length, length + horizon))

    estimate, fallback = _run(
        lambda rows: model.forecast(history[rows], start[rows], horizon),
        hold,
        wanted=alive.repeat(horizon, axis=1),
    )
    return Forecast(start, estimate, fallback)


def _run(
    model: Callable[[np.ndarray], Estimate],
    simple: Callable[[np.ndarray], Estimate],
    wanted: np.ndarray,
    parts: np.ndarray | None = None,
) -> tuple[Estimate, list[str | None]]:
    """Estimate the wanted cells by the model, or by the simple method in rows where it fails."""
    result = Estimate.blank(wanted.shape, parts is not None)
    fallback: list[str | None] = [None] * len(wanted)
    rows = np.flatnonzero((wanted if parts is None else parts).any(axis=(1, 2)))
    if len(rows):
        try:
            result.put(rows, model(rows))
            sound = np.isfinite(result.value) & np.isfinite(result.lo) & np.isfinite(result.hi)
            broken = ~np.isfinite(result.strength + result.residual)
            rows = np.flatnonzero((wanted & ~sound).any(axis=(1, 2)) | broken)
            reason = "the model gave a value that is not finite"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if len(rows):
        log.warning("%d windows fall back to a straight line: %s", len(rows), reason)
        result.put(rows, simple(rows))
        for row in rows:
            fallback[row] = reason
    for array in (result.value, result.lo, result.hi):
        array[~wanted] = np.nan
    if result.parts is not None and parts is not None:
        result.parts[~parts] = np.nan
    return result, fallback
