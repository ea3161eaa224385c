"""Every metric, and the calls that record them: one call a batch, from any thread."""

import threading
import time
from collections import Counter as Tally
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, get_args

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from dts_stream.filling import FLAG_NAMES, Filled, Forecast

Stage = Literal["decode", "window", "model", "encode", "publish", "audit", "live"]

MAX_REASONS, MAX_KINDS, MAX_AUDITED = 32, 64, 1024  # label values; any more count as "other"
_AUDITED, _LIVE = ("kind", "channel"), ("kind", "estimate")
LEVEL_EXPIRY_S = 120.0

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_WAITS = (*_SECONDS[4:-1], 120, 300, 600, 1800, 3600)  # a missed step waits for half a step
_SCALED = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 2, 5)
_SIZES = tuple(2**power for power in range(13))


class _Level:
    """A gauge that sums what its parts, such as shards or partitions, last reported.

    A runner moves a part to another worker without notice, so a report expires.
    """

    def __init__(self, gauge: Gauge) -> None:
        self._parts: dict[Hashable, tuple[float, float]] = {}
        self._lock = threading.Lock()
        gauge.set_function(self._total)

    def set(self, part: Hashable, value: float) -> None:
        with self._lock:
            self._parts[part] = value, time.monotonic()

    def _total(self) -> float:
        oldest = time.monotonic() - LEVEL_EXPIRY_S
        with self._lock:
            self._parts = {part: got for part, got in self._parts.items() if got[1] >= oldest}
            return sum(value for value, _ in self._parts.values())


class _Metrics:
    """The numbers of one run, in a registry apart from any that the host program has."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.reasons: set[str] = set()
        self.serving: dict[str, tuple[str, str]] = {}  # by kind, the model and its device
        self.channels: set[tuple[str, str]] = set()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "dts", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, "dts", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, text, labels, "dts", registry=registry, buckets=buckets)

        self.messages = counter("messages", "Input messages read.")
        self.readings = counter("readings", "Channel values decoded from them.")
        self.late = counter("late_readings", "Readings that came after their window went out.")
        self.dead = counter("dead_letters", "Messages sent to the dead letters.", "reason")
        self.lost = counter("lost_messages", "Input that Kafka deleted before it was read.")
        self.rejected = counter("rejected_values", "Input values turned into gaps.", "reason")
        self.windows = counter("windows", "Windows filled, revisions included.")
        self.values = counter("values", "Values in those windows.", "flag")
        self.suspects = counter("suspect_values", "Measurements in them that no estimate trusts.")
        self.latency = histogram("window_latency_seconds", "From due to sent.", _SECONDS)
        self.inference = histogram("inference_seconds", "Model time for a batch.", _SECONDS)
        self.stage = histogram("stage_seconds", "A stage's time for a batch.", _SECONDS, "stage")
        self.batch = histogram("batch_windows", "Windows in a batch.", _SIZES)
        self.strength = histogram("guidance_strength", "Size of guidance's correction.", _SCALED)
        self.residual = histogram("guidance_residual", "Error before guidance.", _SCALED)
        self.lag = _Level(gauge("lag_messages", "Input messages not yet read."))
        self.polled = gauge("poll_timestamp_seconds", "When the reader last reported its lag.")
        series = gauge("series", "Series held in state.", "state")
        self.live, self.silent = _Level(series.labels("live")), _Level(series.labels("silent"))
        self.model = gauge("model_info", "The model in use.", "kind", "model", "device")
        self.swaps = counter("model_swaps", "New versions of a model.", "result")
        self.refits = counter("refits", "Candidates fitted to a kind's readings.", "result")
        gauge("heartbeat_timestamp_seconds", "When these numbers were read.").set_function(
            time.time
        )
        self.hidden = counter("audit_values", "Measured values hidden and refilled.", *_AUDITED)
        self.covered = counter("audit_covered", "Those inside their 90% interval.", *_AUDITED)
        self.error = counter("audit_error", "Their scaled absolute error.", *_AUDITED, "method")
        self.live_rows = counter("live_rows", "Live rows sent, revisions included.")
        self.offline = counter("offline_rows", "Those that say that a series is offline.")
        self.wait = histogram(
            "live_wait_seconds", "From a step's time to its first row.", _WAITS, "step"
        )
        self.answered = counter("live_audit_values", "Estimates that were measured later.", *_LIVE)
        self.live_covered = counter("live_audit_covered", "Those inside their interval.", *_LIVE)
        self.live_error = counter("live_audit_error", "Their scaled error.", *_LIVE, "method")

        # A rate misses the first rise of a series that did not start at zero.
        for flag in FLAG_NAMES:
            self.values.labels(flag)
        for name in get_args(Stage):
            self.stage.labels(name)
        for result in ("served", "refused"):
            self.swaps.labels(result)
        for result in ("won", "lost", "failed"):
            self.refits.labels(result)
        for step in ("measured", "missed"):
            self.wait.labels(step)
        self.dead.labels("other")
        self.rejected.labels("other")

    def count_reason(self, counter: Counter, reason: str, count: int) -> None:
        if len(self.reasons) < MAX_REASONS:
            self.reasons.add(reason)
        counter.labels(reason[:64] if reason in self.reasons else "other").inc(count)


_run = _Metrics()


def reset() -> None:
    """Forget everything recorded in this process."""
    global _run
    _run = _Metrics()


def collect() -> Iterator[Metric]:
    yield from _run.registry.collect()


def stage(name: Stage) -> AbstractContextManager[object]:
    """Time a `with` block as one batch's pass through a stage."""
    return _run.stage.labels(name).time()


