"""The one model call that files and streams share: spans in, flagged windows and forecasts out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from dts_stream import long_gaps
from dts_stream.config.windows import WindowConfig
from dts_stream.errors import reason_for
from dts_stream.model import kinds
from dts_stream.model.estimate import Estimate, line_estimate
from dts_stream.model.folder import ModelInfo
from dts_stream.model.span import AHEAD, FADE, SPAN
from dts_stream.model.view import Rows, View
from dts_stream.windows.batch import Layout, Spans, cut
from dts_stream.windows.gaps import LONG, measured_within

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

MaxGap = int | Sequence[int]  # in steps: of all channels, or of each
_SEEN = SPAN - AHEAD  # steps of a forecast's history that the network sees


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
    suspect: np.ndarray  # (batch, window, channel) bool: measured, but trusted by no estimate


@dataclass(frozen=True)
class Forecast:
    """NaN for a channel whose last measurement is more than `max_gap` steps before `start`."""

    start: np.ndarray  # (batch,) int64, the first forecast step
    estimate: Estimate
    fallback: list[str | None]


def layout_for(config: WindowConfig, info: ModelInfo) -> Layout:
    """The span that this model's windows need."""
    return Layout.of(
        config, info.context, config.max_gaps(info.channels, info.step_ms), info.columns
    )


def view_of(model: "Imputer", spans: Spans) -> View:
    """What the network is shown of these spans."""
    info, layout = model.info, spans.layout
    seen = slice(layout.context - layout.near(info.context).context, layout.due)
    with model.host_cores() as each:
        return View.of(spans.values, seen, info.columns, spans.before, each)


def fill_spans(
    model: "Imputer",
    spans: Spans,
    max_gap: MaxGap,
    parts: bool = False,
    horizon: int = 0,
    made: tuple[View, Estimate] | None = None,
) -> Filled:
    """Fill each window. The network sees only those with something to estimate, or to decompose.

    With a `horizon`, the result may hold forecasts that spare `forecast_spans` its own pass.
    `made` is what `view_of` gives, and estimates at hand, which are completed in place.
    """
    layout, columns = spans.layout, model.info.columns
    near, limits = layout.near(model.info.context), np.broadcast_to(max_gap, len(columns))
    shape, own = (len(spans), layout.window, len(columns)), near.own
    view, estimate = made or (view_of(model, spans), Estimate.blank(shape, parts, horizon))
    reach = max(own.start - LONG, 0)
    observed = ~np.isnan(view.values[:, reach : own.stop])
    present, known = (
        np.ascontiguousarray(cells[:, own.start - reach :])
        for cells in (observed, measured_within(observed, limits.clip(max=LONG)))
    )
    pieces = long_gaps.in_windows(model, spans, view.values, limits)
    wanted = known & ~present
    for piece in pieces:
        wanted[piece.cells], known[piece.cells] = False, True

    def impute(values: np.ndarray, rows: Rows) -> Estimate:
        return model.impute(values, spans.start[rows], own, parts, horizon)

    fallback = _run(
        estimate,
        lambda rows: view.estimate(impute, rows),
        lambda rows: line_estimate(view.tame(rows), own),
        wanted,
        known if parts else None,
    )
    ways = np.array([Flag.IMPUTED if why is None else Flag.FALLBACK for why in fallback], np.uint8)
    flags = wanted * ways[:, None, None] + ~known * np.uint8(Flag.MISSING)
    _lay(pieces, estimate, fallback)
    for piece in pieces:
        flags[piece.cells] = Flag.FALLBACK if piece.fallback else Flag.IMPUTED
    np.fmax(estimate.value, view.values[:, own], out=estimate.value)  # one of the two is NaN
    for channel in kinds.held(columns):
        standing = present[..., channel] & np.isnan(spans.values[:, layout.own, channel])
        flags[standing, channel] = Flag.IMPUTED
        estimate.bands[1:, standing, channel] = estimate.value[standing, channel]
    if estimate.parts is not None:  # the residual is all that is left, so that the parts add up
        estimate.parts[..., 2] = estimate.value - estimate.parts[..., 0] - estimate.parts[..., 1]
    return Filled(estimate, flags, fallback, view.suspect(own))


