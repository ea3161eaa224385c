"""When each discovered kind of device gets a new fit. It runs beside the stream, on one core."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from dts_stream.errors import reason_for
from dts_stream.fleet.contest import hold_contest
from dts_stream.fleet.recent import Recent
from dts_stream.fleet.registry import Files
from dts_stream.model.imputer import Imputer
from dts_stream.monitoring import metrics
from dts_stream.windows.readings import DeviceKind, Ready

log = logging.getLogger(__name__)

FIRST_ROWS = 512  # with fewer, a fit gains nothing on what each window's own context shows
GROWTH, MOST_NEW_ROWS = 0.4, 1024  # new rows that make another fit due: a share of all, or so many
DRIFT = 1.15  # times the error at the last fit: when the audit finds more, one is due at once
DUTY = 0.2  # of one core's time
MOST_KINDS = 256  # that are learned at once, each from up to 1 MB of readings
GONE_STEPS = 256  # of silence, after which a kind may give its place to another


@dataclass
class _Pupil:
    kind: DeviceKind
    recent: Recent
    error: float = math.nan  # by the last contest
    drifting: bool = False
    at: float = 0.0  # of the last contest
    heard_at: float = 0.0

    @property
    def due(self) -> bool:
        usual = min(GROWTH * self.recent.rows, MOST_NEW_ROWS)
        return self.recent.fresh >= max(FIRST_ROWS, 0 if self.drifting else usual)

    @property
    def present(self) -> bool:
        return time.monotonic() - self.heard_at < GONE_STEPS * self.kind.schema.step_ms / 1000


class Learner:
    def __init__(self) -> None:
        self._pupils: dict[str, _Pupil] = {}
        self._lock, self._rest_until = threading.Lock(), 0.0

    def note(self, ready: Ready, kind_id: str, audited: float) -> None:
        """`audited` is the serving model's recent error, as a share of a straight line's."""
        with self._lock:
            if not (pupil := self._pupils.get(kind_id)):
                if len(self._pupils) >= MOST_KINDS:
                    self._pupils = {key: each for key, each in self._pupils.items() if each.present}
                if len(self._pupils) >= MOST_KINDS:
                    return
                recent = Recent(ready.spans.layout.window, len(ready.kind.schema.channels))
                pupil = self._pupils[kind_id] = _Pupil(ready.kind, recent)
            pupil.recent.add(ready)
            pupil.heard_at = time.monotonic()
            pupil.drifting |= audited > DRIFT * pupil.error

    def learn(self, serving: Callable[[DeviceKind], Imputer]) -> dict[str, Files]:
        """Hold the contest that has waited longest, if one is due. Returns its winner, if any."""
        with self._lock:
            due = [pupil for pupil in self._pupils.values() if pupil.due]
            if not due or time.monotonic() < self._rest_until:
                return {}
            pupil = min(due, key=lambda each: each.at)
            windows, pupil.drifting = pupil.recent.take(), False
        began, kind = time.thread_time(), pupil.kind
        try:
            verdict = hold_contest(kind, windows, serving(kind))
        except Exception as error:
            log.info("the kind %s was not fitted: %s", kind.id, reason_for(error))
            metrics.refit("failed")
            return {}
        finally:
            pupil.at = time.monotonic()
            self._rest_until = pupil.at + (time.thread_time() - began) * (1 / DUTY - 1)
        pupil.drifting, pupil.error = verdict.error > DRIFT * pupil.error, verdict.error
        metrics.refit("won" if verdict.winner else "lost")
        if not verdict.winner:
            return {}
        with self._lock:
            pupil.recent.forget(windows[: verdict.outdated])
        log.info(
            "the kind %s has a new model, at %.2f of a straight line's error",
            kind.id,
            verdict.error,
        )
        return {kind.id: Files(*verdict.winner.files())}