def model(kind: str, model_id: str, device: str, channels: Iterable[str]) -> None:
    """Name a kind's model, and start its channels' audit counters at zero."""
    if before := _run.serving.get(kind):
        _run.model.remove(kind, *before)
    if before or len(_run.serving) < MAX_KINDS:
        _run.serving[kind] = model_id, device
        _run.model.labels(kind, model_id, device).set(1)
    for channel in channels:
        audited(kind, channel, 0, 0, 0, 0)
    for estimate in ("live", "forecast"):
        live_audited(kind, estimate, 0, 0, 0, 0)


def swap(result: Literal["served", "refused"]) -> None:
    _run.swaps.labels(result).inc()


def refit(result: Literal["won", "lost", "failed"]) -> None:
    _run.refits.labels(result).inc()


def consumed(messages: int, readings: int) -> None:
    _run.messages.inc(messages)
    _run.readings.inc(readings)


def lost(messages: int) -> None:
    _run.lost.inc(messages)


def late(readings: int) -> None:
    """Count readings that revise a window already sent. Later ones are dead letters."""
    _run.late.inc(readings)


def dead_letters(reasons: Iterable[str]) -> None:
    """Count one message for each reason: a fixed code, never text from the message."""
    for reason, count in Tally(reasons).items():
        _run.count_reason(_run.dead, reason, count)


def rejected_values(reason: str, count: int) -> None:
    """Count values that became gaps, such as sentinels, in messages that were otherwise kept."""
    _run.count_reason(_run.rejected, reason, count)


def lag(part: Hashable, messages: int) -> None:
    """Report one partition's or reader's backlog. Repeat within `LEVEL_EXPIRY_S`."""
    _run.lag.set(part, messages)
    _run.polled.set_to_current_time()


def series(part: Hashable, live: int, silent: int) -> None:
    """Report the series of one shard or partition. Repeat within `LEVEL_EXPIRY_S`."""
    _run.live.set(part, live)
    _run.silent.set(part, silent)


def inferred(filled: Filled, forecast: Forecast | None, seconds: float) -> None:
    """Record a batch of windows, and the time that filling and forecasting it took."""
    _run.batch.observe(len(filled.flags))
    _run.inference.observe(seconds)
    _run.stage.labels("model").observe(seconds)
    for estimate in (filled.estimate, *([forecast.estimate] if forecast else [])):
        guided = (estimate.strength > 0) | (estimate.residual > 0)
        _observe(_run.strength, estimate.strength[guided])
        _observe(_run.residual, estimate.residual[guided])


def count_values(filled: Filled) -> list[list[int]]:
    """For each window, how many values have each flag, and how many are suspect."""
    marks = [*(filled.flags == flag for flag in range(len(FLAG_NAMES))), filled.suspect]
    return np.count_nonzero(marks, axis=(2, 3)).T.tolist()


def delivered(counts: list[list[int]]) -> None:
    """Record windows that go out, by their `count_values`."""
    *flags, suspects = np.sum(counts, axis=0).tolist()
    _run.windows.inc(len(counts))
    _run.suspects.inc(suspects)
    for name, count in zip(FLAG_NAMES, flags, strict=True):
        _run.values.labels(name).inc(count)


def latency(seconds: np.ndarray | list[float]) -> None:
    """Record, for each window sent, the time since it fell due."""
    # Two workers' clocks can differ by more than the latency.
    _observe(_run.latency, np.maximum(seconds, 0.0))


def audited(kind: str, channel: str, hidden: int, covered: int, model: float, line: float) -> None:
    labels = kind if kind in _run.serving else "other", channel
    if labels[0] != "other" and len(_run.channels) < MAX_AUDITED:
        _run.channels.add(labels)
    labels = labels if labels in _run.channels else (labels[0], "other")
    _run.hidden.labels(*labels).inc(hidden)
    _run.covered.labels(*labels).inc(covered)
    _run.error.labels(*labels, "model").inc(model)
    _run.error.labels(*labels, "linear").inc(line)


def live_rows(rows: int, offline: int) -> None:
    _run.live_rows.inc(rows)
    _run.offline.inc(offline)


def live_wait(step: str, seconds: np.ndarray) -> None:
    """Record the waits of steps that were `measured`, or `missed`. NaN is no first row."""
    _observe(_run.wait.labels(step), np.maximum(seconds, 0.0))


def live_audited(
    kind: str, estimate: str, values: int, covered: int, model: float, last: float
) -> None:
    labels = kind if kind in _run.serving else "other", estimate
    _run.answered.labels(*labels).inc(values)
    _run.live_covered.labels(*labels).inc(covered)
    _run.live_error.labels(*labels, "model").inc(model)
    _run.live_error.labels(*labels, "last").inc(last)


def _observe(histogram: Histogram, values: np.ndarray) -> None:
    for value in values[np.isfinite(values)].tolist():
        histogram.observe(value)
