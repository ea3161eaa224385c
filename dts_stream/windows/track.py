"""One series' readings: a log of new ones, rows in memory, and pages in the store.

A new reading is only appended to the log, as one row of bytes. The log is folded in when a window
is due, so that NumPy is called once a window and not once a reading.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from dts_stream.windows import intervals, lasting, pages
from dts_stream.windows.gaps import AFTER
from dts_stream.windows.grid import keep_apart, phases, snap
from dts_stream.windows.pace import Pace
from dts_stream.windows.pages import NO_PAGES, Ref, Store
from dts_stream.windows.readings import Schema
from dts_stream.windows.rows import Merged, Rows, join, merge, ranks
from dts_stream.windows.rules import NEVER, PAGE, Rules

LOG_HEAD = 2  # int64 columns before the bits of a reading's values: its time, and its doubts
UNCHANGED = -NEVER
_SURE_STEPS = 8  # in fewer, jitter passes for a phase
_EARLY_READINGS = 64  # of a channel: more, with no window closed, are a backlog


class Head(msgspec.Struct, array_like=True, gc=False):
    """The small part of a series' state. Times are on the windower's silence clock."""

    front: int  # the step that the series has come to, which closes its windows
    moved_ms: float  # when it came there
    wake_ms: float = 0
    phase_ms: int | None = None  # until its first readings have settled it
    stray: int = NEVER  # the last reading far from the front; a second one moves the front
    through: int = NEVER  # windows up to this one went out before they closed
    pending: set[int] = set()  # windows whose span has changed since they went out
    sealed: list[int] = []  # the edges of the steps whose measurements are no longer known
    backlog: list[int] = []  # pages in memory that are in or beside an outage
    marks: dict[str, list[lasting.Mark]] = {}
    resting: bool = False  # silent, with nothing left to send
    expired_ms: float | None = None  # by the wall clock
    ignored: frozenset[str] = frozenset()  # fields that are no channels
    era: int = 0  # how often its rate had changed, and when that was
    since_ms: int = NEVER * 1000
    ended: bool = False  # a later era has begun
    pace: Pace | None = None  # only where live rows are sent


def series_of(key: str, head: Head) -> str:
    return key.rpartition("\0")[0] if head.ended else key


class Folded(NamedTuple):
    opened: np.ndarray  # the steps that had no measurement before
    displaced: int


@dataclass(slots=True)
class Track:
    schema: Schema
    head: Head
    rows: Rows
    log: bytearray = field(default_factory=bytearray)
    index: np.ndarray = field(default_factory=lambda: NO_PAGES)
    # What the journal has yet to hear of.
    saved_log: int = 0  # bytes
    changed_from: int = UNCHANGED  # a step
    index_changed: bool = False
    has_thawed: bool = False
    # What `adopt` derives from its kind of device.
    rules: Rules = field(init=False)
    known: frozenset[str] = frozenset()  # fields that need no decision
    columns: list[int] | None = None  # its kind's channels among its own, if those differ
    width: int = 0  # of a row of the log, in bytes
    pack: Callable[..., bytes] = bytes  # makes one
    # What `settle` derives from the above, for the loop over readings.
    origin_ms: int = 0
    open_from: int = NEVER
    closes_at: int = NEVER
    revises_below: int = NEVER

    @property
    def size(self) -> int:
        return self.rows.table.nbytes + len(self.log)

    def settle(self) -> None:
        head, size, closed = self.head, self.rules.layout.window, self.rules.closed(self.head.front)
        self.origin_ms = (head.phase_ms or 0) - (self.rules.step_ms - 1) // 2
        self.open_from = -(-head.sealed[-1] // size) * size if head.sealed else NEVER
        self.closes_at = self.rules.closes_at(closed + 1)
        self.revises_below = self.rules.closes_at(max(closed, head.through))

    def is_sealed(self, window: int) -> bool:
        size = self.rules.layout.window
        return intervals.overlaps(self.head.sealed, window * size, (window + 1) * size)

    def adopt(self, rules: Rules) -> None:
        """Be of this kind of device. Channels that it lacks are kept, though they do not go out."""
        wanted, own = rules.kind.schema, set(self.schema.channels)
        if new := tuple(name for name in wanted.channels if name not in own):
            self._widen(self.schema._replace(channels=self.schema.channels + new))
        self.schema, self.columns, self.known, self.pack = _arranged(self.schema, wanted)
        self.known = self.known | self.head.ignored if self.head.ignored else self.known
        self.rules, self.width = rules, 8 * (LOG_HEAD + self.rows.channels)
        self.settle()

    def take_log(self, since_ms: int) -> np.ndarray:
        """Remove the log's rows from this time on, and give them."""
        log = self.logged()
        self.log, self.saved_log = bytearray(log[log[:, 0] < since_ms].tobytes()), 0
        return log[log[:, 0] >= since_ms]

    def _widen(self, schema: Schema) -> None:
        more = len(schema.channels) - self.rows.channels
        nothing = np.array(np.nan).view(np.int64)
        self.log = bytearray(np.pad(self.logged(), ((0, 0), (0, more)), constant_values=nothing))
        self.schema, self.rows = schema, self.rows.widened(len(schema.channels))
        self.saved_log, self.changed_from = 0, NEVER

    def begin(self) -> bool:
        """Whether a window with a reading has closed. If so, those up to now give the phase."""
        first = (int(self.logged()[:, 0].min()) - self.origin_ms) // self.rules.step_ms
        if begun := first // self.rules.layout.window <= self.rules.closed(self.head.front):
            self._find_phase()
        self.settle()
        return begun

    def early_phase(self) -> int | None:
        """The phase before a window has closed, if the readings leave little doubt of it.

        After a few steps that settles it, by their order alone, so that a replay comes to the same.
        """
        step_ms, times = self.rules.step_ms, self.logged()[:, 0]
        if len(times) > _EARLY_READINGS * self.rows.channels:
            return None
        steps, offset_ms = snap(times := np.unique(times), step_ms)
        if len(np.unique(steps)) < _SURE_STEPS:
            exact = not np.ptp(offset_ms) and (len(times) > 2 or not offset_ms[0])
            return int(offset_ms[0]) if exact else None
        phase_ms = int(phases(np.zeros(len(times), int), times, step_ms)[0])
        if not phase_ms or abs(phase_ms) > 2 * np.ptp(snap(times - phase_ms, step_ms)[1]):
            self._find_phase()
        return self.head.phase_ms

    def _find_phase(self) -> None:
        time_ms, head = self.logged()[:, 0], self.head
        times, (steps, offset_ms) = np.unique(time_ms), snap(time_ms, self.rules.step_ms)
        head.phase_ms = int(phases(np.zeros(len(times), int), times, self.rules.step_ms)[0])
        # A few steps show a phase only if it is exact, or far from the epoch's grid.
        exact = len(times) > 2 and not np.ptp(offset_ms)
        far = len(times) <= _SURE_STEPS and abs(head.phase_ms) > self.rules.step_ms / 4
        few = len(np.unique(snap(times - head.phase_ms, self.rules.step_ms)[0])) < _SURE_STEPS
        if few and not (exact or far):
            head.phase_ms = 0
        if len(at_front := time_ms[steps == head.front]):
            head.front = int(snap(at_front - head.phase_ms, self.rules.step_ms)[0].max())
        self.settle()

    def fold(self, store: Store, garbage: list[Ref]) -> Folded:
        """Move the log's readings into the rows, and note the windows that they change."""
        if self.head.phase_ms is None:
            self._find_phase()
        head, log = self.head, self.logged()
        step, offset_ms = snap(log[:, 0] - head.phase_ms, self.rules.step_ms)
        margin = PAGE + AFTER + 1 if self.rules.lasting else 1  # a reading may yet move by a step
        if len(self.index) and step.min() - margin < (self.index["page"][-1] + 1) * PAGE:
            around = np.linspace(-margin, margin, 5).astype(int)
            self.thaw(np.unique((step[:, None] + around) // PAGE), store, garbage)
        before = self.rows.step
        self.rows, changed, displaced = self._merged(log, step, offset_ms)
        self.log, self.saved_log = bytearray(), 0
        self.changed_from = min(self.changed_from, int(step.min()) - 1)
        if not len(changed):
            return Folded(changed, 0)
        runs, apart = [changed], min(self.rules.layout.span, PAGE)
        if changed[-1] - changed[0] > apart:
            runs = np.split(changed, np.flatnonzero(np.diff(changed) > apart) + 1)
        for first, last in ((int(run[0]), int(run[-1])) for run in runs):
            head.pending.update(self.rules.seeing(first, last))
            lasting.note(self, first, last)
        if len(before) and changed[0] <= before[-1]:
            behind = np.setdiff1d(changed[changed < before[-1]] // PAGE, before // PAGE)
            head.backlog = list({*head.backlog, *behind.tolist()})
            changed = np.setdiff1d(changed, before, assume_unique=True)
        return Folded(changed, displaced)

    def preview(self, phase_ms: int) -> Rows:
        """The rows in memory as folding the log would leave them."""
        if not len(log := self.logged()):
            return self.rows
        return self._merged(log, *snap(log[:, 0] - phase_ms, self.rules.step_ms)).rows

    def _merged(self, log: np.ndarray, step: np.ndarray, offset_ms: np.ndarray) -> Merged:
        if np.abs(offset_ms).max() > self.rules.step_ms / 4:
            step, offset_ms = self._apart(step, offset_ms)
        held = list(map(self.schema.channels.index, self.rules.held))
        values = log[:, LOG_HEAD:].view(np.float64)
        return merge(self.rows, step, ranks(offset_ms, log[:, 1]), values, held)

    def thaw(self, wanted: Iterable[int], store: Store, garbage: list[Ref]) -> None:
        """Bring those of these pages that are in the store back into memory."""
        chosen = np.isin(self.index["page"], np.fromiter(wanted, np.int64))
        if not chosen.any():
            return
        entries = self.index[chosen]
        parts = [pages.unpack(store.get(ref)) for ref in pages.refs(entries)]
        rows = join([self.rows, *(part.widened(self.rows.channels) for part in parts)])
        self.rows = rows[rows.step.argsort(kind="stable")]
        self.head.backlog += entries["page"][entries["outage"]].tolist()
        self.changed_from = min(self.changed_from, int(entries["page"][0]) * PAGE)
        self.index, self.index_changed = self.index[~chosen], True
        self.has_thawed = True
        garbage += pages.refs(entries)

    def spare_pages(self, everything: bool) -> Iterator[tuple[int, Rows]]:
        """The pages in memory that neither the next window nor a waiting revision needs."""
        if not len(self.rows):
            return
        head, layout, step = self.head, self.rules.layout, self.rows.step
        # Where readings have come late before, the window that went out last stays too.
        oldest = self.rules.closed(head.front) + (not self.has_thawed)
        first = (oldest * layout.window - layout.context) // PAGE
        first -= bool(self.rules.lasting)
        needed = set() if everything else set(range(first, head.front // PAGE + 2))
        if step[0] // PAGE in needed and step[-1] // PAGE in needed:
            return
        if not everything:
            needed |= span_pages(
                [w for w in head.pending if w <= self.rules.closed(head.front)], self.rules
            )
        for page in sorted(set((step // PAGE).tolist()) - needed):
            yield page, self.rows.between(page * PAGE, (page + 1) * PAGE)

    def freeze(self, stored: Iterable[tuple[int, Rows, Ref]], now_ms: float) -> None:
        """Note that these pages are in the store, and let go of their rows."""
        backlog = set(self.head.backlog)
        entries = [
            (page, now_ms, page in backlog or pages.has_outage(page, rows), ref)
            for page, rows, ref in stored
        ]
        self.head.backlog = list(backlog.difference(entry[0] for entry in entries))
        index = np.concatenate([self.index, np.array(entries, pages.INDEX)])
        self.index, self.index_changed = index[index["page"].argsort(kind="stable")], True
        self.shed()

    def shed(self) -> None:
        """Let go of the rows whose pages are in the store."""
        if len(self.index):
            page, stored = self.rows.step // PAGE, self.index["page"]
            self.rows = self.rows[stored.take(stored.searchsorted(page), mode="clip") != page]

    def prune(self, level_ms: float, garbage: list[Ref]) -> None:
        """Drop the pages that can no longer be revised."""
        head, held = self.head, set((self.rows.step // PAGE).tolist())
        lapsed = pages.lapsed(self.index, held, head.sealed, head.front, self.rules, level_ms)
        if lapsed.any():
            # What the log holds has been let in, so its windows must be able to go out.
            window_ms = self.rules.step_ms * self.rules.layout.window
            logged = (self.logged()[:, 0] - self.origin_ms) // window_ms
            unsent = span_pages(head.pending | set(logged.tolist()), self.rules)
            lapsed &= ~np.isin(self.index["page"], list(unsent))
            self.drop(lapsed, held | unsent, garbage)

    def drop(self, chosen: np.ndarray, held: set[int], garbage: list[Ref]) -> None:
        dropped, self.index, self.index_changed = self.index[chosen], self.index[~chosen], True
        garbage += pages.refs(dropped)
        kept = [*held, *self.index["page"].tolist()]
        pages.seal(self.head.sealed, dropped["page"].tolist(), kept)
        lasting.forget(self)
        self.settle()

    def logged(self) -> np.ndarray:
        return np.frombuffer(self.log, np.int64).reshape(-1, LOG_HEAD + self.rows.channels)

    def _apart(self, step: np.ndarray, offset_ms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New readings about halfway between two steps go the way that their neighbours went."""
        near = self.rows.between(int(step.min()) - PAGE, int(step.max()) + PAGE)
        both = np.concatenate([step, near.step]), np.concatenate([offset_ms, near.offset_ms])
        apart = keep_apart(np.zeros_like(both[0]), *both, self.rules.step_ms)
        moved = apart[0][: len(step)]
        # The windower has let each reading in by its nearest step.
        allowed = ~intervals.holds(self.head.sealed, moved)
        return np.where(allowed, moved, step), np.where(allowed, apart[1][: len(step)], offset_ms)


@lru_cache(maxsize=4096)
def _arranged(
    own: Schema, wanted: Schema
) -> tuple[Schema, list[int] | None, frozenset[str], Callable[..., bytes]]:
    """Shared by all the series that are alike."""
    place = {name: column for column, name in enumerate(own.channels)}
    columns = None if own == wanted else [place[name] for name in wanted.channels]
    pack = struct.Struct(f"{LOG_HEAD}q{len(own.channels)}d").pack
    return own, columns, frozenset(wanted.channels), pack


def span_pages(windows: Iterable[int], rules: Rules) -> set[int]:
    layout, more = rules.layout, bool(rules.lasting)
    firsts = (window * layout.window - layout.context for window in windows)
    return {
        p for at in firsts for p in range(at // PAGE - more, (at + layout.span - 1) // PAGE + 1)
    }
