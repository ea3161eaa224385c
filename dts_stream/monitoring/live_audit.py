"""Score live estimates and forecasts against the readings that arrive after they went out."""

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.filling import Filled, Flag, Forecast
from dts_stream.model.kinds import held
from dts_stream.monitoring import metrics
from dts_stream.monitoring.audit import Scores, compare
from dts_stream.windows.gaps import previous_measured
from dts_stream.windows.readings import Ready

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

# Most estimates are never answered, so the oldest make room. A forecast keeps its place until it
# is scored, or until so many rows have gone by that its series must have stopped.
MOST_ESTIMATES, MOST_FORECASTS, _FORECAST_ROWS = 4096, 128, 1_000_000


class _Claim(NamedTuple):
    kind: str
    first: int  # step
    bands: np.ndarray  # (3, time, channel), NaN where nothing was estimated
    last: np.ndarray  # (channel,) the last value that had been measured
    made_at: int = 0  # in rows seen


class LiveAuditor:
    def __init__(self) -> None:
        self._estimates: OrderedDict[tuple[str, int], _Claim] = OrderedDict()
        self._forecasts: OrderedDict[str, _Claim] = OrderedDict()
        self._rows, self._lock = 0, threading.Lock()

    def audit(self, ready: Ready, info: "ModelInfo", filled: Filled, forecast: Forecast) -> None:
        """Settle the claims that these rows answer, and note those that they make."""
        kind, values, answered = ready.kind.id, ready.spans.values, []
        estimated = (filled.flags == Flag.IMPUTED).any(axis=(1, 2)).tolist()
        ahead = forecast.estimate.bands[:, :, : values.shape[1] // 2]
        foretold = (~np.isnan(ahead[0]).all(axis=(1, 2))).tolist()
        last = np.take_along_axis(values, previous_measured(values == values)[:, -1:], 1)[:, 0]
        with self._lock:
            self._rows += len(ready)
            for row, (series, step, *_) in enumerate(ready.headings):
                if claim := self._estimates.pop((series, step), None):
                    answered.append(("live", claim, row))
                if estimated[row]:
                    bands = filled.estimate.bands[:, row].copy()
                    self._estimates[series, step] = _Claim(kind, step, bands, last[row].copy())
                claim = self._forecasts.get(series)
                if claim and step >= claim.first + claim.bands.shape[1] - 1:
                    answered.append(("forecast", self._forecasts.pop(series), row))
                elif not claim and foretold[row] and len(self._forecasts) < MOST_FORECASTS:
                    cells = ahead[:, row].copy(), last[row].copy()
                    self._forecasts[series] = _Claim(kind, step + 1, *cells, self._rows)
            self._make_room()
        for what in ("live", "forecast"):
            if own := [(c, row) for name, c, row in answered if name == what and c.kind == kind]:
                metrics.live_audited(kind, what, *(s.sum() for s in _score(own, ready, info)))

    def _make_room(self) -> None:
        while len(self._estimates) > MOST_ESTIMATES:
            self._estimates.popitem(last=False)
        oldest = next(iter(self._forecasts.values()), None)
        if oldest and self._rows - oldest.made_at > _FORECAST_ROWS:
            self._forecasts.popitem(last=False)


def _score(answered: list[tuple[_Claim, int]], ready: Ready, info: "ModelInfo") -> Scores:
    """Beside the last value."""
    bands = np.stack([claim.bands for claim, _ in answered], axis=1)
    last = np.stack([claim.last for claim, _ in answered])[:, None]
    spans, length = ready.spans.values[[row for _, row in answered]], bands.shape[2]
    truth = np.stack([ready.spans.take(row, c.first, c.first + length) for c, row in answered])
    truth[..., held(info.columns)] = np.nan
    return compare(bands, last, truth, spans, info.columns)
