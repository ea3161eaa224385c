"""The model call behind live rows: an estimate for the newest step, and a forecast from there."""

from typing import TYPE_CHECKING

import numpy as np

from dts_stream.filling import Filled, Forecast, MaxGap, fill_spans, forecast_after
from dts_stream.model.estimate import Estimate
from dts_stream.windows.batch import Spans

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer


def history_steps(context: int) -> int:
    """The steps that a live row depends on, its own included. `context` is the model's."""
    return context


def nowcast(
    model: "Imputer", spans: Spans, max_gaps: MaxGap, horizon: int, forecasts: np.ndarray
) -> tuple[Filled, Forecast]:
    """Fill the last step of each span, and forecast from the next in the rows `forecasts` marks.

    The spans' layout is `Layout(history_steps - 1, 1, 0)`. Other rows' forecasts are NaN.
    """
    filled, start = fill_spans(model, spans, max_gaps), spans.start + 1
    ahead = Estimate.blank((len(spans), horizon, spans.values.shape[2]))
    fallback: list[str | None] = [None] * len(spans)
    if horizon and len(rows := np.flatnonzero(forecasts)):
        before = None if spans.before is None else spans.before[rows]
        made = forecast_after(
            model, spans.values[rows], start[rows], horizon, max_gaps, None, before
        )
        ahead.put(rows, made.estimate)
        for row, reason in zip(rows, made.fallback, strict=True):
            fallback[row] = reason
    return filled, Forecast(start, ahead, fallback)
