"""Which steps have a live row due: by a reading, by its absence, or by a long silence.

Nothing here changes a series' readings. The final windows only get their phase sooner.
"""

import heapq
import math
from collections.abc import Iterator
from operator import eq

from dts_stream.windows.grid import snap
from dts_stream.windows.live_spans import LiveReady, Step, as_live
from dts_stream.windows.pace import Pace
from dts_stream.windows.roster import Roster
from dts_stream.windows.track import Track


class Live:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._waiting: dict[str, None] = {}  # series that have a reading to send
        # A heap, with one entry for each watched series: when its next step may be overdue.
        self._deadlines: list[tuple[float, str]] = []
        self._watched: set[str] = set()
        self._level_ms = 0.0  # at the last turn, so all that comes now was sent later
        self._resumed = False

    def hear(self, key: str, track: Track, time_ms: int, sent_ms: int) -> None:
        """Note the reading that is last in the series' log."""
        if not (pace := self._pace(track)):
            return
        rules, now_ms = track.rules, self._roster.clock.now_ms
        step_ms, fresh_ms = rules.step_ms, rules.fresh_ms
        step, offset_ms = snap(time_ms - pace.phase_ms, step_ms)
        step_time_ms = time_ms - offset_ms
        # A record's own time shows when it came, though we read it late. But it may be a device's.
        arrival_ms = min(max(sent_ms, self._level_ms), now_ms)
        if pace.sample(step_time_ms, arrival_ms, step_ms, fresh_ms):
            pace.heard = pace.sent = step - 1
            pace.since, pace.waiting = step, {}
        if step_time_ms + min(pace.delay_ms, 0) > now_ms + fresh_ms:
            return  # a wrong time, which must not take the series with it
        if step < pace.heard:
            due_ms = now_ms + pace.spread_ms
        else:
            due_ms = self._gather(key, track, pace, step, arrival_ms)
        if self._is_wanted(track, pace, step):
            pace.waiting[step] = min(pace.waiting.get(step, due_ms), due_ms)
            self._waiting[key] = None

    def due(self) -> Iterator[LiveReady]:
        """The rows to send now, in batches of one kind of device. They count as sent."""
        roster, steps = self._roster, list[Step]()
        if not self._resumed:
            self._resume()
        now_ms, self._level_ms = roster.clock.now_ms, roster.clock.level_ms
        waiting, self._waiting = self._waiting, {}
        for key in waiting:
            if (track := roster.find(key)) and (pace := track.head.pace):
                for step in sorted(pace.waiting):
                    if pace.waiting[step] <= now_ms:
                        self._send(key, track, pace, step, steps)
                if pace.waiting:
                    self._waiting[key] = None
        while self._deadlines and self._deadlines[0][0] <= self._level_ms:
            self._watched.remove(key := heapq.heappop(self._deadlines)[1])
            if (track := roster.find(key)) and (pace := track.head.pace):
                self._sweep(key, track, pace, steps)
        return as_live(steps, roster)

    def next_due_ms(self) -> float:
        clock = self._roster.clock
        if self._waiting or not self._resumed:
            return clock.now_ms
        first_ms = self._deadlines[0][0] if self._deadlines else math.inf
        return first_ms + clock.now_ms - clock.level_ms

    def _pace(self, track: Track) -> Pace | None:
        """None until the series' grid is known, as that gives the rows' ids."""
        head, pace = track.head, track.head.pace
        phase_ms = track.early_phase() if head.phase_ms is None else head.phase_ms
        if phase_ms is None or head.ended:
            return None
        if not pace or pace.phase_ms != phase_ms:
            step_ms = track.rules.step_ms
            first = snap(int(track.logged()[:, 0].min()) - phase_ms, step_ms)[0]
            first = min(first, int(self._roster.clock.now_ms) // step_ms)
            pace = head.pace = Pace(phase_ms, first - 1, first - 1)
        return pace

    def _gather(self, key: str, track: Track, pace: Pace, step: int, arrival_ms: float) -> float:
        """Note the channels of the newest step's message. Returns when its row should go."""
        now_ms, step_ms = self._roster.clock.now_ms, track.rules.step_ms
        values = memoryview(track.log[-8 * track.rows.channels :]).cast("d")
        channels = bytes(map(eq, values, values))
        if step > pace.heard:
            if step - pace.heard > track.rules.patience + 1 and step > pace.sent:
                pace.sent, pace.since = step - 1, step
            pace.begin_step(step, arrival_ms, channels)
            self._watch(key, track, pace)
        elif not pace.add_channels(channels, arrival_ms, step_ms):
            return max(pace.first_ms + step_ms, now_ms + step_ms / 4)  # once, for any number
        elif pace.revision and 0 in pace.channels:
            return now_ms + step_ms / 4
        return pace.first_ms + pace.spread_ms if 0 in pace.channels else now_ms

    def _is_wanted(self, track: Track, pace: Pace, step: int) -> bool:
        """A first row must be fresh. A late reading replaces one, until the final row does so."""
        rules, head = track.rules, track.head
        age_ms = self._roster.clock.now_ms - step * rules.step_ms - pace.phase_ms - pace.delay_ms
        if step > pace.sent:
            return age_ms <= rules.fresh_ms
        window = step // rules.layout.window
        is_open = window > max(rules.closed(head.front), head.through)
        open_ms = (rules.closes_at(window) - step) * rules.step_ms
        return step >= pace.since and is_open and age_ms <= open_ms + rules.fresh_ms

    def _send(self, key: str, track: Track, pace: Pace, step: int, steps: list[Step]) -> None:
        """Add this step's row, and those before it that have had none and are still fresh."""
        self._roster.changed[key], first = None, step + 1
        pace.waiting.pop(step, None)
        if step <= pace.sent:
            steps += [Step(key, track, pace, step, False)] * self._is_wanted(track, pace, step)
            return
        while first - 1 > pace.sent and self._is_wanted(track, pace, first - 1):
            first -= 1
            pace.waiting.pop(first, None)
        steps += [Step(key, track, pace, each, True) for each in range(first, step + 1)]
        pace.since = first if first > pace.sent + 1 else min(pace.since, first)
        pace.sent, pace.online = step, pace.online or first <= step

    def _sweep(self, key: str, track: Track, pace: Pace, steps: list[Step]) -> None:
        """Estimate the steps that are overdue, or say that the series is offline."""
        rules = track.rules
        if _deadline_ms(pace, rules.step_ms) <= self._level_ms:
            due_ms = self._level_ms - pace.delay_ms - pace.phase_ms - rules.step_ms / 2
            overdue = max(int(due_ms // rules.step_ms), pace.sent + 1)
            if (last := min(overdue, pace.heard + rules.patience)) > pace.sent:
                self._send(key, track, pace, last, steps)
            if overdue > last:
                if pace.online:
                    steps.append(Step(key, track, pace, overdue, False, offline=True))
                    pace.sent, pace.online, self._roster.changed[key] = overdue, False, None
                return
        self._watch(key, track, pace)

    def _watch(self, key: str, track: Track, pace: Pace) -> None:
        if key not in self._watched:
            self._watched.add(key)
            # No later than this, since the deadline comes nearer if the delay shrinks.
            latest_ms = self._roster.clock.now_ms + track.rules.fresh_ms
            at_ms = min(_deadline_ms(pace, track.rules.step_ms), latest_ms)
            heapq.heappush(self._deadlines, (at_ms, key))

    def _resume(self) -> None:
        """Take up the series that were restored from saved state."""
        self._resumed = True
        for key, track in self._roster.active.items():
            head, rules = track.head, track.rules
            if not (pace := head.pace) or head.ended:
                continue
            # It is no longer filled, or has gone on under a job that sent no live rows.
            if rules.kind.refusal or head.front > pace.heard + rules.patience:
                head.pace = None
            else:
                self._watch(key, track, pace)
                if pace.waiting:
                    self._waiting[key] = None


def _deadline_ms(pace: Pace, step_ms: int) -> float:
    """Half a step after the next is due. A series whose backlog is still coming is not silent."""
    due_ms = (pace.sent + 1) * step_ms + pace.phase_ms + pace.delay_ms
    return max(due_ms, pace.first_ms) + step_ms / 2
