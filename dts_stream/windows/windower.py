"""Readings in, due windows out, for many series. Time is passed in, and refusals are returned.

The caller repeats `clock.advance`, `add` and `ready`, in that order. Any of them may come at any
time, so an early or a repeated timer does no harm.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from dts_stream.config import Config
from dts_stream.config.channels import ChannelConfig
from dts_stream.windows import front
from dts_stream.windows.due import Due, as_spans, cut, newest_window
from dts_stream.windows.fleet import Fleet
from dts_stream.windows.pages import Store
from dts_stream.windows.readings import Heading, Readings, Ready, Schema
from dts_stream.windows.rows import EARLY, TARDY, Rows
from dts_stream.windows.rules import GRACE_STEPS, NEVER, Rules
from dts_stream.windows.track import Head, Track

BATCH_CELLS = 280_000  # as many as keep the model's tensors in a core's cache
BEHIND_COALESCE_MS = 30_000  # on a backlog, more readings for the same windows are likely
CLOCK_SLACK_MS = 60_000  # beside a step: how far a device's clock may differ, and still be right
FOLD_READINGS, PHASE_READINGS = 128, 4096  # the longest log, and before the phase is known
MIN_SCAN_MS = 100
RETRY_MS, RETRIES, MOST_RETRIES = 10_000, 8, 100_000  # each wait is four times the last: two days


class Added(NamedTuple):
    refused: list[tuple[int, str]]  # each refused reading's row, and the reason
    late: int  # readings that revise a window


class Windower:
    """`schema` is that of the readings and of the windows. A series may hold further channels."""

    def __init__(
        self,
        config: Config,
        schema: Schema,
        model_context: int,
        store: Store,
        kinds: Sequence[ChannelConfig] = (),
    ) -> None:
        self.schema, self.rules = schema, Rules.of(config, schema, model_context, kinds)
        self.fleet = Fleet(self.rules, store, config.limits.series, config.limits.memory_mb << 20)
        self._coalesce_ms = config.output.coalesce_s * 1000
        # Series that have a window to send, and since when.
        self.closing: dict[str, float] = {}
        self.revising: dict[str, float] = {}
        # Windows on which the model failed: by series and window, how often, and when to try next.
        self.retries: dict[tuple[str, int], tuple[int, float]] = {}
        self._scan_ms = self._retry_ms = 0.0

    def __len__(self) -> int:
        return len(self.fleet.active)

    def add(self, readings: Readings, room: float = math.inf) -> Added:
        """Take readings in order of arrival, and at most `room` more series."""
        fleet, rules, schema = self.fleet, self.rules, self.schema
        tracks, changed, size, step_ms = (
            fleet.active,
            fleet.changed,
            rules.layout.window,
            rules.step_ms,
        )
        logs = {schema: self._log(readings, schema)}
        log, now_ms, arrival_ms = logs[schema], fleet.clock.now_ms, fleet.clock.arrival_ms
        wake_ms = arrival_ms + min(GRACE_STEPS * step_ms, rules.expire_ms)
        refused, late, room = [], 0, room + len(tracks)
        for row, (key, time_ms) in enumerate(zip(readings.series, readings.time_ms.tolist())):  # noqa: B905
            if (track := tracks.get(key)) is None:
                if len(tracks) >= room:
                    refused.append((row, "too_many_series"))
                    continue
                track = self.admit(key, time_ms)
            head, step = track.head, (time_ms - track.origin_ms) // step_ms
            if step < track.open_from and track.is_sealed(step // size, rules):
                refused.append((row, "late"))
                continue
            if head.front < step <= head.front + size:
                head.front, head.stray = step, NEVER
                head.moved_ms, head.wake_ms, head.resting = arrival_ms, wake_ms, False
            elif step > head.front and front.leap(head, step, rules):
                head.moved_ms, head.wake_ms, head.resting = arrival_ms, wake_ms, False
            elif head.resting:
                self.revising.setdefault(key, now_ms)
            own = log
            if track.schema is not schema and (own := logs.get(track.schema)) is None:  # type: ignore[assignment]
                own = logs[track.schema] = self._log(readings, track.schema)
            track.log += own[row].data
            changed[key] = None
            if head.front >= track.closes_at:
                if head.phase_ms is not None or track.begin(rules):
                    self.closing.setdefault(key, now_ms)
            elif step < track.revises_below:
                self.revising.setdefault(key, now_ms)
            late += step < track.revises_below
            if len(track.log) >= FOLD_READINGS * own.strides[0]:
                self._shorten(track)
        if len(readings):
            self._scan_ms = min(self._scan_ms, wake_ms)
        fleet.grown += log.nbytes
        return Added(refused, late)

    def admit(self, series: str, time_ms: int, phase_ms: int | None = None) -> Track:
        """Begin a series at this time, or bring an expired one back."""
        rules, arrival_ms = self.rules, self.fleet.clock.arrival_ms
        if not (track := self.fleet.find(series)):
            step = (time_ms - (phase_ms or 0) + (rules.step_ms - 1) // 2) // rules.step_ms
            head = Head(step, arrival_ms, phase_ms=phase_ms)
            track = Track(self.schema, head, Rows.empty(len(self.schema.channels)))
            track.settle(rules)
        track.head.expired_ms = None
        track.head.wake_ms = arrival_ms + min(GRACE_STEPS * rules.step_ms, rules.expire_ms)
        self.fleet.place(series, track)
        self.fleet.changed[series] = None
        return track

    def ready(self, *, revisions: bool = False, flush: bool = False) -> Iterator[Ready]:
        """The due windows, in batches across series. They count as sent, so read to the end.

        `revisions` takes those still being coalesced too, and `flush` everything that is held.
        """
        layout, channels = self.rules.layout, len(self.schema.channels)
        due = self._due(revisions or flush, flush)
        while batch := list(islice(due, max(BATCH_CELLS // (layout.span * channels), 1))):
            headings, items = zip(*batch, strict=True)
            yield Ready(as_spans(items, layout, self.schema.channels), list(headings))
            self.fleet.relieve()
        self.fleet.relieve()

    def retry(self, failed: Iterable[Heading]) -> None:
        """Send these windows again later, since the model failed on them."""
        for heading in failed:
            if heading.attempt < RETRIES and len(self.retries) < MOST_RETRIES:
                due_ms = self.fleet.clock.now_ms + RETRY_MS * 4**heading.attempt
                self.retries[heading.series, heading.window] = heading.attempt + 1, due_ms
                self._retry_ms = min(self._retry_ms, due_ms)

    def next_due_ms(self) -> float | None:
        """When `ready` may next have something, if no reading comes. None if it never will."""
        clock = self.fleet.clock
        times = [clock.now_ms + self._scan_ms - clock.silence_ms, *islice(self.closing.values(), 1)]
        times += [since + self._coalesce_ms for since in islice(self.revising.values(), 1)]
        soonest_ms = min([*times, self._retry_ms])
        return max(soonest_ms, clock.now_ms) if soonest_ms < math.inf else None

    def clear(self) -> None:
        """Forget every series."""
        self.fleet.clear()
        for waiting in (self.closing, self.revising, self.retries):
            waiting.clear()

    def census(self) -> tuple[int, int]:
        """The numbers of live and of silent series."""
        quiet_ms = self.fleet.clock.silence_ms - GRACE_STEPS * self.rules.step_ms
        silent = sum(track.head.moved_ms <= quiet_ms for track in self.fleet.active.values())
        return len(self) - silent, silent

    def _log(self, readings: Readings, schema: Schema) -> np.ndarray:
        """The readings as rows of a log that has this schema."""
        values = readings.values
        if schema is not self.schema:
            values = np.full((len(readings), len(schema.channels)), np.nan)
            values[:, self._columns(schema)] = readings.values
        delay_ms, slack_ms = readings.sent_ms - readings.time_ms, schema.step_ms + CLOCK_SLACK_MS
        doubts = EARLY * (delay_ms < -slack_ms) + TARDY * (delay_ms > slack_ms)
        return np.column_stack([readings.time_ms, doubts, values.view(np.int64)])

    def _columns(self, schema: Schema) -> list[int]:
        place = {name: column for column, name in enumerate(schema.channels)}
        return [place[name] for name in self.schema.channels]

    def _shorten(self, track: Track) -> None:
        # Folding costs as much as what is held, so a long series waits for a long log.
        least = PHASE_READINGS if track.head.phase_ms is None else len(track.rows) // 4
        if len(track.log) >= least * track.width:
            self.fleet.fold(track)

    def _due(self, revisions: bool, flush: bool) -> Iterator[tuple[Heading, Due]]:
        clock, tracks = self.fleet.clock, self.fleet.active
        attempts, due, self.closing = self._retried(), self.closing, {}
        wait_ms = max(self._coalesce_ms, BEHIND_COALESCE_MS * clock.behind)
        for key, since_ms in self.revising.items():
            if not revisions and since_ms <= clock.now_ms < since_ms + wait_ms:
                break
            due.setdefault(key, clock.now_ms)
        if flush:
            due = dict.fromkeys(tracks, clock.now_ms) | due
        for key, since_ms in due.items():
            for item in self._collect(key, NEVER, flush):
                yield self._headed(key, item, since_ms, attempts.get((key, item.window), 0))
        if clock.silence_ms >= self._scan_ms:
            for key in [k for k, t in tracks.items() if t.head.wake_ms <= clock.silence_ms]:
                yield from self._wake(key)
            wake_ms = min((track.head.wake_ms for track in tracks.values()), default=math.inf)
            # A scan visits every series, so the more there are, the rarer it is.
            self._scan_ms = max(wake_ms, clock.silence_ms + MIN_SCAN_MS + len(tracks) / 100)

    def _retried(self) -> dict[tuple[str, int], int]:
        """Make the windows pending whose next try has come. Returns how often each has failed."""
        now_ms = self.fleet.clock.now_ms
        if now_ms < self._retry_ms:
            return {}
        attempts = {name: count for name, (count, at) in self.retries.items() if at <= now_ms}
        for series, window in attempts:
            del self.retries[series, window]
            if self.fleet.find(series):
                head = self.admit(series, 0).head
                head.pending.add(window)
                self.closing.setdefault(series, now_ms)
                self._scan_ms = min(self._scan_ms, head.wake_ms)
        self._retry_ms = min((at for _, at in self.retries.values()), default=math.inf)
        return attempts

    def _headed(self, key: str, item: Due, since_ms: float, attempt: int) -> tuple[Heading, Due]:
        track = self.fleet.active[key]
        if track.schema is not self.schema:
            columns = self._columns(track.schema)
            wide = item.wide and (item.wide[0], item.wide[1][:, columns])
            item = item._replace(values=item.values[:, columns], wide=wide)
        phase_ms = track.head.phase_ms or 0
        return Heading(key, item.window, phase_ms, item.revision, since_ms, attempt), item

    def _collect(self, key: str, through: int, flush: bool, over: bool = False) -> list[Due]:
        """The windows that are closed or up to `through`.

        `flush` adds those up to the newest reading, however far ahead, and `over` those after it.
        """
        fleet, rules, track = self.fleet, self.rules, self.fleet.active[key]
        head, size = track.head, rules.layout.window
        self.revising.pop(key, None)
        fleet.changed[key] = None
        gone_back = bool(track.log) and front.has_gone_back(
            track, fleet.fold(track).opened, rules, fleet.clock.silence_ms
        )
        if rules.lasting:  # values of a silent series go on beyond what any reading made pending
            head.pending.update(range(max(head.through, rules.closed(head.front)) + 1, through + 1))
        head.through = max(head.through, through, head.front // size if flush else NEVER)
        last: float = max(head.through, rules.closed(head.front))
        if over or head.resting:
            last = math.inf
        elif flush or gone_back:
            last = max(last, newest_window(track, fleet))
        due = list(cut(track, fleet, last))
        if gone_back:
            head.front, head.stray, head.through, head.resting = head.stray, NEVER, NEVER, False
            head.moved_ms = head.wake_ms = fleet.clock.arrival_ms
            self._scan_ms = min(self._scan_ms, head.wake_ms)
        track.settle(rules)
        return due

    def _wake(self, key: str) -> Iterator[tuple[Heading, Due]]:
        """Close the windows that a silent series would have closed by now, had it gone on."""
        rules, clock, track = self.rules, self.fleet.clock, self.fleet.active[key]
        head, moved_ms = track.head, track.head.moved_ms
        silence = front.silence(head, rules, clock.silence_ms)
        self.fleet.changed[key] = None
        if silence.flush or silence.through > rules.closed(head.front):
            for item in self._collect(key, silence.through, silence.flush, silence.over):
                yield self._headed(key, item, clock.now_ms, 0)
        if head.moved_ms == moved_ms:  # or it was found to be going on, further back
            head.wake_ms, head.resting = silence.wake_ms, silence.over
            if clock.silence_ms - moved_ms >= rules.expire_ms:
                head.expired_ms = clock.now_ms
                self.fleet.place(key, track)
