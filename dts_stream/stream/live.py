"""Live rows through the model and into messages, for the embedded worker and Beam alike."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.config import Config
from dts_stream.filling import Flag, Forecast
from dts_stream.formats.encode import Encoder, Message
from dts_stream.monitoring import metrics
from dts_stream.monitoring.live_audit import LiveAuditor
from dts_stream.nowcasting import nowcast
from dts_stream.stream.batching import gather
from dts_stream.windows.live_spans import LiveReady
from dts_stream.windows.readings import Heading, Ready

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models

FORECAST_STEPS = 4  # for which one forecast serves
_LEAST_KEPT_S = 10.0


class LiveRows(NamedTuple):
    messages: list[Message]
    # The times of the steps that get their first row: with a reading, and with none.
    measured_ms: list[float]
    missed_ms: list[float]

    def record_wait(self) -> None:
        """Call it once the broker has them."""
        now_ms = time.time() * 1000
        for row, times in (("measured", self.measured_ms), ("missed", self.missed_ms)):
            metrics.live_wait(row, (now_ms - np.array(times)) / 1000)


class _Made(NamedTuple):
    kind: str
    start: int
    bands: np.ndarray  # (3, time, channel)
    until: float  # on the monotonic clock, after which no row would take it


class LiveFiller:
    """Keeps each series' last forecast. A process that lacks one makes it anew."""

    def __init__(self, models: "Models", config: Config) -> None:
        self._models, self._config = models, config
        self._made: OrderedDict[str, _Made] = OrderedDict()
        self._auditor, self._lock = LiveAuditor() if config.metrics.audit_share else None, Lock()

    def process(self, parts: Iterable[LiveReady]) -> Iterator[LiveRows]:
        parts = list(parts)
        offline = {p.ready.headings[row][:2] for p in parts for row in p.offline.nonzero()[0]}
        for ready in gather(part.ready for part in parts):
            yield self._rows(ready, np.array([each[:2] in offline for each in ready.headings]))

    def _rows(self, ready: Ready, offline: np.ndarray) -> LiveRows:
        model, (step_ms, channels) = self._models.serving(ready.kind), ready.kind.schema
        windows, kind = self._config.windows, ready.kind.id
        kept = [self._kept(kind, heading) for heading in ready.headings]
        wanted = np.array(list(map(self._is_due, kept, ready.headings))) & ~offline
        with metrics.stage("live"):
            max_gaps = windows.max_gaps(channels, step_ms)
            filled, forecast = nowcast(model, ready.spans, max_gaps, windows.horizon, wanted)
        if self._auditor:
            with metrics.stage("audit"):
                self._auditor.audit(ready, model.info, filled, forecast)
        # At the very end of `max_gap` there is no new forecast, and the last one serves.
        new = ~np.isnan(forecast.estimate.value).all(axis=(1, 2))
        self._keep(ready, kind, forecast, np.flatnonzero(new).tolist())
        for row in np.flatnonzero(~(new | offline)).tolist():
            if made := self._kept(kind, ready.headings[row]) or kept[row]:
                forecast.start[row], forecast.estimate.bands[:, row] = made.start, made.bands
        with metrics.stage("encode"):
            encoder = Encoder.of(self._config, model.info.id, channels, step_ms)
            messages = list(encoder.live(ready, filled, forecast, offline))
        metrics.live_rows(len(messages), int(offline.sum()))
        times = np.array([heading.due_ms for heading in ready.headings])
        measured = (filled.flags == Flag.MEASURED).any(axis=(1, 2))
        return LiveRows(messages, times[measured].tolist(), times[~measured].tolist())

    def _kept(self, kind: str, heading: Heading) -> _Made | None:
        """The series' forecast, if it may serve this step."""
        made = self._made.get(heading.series)
        near = made and made.kind == kind and abs(heading.window - made.start) < FORECAST_STEPS
        return made if near else None

    def _is_due(self, made: _Made | None, heading: Heading) -> bool:
        """Each series has its own turn, so that a fleet's forecasts do not all fall on one step."""
        every, turn = min(FORECAST_STEPS, self._config.windows.horizon) or 1, hash(heading.series)
        return not made or (made.start - 1 + turn) // every < (heading.window + turn) // every

    def _keep(self, ready: Ready, kind: str, forecast: Forecast, rows: list[int]) -> None:
        now, starts = time.monotonic(), forecast.start.tolist()
        until = now + max(2 * FORECAST_STEPS * ready.kind.schema.step_ms / 1000, _LEAST_KEPT_S)
        with self._lock:
            for row in rows:
                series, bands = ready.headings[row].series, forecast.estimate.bands[:, row]
                has_newer = series in self._made and self._made[series].start > starts[row]
                if not (has_newer or forecast.fallback[row]):
                    self._made[series] = _Made(kind, starts[row], bands.copy(), until)
                    self._made.move_to_end(series)
            most = self._config.limits.series
            while self._made and (
                len(self._made) > most or next(iter(self._made.values())).until < now
            ):
                self._made.popitem(last=False)
