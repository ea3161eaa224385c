"""Readings into their series' logs, and series into the roster."""

import math
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from dts_stream.windows import eras, front
from dts_stream.windows.live import Live
from dts_stream.windows.newcomer import Catalogue, Newcomer
from dts_stream.windows.readings import DeviceKind, Fields, Readings, Schema
from dts_stream.windows.roster import Roster
from dts_stream.windows.rows import EARLY, TARDY, Rows
from dts_stream.windows.rules import NEVER
from dts_stream.windows.track import Head, Track, series_of

CLOCK_SLACK_MS = 60_000  # beside a step: how far a device's clock may differ, and still be right
FOLD_READINGS, PHASE_READINGS = 128, 4096  # the longest log, and before the phase is known
MOST_IGNORED = 64  # names that a series remembers to be no channels
_NAN = repeat(math.nan)


class Added(NamedTuple):
    refused: list[tuple[int, str]]  # each refused reading's row, and the reason
    late: int  # readings that revise a window


class Intake:
    def __init__(self, roster: Roster, catalogue: Catalogue, live: Live | None) -> None:
        self._roster, self._catalogue, self._live = roster, catalogue, live

    def add(self, readings: Readings, room: float = math.inf) -> Added:
        """Take readings in order of arrival, and at most `room` more series."""
        roster, extras, live = self._roster, readings.extras, self._live
        tracks, changed, in_columns = roster.active, roster.changed, bool(readings.values.shape[1])
        now_ms, arrival_ms = roster.clock.now_ms, roster.clock.arrival_ms
        delays, logs = (readings.sent_ms - readings.time_ms).tolist(), dict[int, np.ndarray]()
        refused, late, room = [], 0, room + len(roster)
        for row, (key, time_ms) in enumerate(zip(readings.series, readings.time_ms.tolist())):  # noqa: B905
            track = tracks.get(key)
            if track is None or time_ms < track.head.since_ms or track.rules.kind.refusal:
                if track is None and key not in roster.newcomers and len(roster) >= room:
                    refused.append((row, "too_many_series"))
                    continue
                if not (found := self._find(key, readings, row)):
                    continue
                key, track = found
            head, rules = track.head, track.rules
            step, size = (time_ms - track.origin_ms) // rules.step_ms, rules.layout.window
            if step < track.open_from and track.is_sealed(step // size):
                refused.append((row, "late"))
                continue
            if onward := head.front < step <= head.front + size:
                head.front, head.stray = step, NEVER
            if onward or (step > head.front and front.leap(head, step, rules)):
                head.moved_ms, head.resting = arrival_ms, False
                head.wake_ms = wake_ms = arrival_ms + rules.grace_ms
                if wake_ms < roster.scan_ms:
                    roster.scan_ms = wake_ms
            elif head.resting:
                roster.revising.setdefault(key, now_ms)

            fields = extras[row] if extras else None
            if fields and not fields.keys() <= track.known:
                self._meet(series_of(key, head), track, time_ms, fields)
            if in_columns:
                if (log := logs.get(id(track.schema))) is None:
                    log = logs[id(track.schema)] = self._as_log(readings, track.schema)
                track.log += log[row].data
            else:
                doubts = _doubts(delays[row], rules.step_ms)
                values = map((fields or {}).get, track.schema.channels, _NAN)
                track.log += track.pack(time_ms, doubts, *values)

            changed[key] = None
            if live:
                live.hear(key, track, time_ms, time_ms + delays[row])
            if onward and step + 1 == track.closes_at and roster.nearing is not None:
                roster.nearing[key] = None
            if head.front >= track.closes_at:
                if head.phase_ms is not None or track.begin():
                    roster.closing.setdefault(key, now_ms)
            elif step < track.revises_below:
                roster.revising.setdefault(key, now_ms)
            late += step < track.revises_below
            if len(track.log) >= FOLD_READINGS * track.width:
                self._shorten(key, track)
        return Added(refused, late)

    def admit(self, key: str, kind: DeviceKind, time_ms: int, phase_ms: int | None = None) -> Track:
        """Begin a series at this time."""
        roster, rules = self._roster, self._catalogue.rules(kind)
        step = (time_ms - (phase_ms or 0) + (rules.step_ms - 1) // 2) // rules.step_ms
        head = Head(step, roster.clock.arrival_ms, phase_ms=phase_ms)
        track = Track(kind.schema, head, Rows.empty(len(kind.schema.channels)))
        track.changed_from, track.index_changed = NEVER, True  # it may replace another
        track.adopt(rules)
        return roster.rouse(key, track)

    def settle(self, key: str) -> None:
        """Make a series of a newcomer, from the readings that it has."""
        newcomer = self._roster.newcomers.pop(key)
        names = list(newcomer.counts)
        kind, ignored = self._catalogue.at_once(key, names), set[str]()
        if not kind:
            kind, ignored = self._catalogue.settle(key, newcomer)
        track = self.admit(key, kind, newcomer.readings[0][0])
        self._ignore(track, ignored)
        self.add(newcomer.as_readings(key))
        # Its silence began with its last reading, and not now.
        track.head.moved_ms = track.head.wake_ms = newcomer.moved_ms
        self._roster.scan_ms = min(self._roster.scan_ms, newcomer.moved_ms)

    def follow_rate(self, key: str, track: Track) -> int | None:
        """Begin a new era if the rate has changed.

        Returns the time from which the log's readings must wait, while it is too soon to tell.
        """
        if not (track.rules.kind.follows_rate and (change := eras.find_change(track))):
            return None
        if not change.step_ms:
            return change.since_ms
        roster, head = self._roster, track.head
        kind = self._catalogue.resume(key, Schema(change.step_ms, track.schema.channels))
        if kind.refusal:
            return None
        log, earlier = track.take_log(change.since_ms), eras.earlier_key(key, head.era)
        head.ended = True
        head.front = min(head.front, (change.since_ms - track.origin_ms) // track.rules.step_ms)
        roster.rename(key, earlier)
        new = self.admit(key, kind, int(log[:, 0].max(initial=change.since_ms)))
        new.head.era, new.head.since_ms = head.era + 1, change.since_ms
        new.head.ignored = head.ignored
        new.schema, new.rows = track.schema._replace(step_ms=change.step_ms), track.rows[:0]
        new.log = bytearray(log.tobytes())
        new.adopt(new.rules)
        roster.closing.setdefault(earlier, roster.clock.now_ms)
        if len(log) and new.begin():
            roster.closing.setdefault(key, roster.clock.now_ms)
        return None

    def _find(self, series: str, readings: Readings, row: int) -> tuple[str, Track] | None:
        """The track that a reading goes to, with its key. None if it is held, or not wanted."""
        roster, time_ms = self._roster, int(readings.time_ms[row])
        if not (track := roster.find(series)):
            return self._greet(series, readings, row)
        if track.rules.kind.refusal:
            fields = readings.fields(row, self._catalogue.columns)
            track = self._reconsider(series, track, time_ms, fields)
            if refusal := track.rules.kind.refusal:
                roster.reject(refusal, series, len(fields))
                return None
        key = series
        while time_ms < track.head.since_ms:
            if not (earlier := roster.find(name := eras.earlier_key(series, track.head.era - 1))):
                break
            key, track = name, earlier
        return key, track if key in roster.active else roster.rouse(key, track)

    def _greet(self, series: str, readings: Readings, row: int) -> tuple[str, Track] | None:
        roster, time_ms = self._roster, int(readings.time_ms[row])
        fields = readings.fields(row, self._catalogue.columns)
        if series not in roster.newcomers:
            if not fields:
                return None
            if kind := self._catalogue.at_once(series, list(fields)):
                return series, self.admit(series, kind, time_ms)
            roster.newcomers[series] = Newcomer()
        newcomer, roster.changed[series] = roster.newcomers[series], None
        known, names = len(newcomer.counts), newcomer.counts
        enough = newcomer.add(time_ms, int(readings.sent_ms[row]), fields, roster.clock.arrival_ms)
        roster.scan_ms = min(roster.scan_ms, newcomer.wake_ms(self._catalogue.shortest_step_ms))
        if enough or (len(names) > known and self._catalogue.at_once(series, list(names))):
            self.settle(series)
        return None

    def _reconsider(self, series: str, track: Track, time_ms: int, fields: Fields) -> Track:
        """A refused series that brings new fields may be another device than it seemed."""
        is_empty = not (len(track.rows) or len(track.index))
        if not (is_empty and (new := self._new_channels(series, track, time_ms, fields))):
            return track
        schema = track.schema._replace(channels=(*track.schema.channels, *new))
        kind = self._catalogue.resume(series, schema)
        return track if kind == track.rules.kind else self.admit(series, kind, time_ms)

    def _meet(self, series: str, track: Track, time_ms: int, fields: Fields) -> None:
        """Fields that the series has no channel for become channels, or are counted."""
        new, refusal = self._new_channels(series, track, time_ms, fields), "unknown_channel"
        if new and not track.rules.kind.fixed:
            schema = track.schema._replace(channels=(*track.schema.channels, *new))
            grown = self._catalogue.resume(series, schema)
            if not (refusal := grown.refusal):
                track.adopt(self._catalogue.rules(grown))
        for name in new if refusal else ():
            self._roster.reject(refusal, name, 1)

    def _new_channels(self, series: str, track: Track, time_ms: int, fields: Fields) -> list[str]:
        """Those of the fields that the series does not know, less its ids, times and the like."""
        new = [name for name in fields if name not in track.known]
        labels = {
            name for name in new if self._catalogue.is_label(series, name, time_ms, fields[name])
        }
        self._ignore(track, labels)
        return [name for name in new if name not in labels]

    def _ignore(self, track: Track, labels: set[str]) -> None:
        if labels and len(track.head.ignored) < MOST_IGNORED:
            track.head.ignored |= labels
            track.adopt(track.rules)
            for name in labels:
                self._roster.reject("label", name, 0)

    def _as_log(self, readings: Readings, schema: Schema) -> np.ndarray:
        """All the readings, as rows of a log that has this schema."""
        values, columns = readings.values, self._catalogue.columns
        if schema.channels != columns:
            values = np.full((len(readings), len(schema.channels)), np.nan)
            values[:, [schema.channels.index(name) for name in columns]] = readings.values
        doubts = _doubts(readings.sent_ms - readings.time_ms, schema.step_ms)
        return np.column_stack([readings.time_ms, doubts, values.view(np.int64)])

    def _shorten(self, key: str, track: Track) -> None:
        # Folding costs as much as what is held, so a long series waits for a long log.
        least = PHASE_READINGS if track.head.phase_ms is None else len(track.rows) // 4
        if len(track.log) >= least * track.width:
            wait_from = self.follow_rate(key, track)
            if track.log:
                self._roster.fold(track, wait_from)


def _doubts(delay_ms: Any, step_ms: int) -> Any:
    slack_ms = step_ms + CLOCK_SLACK_MS
    return EARLY * (delay_ms < -slack_ms) + TARDY * (delay_ms > slack_ms)