def forecast_spans(
    model: "Imputer", spans: Spans, horizon: int, max_gap: MaxGap, filled: Filled | None = None
) -> Forecast:
    """Forecast from the step after the newest reading in each span, up to its lookahead's end."""
    layout, made = spans.layout, filled.estimate.ahead if filled else None
    history, stop = spans.values[:, : layout.due], np.full(len(spans), layout.due)
    if len(early := np.flatnonzero(np.isnan(history[:, -1]).all(axis=1))):
        stop[early] -= (~np.isnan(history[early])).any(axis=2)[:, ::-1].argmax(axis=1)
        index = stop[early, None] + np.arange(-layout.due, 0)
        history = history.copy()
        history[early] = np.where(index[..., None] < 0, np.nan, history[early[:, None], index])
        if made:
            made.value[early] = np.nan
    start = spans.start - layout.context + stop
    return forecast_after(model, history, start, horizon, max_gap, made, spans.before)


def forecast_after(
    model: "Imputer",
    history: np.ndarray,
    start: np.ndarray,
    horizon: int,
    max_gap: MaxGap,
    made: Estimate | None = None,
    before: np.ndarray | None = None,
) -> Forecast:
    """Forecast from the steps `start`, which directly follow `history` (batch, time, channel).

    `made` is completed in place, where some rows are at hand. `before` is as in `Spans`.
    """
    columns, length = model.info.columns, history.shape[1]
    limits, seen = np.broadcast_to(max_gap, len(columns)), slice(max(length - _SEEN, 0), length)
    recent = kinds.hold(history, columns, before)[:, -LONG:]
    inside = np.arange(recent.shape[1], 0, -1)[:, None] <= limits.clip(1)
    wanted = (~np.isnan(recent) & inside).any(axis=1, keepdims=True).repeat(horizon, axis=1)
    ahead = Spans(Layout(length, horizon, 0), start, history)
    pieces = long_gaps.in_forecasts(model, ahead, limits)
    for piece in pieces:
        wanted[piece.cells] = piece.share < 1
    view = cache(lambda: View.of(history, seen, columns, before))

    def forecast(values: np.ndarray, rows: Rows) -> Estimate:
        near = model.forecast(values, start[rows], min(horizon, FADE.stop))
        later = (0, 0), (0, 0), (0, max(horizon - FADE.stop, 0)), (0, 0)
        return replace(near, bands=np.pad(near.bands, later, "edge"))

    def hold(rows: np.ndarray) -> Estimate:
        future = slice(seen.stop - seen.start, seen.stop - seen.start + horizon)
        return line_estimate(cut(view().tame(rows), 0, future.stop), future)

    estimate = made or Estimate.blank(wanted.shape)
    fallback = _run(estimate, lambda rows: view().estimate(forecast, rows), hold, wanted)
    _lay(pieces, estimate, fallback)
    return Forecast(start, estimate, fallback)


def _lay(pieces: list[long_gaps.Piece], estimate: Estimate, fallback: list[str | None]) -> None:
    for piece in pieces:
        bands = estimate.bands[:, *piece.cells]
        bands[:] = np.where(
            piece.share < 1, bands + piece.share * (piece.bands - bands), piece.bands
        )
        fallback[piece.row] = fallback[piece.row] or piece.fallback
        if estimate.parts is not None:
            estimate.parts[*piece.cells, 0] = piece.bands[0] - piece.season
            estimate.parts[*piece.cells, 1] = piece.season


def _run(
    result: Estimate,
    model: Callable[[Rows], Estimate],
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
            reason = reason_for(error)
    if len(rows):
        log.warning("%d windows fall back to a straight line: %s", len(rows), reason)
        result.put(rows, simple(rows))
        for row in rows:
            fallback[row] = reason
    result.bands[:] *= np.array([np.nan, 1]).take(wanted)  # far quicker than assigning by a mask
    if result.parts is not None and parts is not None:
        result.parts[~parts] = np.nan
    return fallback
