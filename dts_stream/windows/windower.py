"""Readings in, due windows out, for many series. Pure: time is passed in, refusals are returned.

The caller repeats `advance`, `add` and `ready`, in that order. Any of them may come at any time,
so an early or a repeated timer does no harm.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.windows.batch import Layout, Spans
from dts_stream.windows.grid import snap
from dts_stream.windows.readings import Readings, Ready
from dts_stream.windows.store import log_rows, log_width
from dts_stream.windows.track import NEVER, SPREAD, Due, Rules, Tombstone, Track

STATE_VERSION = 1
BATCH_CELLS = 280_000
MIN_EXPIRY_S = 7200  # a device that uploads hourly keeps its state, however short its step
MIN_SCAN_MS = 100
GRACE_STEPS = 2  # a reading is due after one step, and may be late by most of another
MIN_FOLD_READINGS = 128


class Added(NamedTuple):
    refused: list[tuple[int, str]]  # each refused reading's row, and the reason
    late: int  # readings that revise a window


class _Saved(msgspec.Struct, array_like=True):
    shape: list[int]
    clock: tuple[float, float, bool, float | None]
    closing: dict[str, float]
    revising: dict[str, float]
    tracks: dict[str, Track | None]
    tombstones: dict[str, Tombstone | None]


class Windower:
    def __init__(self, config: Config, channels: int, step_ms: int, model_context: int) -> None:
        if step_ms >= 2**32 - 2:
            raise DtsError(f"the model's step is {step_ms} ms; a stream's must be under 49 days")
        windows, self._limits = config.windows, config.limits
        layout = Layout.of(windows, model_context)
        self.rules = Rules(layout, windows.lateness, windows.max_gap, channels)
        self.shape = [step_ms, channels, layout.context, layout.window, layout.lookahead]
        self._step_ms, self._coalesce_ms = step_ms, config.output.coalesce_s * 1000
        self._expire_ms = max((layout.span + windows.lateness) * step_ms, MIN_EXPIRY_S * 1000.0)
        if self._limits.expire_s is not None:
            self._expire_ms = self._limits.expire_s * 1000
        self._tracks: dict[str, Track] = {}
        self._tombstones: OrderedDict[str, Tombstone] = OrderedDict()
        # Series that have a window to send, and since when.
        self._closing: dict[str, float] = {}
        self._revising: dict[str, float] = {}
        # The silence clock runs only while the source is caught up.
        self._now_ms, self._clock_ms, self._caught_up = 0.0, 0.0, False
        self._scan_ms = math.inf
        # What `dump` has yet to save: series, with whether their stores changed too, and the
        # tombstones made or, as None, dropped.
        self._changed: dict[str, bool] = {}
        self.expired: dict[str, Tombstone | None] = {}

    def __len__(self) -> int:
        return len(self._tracks)

    def __contains__(self, series: object) -> bool:
        return series in self._tracks

    def advance(self, now_ms: float, caught_up: bool) -> None:
        """Set the time. Silence accrues between two calls that both find the source caught up."""
        if caught_up and self._caught_up:
            self._clock_ms += max(now_ms - self._now_ms, 0)
        self._now_ms, self._caught_up = max(now_ms, self._now_ms), caught_up

    def add(self, readings: Readings) -> Added:
        """Take readings in order of arrival. How they are split over calls changes nothing."""
        steps, offsets = snap(readings.time_ms, self._step_ms)
        log, width = log_rows(readings, steps, offsets), log_width(self.rules.channels)
        rules, tracks, tombstones = self.rules, self._tracks, self._tombstones
        size, fold_bytes = rules.layout.window, MIN_FOLD_READINGS * width
        clock_ms = self._clock_ms
        wake_ms = clock_ms + min(GRACE_STEPS * self._step_ms, self._expire_ms)
        refused, late = [], 0
        columns = readings.series, steps.tolist(), readings.partition.tolist()
        for row, (key, step, partition) in enumerate(zip(*columns, strict=True)):
            if key in tombstones and tombstones[key].seals(step // size):
                refused.append((row, "expired"))
                continue
            if (track := tracks.get(key)) is None:
                if len(tracks) >= self._limits.series:
                    refused.append((row, "too_many_series"))
                    continue
                track = tracks[key] = Track(partition, int(readings.mark[row]))
            elif partition != track.partition:
                track.partition = SPREAD
            self._changed.setdefault(key, False)
            if step <= track.progress and step < rules.first_accepted(track.progress):
                spread = track.partition == SPREAD
                refused.append((row, "late_across_partitions" if spread else "late"))
                continue
            if step > track.progress:
                track.note(step, size)
            if len(track.log) >= fold_bytes:
                held = track.store.open_readings if track.store else 0
                if held >= self._limits.open_readings and track.head < track.closes_at:
                    refused.append((row, "too_many_readings"))
                    continue
                # Folding costs as much as what is held, so a large store waits for a long log.
                if len(track.log) * 8 >= min(held, self._limits.open_readings // 8) * width:
                    self._closing.setdefault(key, self._now_ms)
            track.log += log[row * width : (row + 1) * width]
            track.arrived_ms, track.wake_ms = clock_ms, wake_ms
            if track.head >= track.closes_at:
                self._closing.setdefault(key, self._now_ms)
            elif step < track.revises_below:
                self._revising.setdefault(key, self._now_ms)
            late += step < track.revises_below
        if len(readings):
            self._scan_ms = min(self._scan_ms, wake_ms)
        return Added(refused, late)

    def ready(self, *, revisions: bool = False, flush: bool = False) -> Iterator[Ready]:
        """The due windows, in batches across series. They count as sent, so read to the end.

        `revisions` takes those still being coalesced too, and `flush` everything that is held.
        """
        layout, channels = self.rules.layout, self.rules.channels
        due = self._due(revisions or flush, flush)
        while batch := list(islice(due, max(BATCH_CELLS // (layout.span * channels), 1))):
            start = np.array([item.window for _, item, _ in batch]) * layout.window
            values = np.full((len(batch), layout.span, channels), np.nan)
            for span, first, (_, item, _) in zip(values, start.tolist(), batch, strict=True):
                whole = len(item.step) == layout.span
                span[slice(None) if whole else item.step - (first - layout.context)] = item.values
            keys, items, due_ms = zip(*batch, strict=True)
            revision = [item.revision for item in items]
            yield Ready(Spans(layout, start, values), list(keys), revision, list(due_ms))

    def skip(self, *, flush: bool = False) -> None:
        """Count the due windows as sent without building them, to rebuild state after a restart."""
        for _ in self._due(True, flush):
            pass

    def next_due_ms(self) -> float | None:
        """When `ready` may next have something, if no reading comes. None if it never will."""
        times = [self._now_ms + self._scan_ms - self._clock_ms, *islice(self._closing.values(), 1)]
        times += [since + self._coalesce_ms for since in islice(self._revising.values(), 1)]
        return max(min(times), self._now_ms) if self._tracks else None

    def oldest_marks(self) -> dict[int, int]:
        """The lowest mark still needed, by partition. Series that use several are under SPREAD."""
        oldest: dict[int, int] = {}
        for track in self._tracks.values():
            if track.oldest_mark < oldest.get(track.partition, math.inf):
                oldest[track.partition] = track.oldest_mark
        return oldest

    def census(self) -> tuple[int, int]:
        """The numbers of live and of silent series."""
        quiet_ms = self._clock_ms - GRACE_STEPS * self._step_ms
        silent = sum(track.arrived_ms <= quiet_ms for track in self._tracks.values())
        return len(self._tracks) - silent, silent

    def forget_changes(self) -> None:
        """For a caller that saves `expired` and no more. `dump` does this itself."""
        self.expired, self._changed = {}, {}

    def bury(self, tombstones: Iterable[tuple[str, Tombstone | None]]) -> None:
        """Restore what `expired` held."""
        for key, tombstone in tombstones:
            self._tombstones.pop(key, None)
            if tombstone:
                self._tombstones[key] = tombstone

    def dump(self, *, changes: bool = False) -> bytes:
        """The whole state, or only what changed since the last dump, which is far smaller."""
        tracks: dict[str, Track | None] = {} if changes else dict(self._tracks)
        for key, stored in self._changed.items() if changes else ():
            track = self._tracks.get(key)
            if track and not stored:
                track = msgspec.structs.replace(track, store=None)
            tracks[key] = track
        scan_ms = None if math.isinf(self._scan_ms) else self._scan_ms
        clock = self._now_ms, self._clock_ms, self._caught_up, scan_ms
        tombstones: Mapping[str, Tombstone | None] = self.expired if changes else self._tombstones
        self.forget_changes()
        saved = _Saved(self.shape, clock, self._closing, self._revising, tracks, dict(tombstones))
        return bytes([STATE_VERSION]) + msgspec.msgpack.encode(saved)

    def load(self, dump: bytes) -> None:
        """Apply a dump to a new windower: first a whole one, if any, then the changes in order."""
        if dump[0] != STATE_VERSION:
            raise DtsError(f"the saved state is of version {dump[0]}; start without the savepoint")
        saved = msgspec.msgpack.decode(dump[1:], type=_Saved)
        if saved.shape != self.shape:
            raise DtsError("the saved state has other windows or channels; start without it")
        self._now_ms, self._clock_ms, self._caught_up, scan_ms = saved.clock
        self._scan_ms = math.inf if scan_ms is None else scan_ms
        self._closing, self._revising = saved.closing, saved.revising
        for key, track in saved.tracks.items():
            if track is None:
                self._tracks.pop(key, None)
                continue
            if track.store is None and key in self._tracks:
                track.store = self._tracks[key].store
            self._tracks[key] = track
        self.bury(saved.tombstones.items())

    def _due(self, revisions: bool, flush: bool) -> Iterator[tuple[str, Due, float]]:
        due, self._closing = self._closing, {}
        for key, since_ms in self._revising.items():
            if not revisions and since_ms + self._coalesce_ms > self._now_ms:
                break
            due.setdefault(key, self._now_ms)
        if flush:
            due = dict.fromkeys(self._tracks, self._now_ms) | due
        for key, since_ms in due.items():
            yield from self._collect(key, since_ms, NEVER, flush)
        if self._clock_ms >= self._scan_ms:
            for key in [k for k, track in self._tracks.items() if track.wake_ms <= self._clock_ms]:
                yield from self._wake(key)
            wake_ms = min((track.wake_ms for track in self._tracks.values()), default=math.inf)
            # A scan visits every series, so the more there are, the rarer it is.
            self._scan_ms = max(wake_ms, self._clock_ms + MIN_SCAN_MS + len(self._tracks) / 100)

    def _collect(
        self, key: str, since_ms: float, through: int, flush: bool
    ) -> Iterator[tuple[str, Due, float]]:
        self._revising.pop(key, None)
        self._changed[key] = True
        for due in self._tracks[key].collect(self.rules, self._tombstones.get(key), through, flush):
            yield key, due, since_ms

    def _wake(self, key: str) -> Iterator[tuple[str, Due, float]]:
        """Close the windows that a silent series would have closed by now, had it gone on."""
        rules, track, layout = self.rules, self._tracks[key], self.rules.layout
        silent_ms, newest = self._clock_ms - track.arrived_ms, max(track.head, track.last)
        steps = int(silent_ms // self._step_ms) - GRACE_STEPS + 1
        through, expired = rules.closed(newest + steps), silent_ms >= self._expire_ms
        if expired:
            through = (newest + rules.max_gap) // layout.window
        if expired or through > rules.closed(newest):
            flush = expired or steps >= layout.window + layout.lookahead
            yield from self._collect(key, self._now_ms, through, flush)
        self._changed.setdefault(key, False)
        if expired:
            self._expire(key)
            return
        wait_ms = (rules.span_end(through + 1) - newest + GRACE_STEPS - 1) * self._step_ms
        if steps > rules.max_gap + 2 * layout.window + layout.lookahead:
            wait_ms = math.ceil(self._expire_ms)
        track.wake_ms = track.arrived_ms + min(wait_ms, self._expire_ms)

    def _expire(self, key: str) -> None:
        tombstone = self._tracks.pop(key).tombstone(self.rules, self._tombstones.pop(key, None))
        self._tombstones[key] = self.expired[key] = tombstone
        if len(self._tombstones) > self._limits.series:
            self.expired[self._tombstones.popitem(last=False)[0]] = None
