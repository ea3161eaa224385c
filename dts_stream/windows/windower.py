"""Readings in, due windows out, for many series. Time is passed in, and refusals are returned.

The caller repeats `clock.advance`, `add` and `ready`, in that order. Any of them may come at any
time, so an early or a repeated timer does no harm.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from dts_stream.config import Config
from dts_stream.windows import front
from dts_stream.windows.due import Due, as_ready, cut, describe, newest_window
from dts_stream.windows.intake import Intake
from dts_stream.windows.live import Live
from dts_stream.windows.newcomer import Catalogue
from dts_stream.windows.pages import Store
from dts_stream.windows.readings import Heading, Ready
from dts_stream.windows.roster import Roster
from dts_stream.windows.rules import BATCH_CELLS, GRACE_STEPS, NEVER
from dts_stream.windows.track import Track, series_of

BEHIND_COALESCE_MS = 30_000  # on a backlog, more readings for the same windows are likely
MIN_SCAN_MS = 100
# Beside live rows, windows go out so many at a time, which take the model about 30 ms. That ends
# once one has waited for long, or their readings would pile up.
TURN_WINDOWS, MOST_DEFERRED_MS = 64, 60_000
EARLY_TURNS = 4  # without live rows, so many turns' windows are made early at a time
RETRY_MS, RETRIES, MOST_RETRIES = 10_000, 8, 100_000  # each wait is four times the last: two days

_Cut = tuple[Track, Heading, Due]


class Windower:
    def __init__(self, config: Config, catalogue: Catalogue, store: Store) -> None:
        self.catalogue, self.window = catalogue, config.windows.window
        self.roster = Roster(store, config.limits.series, config.limits.memory_mb << 20)
        self.live = Live(self.roster) if config.output.live_topic else None
        self._turn_windows = TURN_WINDOWS
        self.intake = Intake(self.roster, catalogue, self.live)
        self.add = self.intake.add
        catalogue.in_use = lambda: (track.rules.kind for _, track in self.roster.tracks())
        self._coalesce_ms = config.output.coalesce_s * 1000
        # Windows on which the model failed: by key and window, how often, and when to try next.
        self.retries: dict[tuple[str, int], tuple[int, float]] = {}
        self._retry_ms = 0.0

    def __len__(self) -> int:
        return len(self.roster)

    def share(self, shards: int) -> None:
        """Be one of so many in a process."""
        self.roster.most_bytes //= shards
        self._turn_windows = -(-TURN_WINDOWS // shards)

    def ready(self, *, revisions: bool = False, flush: bool = False) -> Iterator[Ready]:
        """The due windows, in batches of one kind of device. They count as sent: read to the end.

        `revisions` takes those still being coalesced too, and `flush` everything that is held.
        """
        for ready in _batched(self._due(revisions or flush, flush)):
            yield ready
            self.roster.relieve()
        self.roster.relieve()

    def upcoming(self) -> Iterator[Ready]:
        """Some windows that their series' next step will close, as they are now. None is sent."""
        return _batched(self._nearing())

    def retry(self, failed: Iterable[Heading]) -> None:
        """Send these windows again later, since the model failed on them."""
        for heading in failed:
            if heading.attempt < RETRIES and len(self.retries) < MOST_RETRIES:
                due_ms = self.roster.clock.now_ms + RETRY_MS * 4**heading.attempt
                name = self.roster.key_of(heading.series, heading.era), heading.window
                self.retries[name] = heading.attempt + 1, due_ms
                self._retry_ms = min(self._retry_ms, due_ms)

    def next_due_ms(self) -> float | None:
        """When `ready` may next have something, if no reading comes. None if it never will."""
        roster, clock = self.roster, self.roster.clock
        times = [clock.now_ms + roster.scan_ms - clock.silence_ms, self._retry_ms]
        times += [self.live.next_due_ms()] if self.live else []
        times += islice(roster.closing.values(), 1)
        times += [since + self._coalesce_ms for since in islice(roster.revising.values(), 1)]
        return max(min(times), clock.now_ms) if min(times) < math.inf else None

    def clear(self) -> None:
        """Forget every series."""
        self.roster.clear()
        self.retries.clear()

    def census(self) -> tuple[int, int]:
        """The numbers of live and of silent series."""
        silence_ms = self.roster.clock.silence_ms
        tracks = [
            t for t in self.roster.active.values() if not (t.head.ended or t.rules.kind.refusal)
        ]
        silent = sum(silence_ms - t.head.moved_ms >= GRACE_STEPS * t.rules.step_ms for t in tracks)
        return len(tracks) + len(self.roster.newcomers) - silent, silent

    def _due(self, revisions: bool, flush: bool) -> Iterator[_Cut]:
        roster, clock = self.roster, self.roster.clock
        scan, step_ms = clock.silence_ms >= roster.scan_ms, self.catalogue.shortest_step_ms
        for key, newcomer in list(roster.newcomers.items()) if scan or flush else ():
            if flush or newcomer.wake_ms(step_ms) <= clock.silence_ms:
                self.intake.settle(key)
        attempts = self._retried()
        wait_ms = max(self._coalesce_ms, BEHIND_COALESCE_MS * clock.behind)
        for key, since_ms in roster.revising.items():
            if not revisions and since_ms <= clock.now_ms < since_ms + wait_ms:
                break
            roster.closing.setdefault(key, clock.now_ms)
        if flush:
            roster.closing = dict.fromkeys(roster.active, clock.now_ms) | roster.closing
        most = math.inf if revisions or attempts else self._turn()
        while roster.closing and most > 0:  # a change of rate adds to it, as does a long backlog
            for key in list(roster.closing):
                if most <= 0 or key not in roster.closing:
                    continue
                since_ms = roster.closing.pop(key)
                for track, heading, item in self._collect(key, since_ms, NEVER, flush, most=most):
                    attempt, most = attempts.get((key, item.window)), most - 1
                    yield track, heading._replace(attempt=attempt) if attempt else heading, item
        if scan:
            tracks = roster.active
            for key in [k for k, t in tracks.items() if t.head.wake_ms <= clock.silence_ms]:
                yield from self._wake(key)
            wakes = [track.head.wake_ms for track in tracks.values()]
            wakes += [newcomer.wake_ms(step_ms) for newcomer in roster.newcomers.values()]
            # A scan visits every series, so the more there are, the rarer it is.
            soonest_ms = clock.silence_ms + MIN_SCAN_MS + len(roster) / 100
            roster.scan_ms = max(min(wakes, default=math.inf), soonest_ms)

    def _nearing(self) -> Iterator[_Cut]:
        roster, nearing = self.roster, self.roster.nearing or {}
        for key in list(islice(nearing, self._turn_windows * (1 if self.live else EARLY_TURNS))):
            del nearing[key]
            if not (track := roster.active.get(key)) or track.head.phase_ms is None:
                continue
            rows, window = (
                track.preview(track.head.phase_ms),
                track.rules.closed(track.head.front + 1),
            )
            for item in describe(track, roster, rows, [window]):
                yield _headed(key, track, item, roster.clock.now_ms)

    def _turn(self) -> float:
        """How many windows may go out now."""
        roster, clock = self.roster, self.roster.clock
        if not self.live or clock.behind:
            return math.inf
        waited_ms = clock.now_ms - min(roster.closing.values(), default=clock.now_ms)
        return self._turn_windows if waited_ms < MOST_DEFERRED_MS else math.inf

    def _retried(self) -> dict[tuple[str, int], int]:
        """Make the windows pending whose next try has come. Returns how often each has failed."""
        roster, now_ms = self.roster, self.roster.clock.now_ms
        if now_ms < self._retry_ms:
            return {}
        attempts = {name: count for name, (count, at) in self.retries.items() if at <= now_ms}
        for key, window in attempts:
            del self.retries[key, window]
            if track := roster.find(key):
                roster.rouse(key, track).head.pending.add(window)
                roster.closing.setdefault(key, now_ms)
        self._retry_ms = min((at for _, at in self.retries.values()), default=math.inf)
        return attempts

    def _collect(
        self,
        key: str,
        since_ms: float,
        through: int,
        flush: bool,
        over: bool = False,
        most: float = math.inf,
    ) -> list[_Cut]:
        """The windows that are closed or up to `through`.

        `flush` adds those up to the newest reading, however far ahead, and `over` those after it.
        Any beyond the `most` oldest wait for another turn.
        """
        roster, track = self.roster, self.roster.active[key]
        roster.revising.pop(key, None)
        roster.changed[key] = None
        if roster.nearing:
            roster.nearing.pop(key, None)
        wait_from = self.intake.follow_rate(key, track) if track.log else None
        if roster.active[key] is not track:  # it has a new era, whose turn comes in its own time
            return self._collect(key, since_ms, NEVER, flush) if flush else []
        head, rules = track.head, track.rules
        if rules.kind.refusal:
            return []
        gone_back = bool(track.log) and front.has_gone_back(
            track, roster.fold(track, None if flush else wait_from).opened, roster.clock.silence_ms
        )
        if rules.lasting:  # values of a silent series go on beyond what any reading made pending
            head.pending.update(range(max(head.through, rules.closed(head.front)) + 1, through + 1))
        head.through = max(head.through, through, head.front // self.window if flush else NEVER)
        last: float = max(head.through, rules.closed(head.front))
        if head.ended:
            last = newest_window(track, roster)
            head.pending = {window for window in head.pending if window <= last}
        elif over or head.resting:
            last = math.inf
        elif flush or gone_back:
            last = max(last, newest_window(track, roster))
        deferring = len(head.pending) > most and not gone_back
        if deferring and (newest := sorted(head.pending)[int(most) - 1]) < last:
            last, roster.closing[key] = newest, since_ms
        due = list(cut(track, roster, last))
        if gone_back:
            head.front, head.stray, head.through, head.resting = head.stray, NEVER, NEVER, False
            head.moved_ms = head.wake_ms = roster.clock.arrival_ms
            roster.scan_ms = min(roster.scan_ms, head.wake_ms)
        track.settle()
        return [_headed(key, track, item, since_ms) for item in due]

    def _wake(self, key: str) -> Iterator[_Cut]:
        """Close the windows that a silent series would have closed by now, had it gone on."""
        roster, track = self.roster, self.roster.active[key]
        head, rules, moved_ms = track.head, track.rules, track.head.moved_ms
        silence = front.silence(head, rules, roster.clock.silence_ms)
        roster.changed[key] = None
        if silence.flush or silence.through > rules.closed(head.front):
            yield from self._collect(key, roster.clock.now_ms, *silence[:3])
        # Unless it was found to be going on, further back or at another rate.
        if head.moved_ms == moved_ms and roster.active[key] is track:
            head.wake_ms, head.resting = silence.wake_ms, silence.over
            if roster.clock.silence_ms - moved_ms >= rules.expire_ms:
                head.expired_ms = roster.clock.now_ms
                roster.place(key, track)


def _headed(key: str, track: Track, item: Due, due_ms: float) -> _Cut:
    head = track.head
    named = series_of(key, head), item.window, head.phase_ms or 0, item.revision
    return track, Heading(*named, due_ms, head.era), item


def _batched(cuts: Iterable[_Cut]) -> Iterator[Ready]:
    batches: dict[int, list[tuple[Heading, Due]]] = {}
    rules = {}
    for track, heading, due in cuts:
        own = rules[id(track.rules)] = track.rules
        batch = batches.setdefault(id(own), [])
        batch.append((heading, due))
        if (len(batch) + 1) * own.layout.span * len(own.kind.schema.channels) > BATCH_CELLS:
            yield as_ready(batches.pop(id(own)), own)
    yield from (as_ready(batch, rules[name]) for name, batch in batches.items())
