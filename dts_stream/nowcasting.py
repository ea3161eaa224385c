"""The model call behind live rows: an estimate for the newest step, and a forecast from there."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.errors import reason_for
from dts_stream.filling import Filled, Forecast, MaxGap, fill_spans, forecast_after, view_of
from dts_stream.model.estimate import Estimate
from dts_stream.model.span import AHEAD, HISTORY
from dts_stream.model.view import Rows, View
from dts_stream.windows.batch import Spans

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)


def history_steps(context: int) -> int:
    """The steps that a live row depends on, its own included. `context` is the model's."""
    return min(context, HISTORY)


def nowcast(
    model: "Imputer", spans: Spans, max_gaps: MaxGap, horizon: int, forecasts: np.ndarray
) -> tuple[Filled, Forecast]:
    """Fill the last step of each span, and forecast from the next in the rows `forecasts` marks.

    The spans' layout is `Layout(history_steps - 1, 1, 0)`. Other rows' forecasts are NaN. What the
    nowcaster cannot give, such as a far horizon, is made as for a window.
    """
    view, start = view_of(model, spans), spans.start + 1
    made = _estimate(model, view, spans.start, horizon if horizon <= AHEAD else 0, forecasts)
    filled = fill_spans(model, spans, max_gaps, made=(view, made))
    ahead = Estimate.blank((len(spans), horizon, spans.values.shape[2]))
    fallback: list[str | None] = [None] * len(spans)
    if horizon and len(rows := np.flatnonzero(forecasts)):
        given = made.ahead.take(rows) if made.ahead else None
        history, before = spans.values[rows], None if spans.before is None else spans.before[rows]
        asked = forecast_after(model, history, start[rows], horizon, max_gaps, given, before)
        ahead.put(rows, asked.estimate)
        for row, reason in zip(rows, asked.fallback, strict=True):
            fallback[row] = reason
    return filled, Forecast(start, ahead, fallback)


def _estimate(
    model: "Imputer", view: View, now: np.ndarray, horizon: int, forecasts: np.ndarray
) -> Estimate:
    """The nowcaster's one pass, over the rows that lack a channel or need a forecast."""
    count, _, channels = view.values.shape
    wanted = np.isnan(view.values[:, -1])
    rows, which = np.nonzero(wanted)
    wanted[rows, which] = ~np.isnan(view.values[rows, :, which]).all(axis=1)
    wanted[np.asarray(forecasts, bool) & (horizon > 0)] = True

    def run(values: np.ndarray, rows: Rows) -> Estimate:
        return model.nowcast(values, now[rows], wanted[rows], horizon)

    made = Estimate.blank((count, 1, channels), horizon=horizon)
    if len(rows := np.flatnonzero(wanted.any(axis=1))):
        try:
            made.put(rows, view.estimate(run, rows))
        except Exception as error:
            log.warning("%d live rows are estimated as windows: %s", len(rows), reason_for(error))
    return made
