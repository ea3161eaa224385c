"""One series: how far it has come, which of its windows are due, and what it leaves behind.

Windows are numbered from the epoch: window `n` starts at step `n * window`.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from dts_stream.windows.batch import Layout
from dts_stream.windows.store import Store

NEVER = -(2**50)  # a step or window before any other
SEALED = -1
SPREAD = -1


@dataclass(frozen=True)
class Rules:
    """Lengths are in steps."""

    layout: Layout
    lateness: int
    max_gap: int
    channels: int

    def closed(self, step: int) -> int:
        """The newest window whose span ends at or before this step."""
        return (step - self.layout.lookahead) // self.layout.window - 1

    def span_end(self, window: int) -> int:
        return (window + 1) * self.layout.window + self.layout.lookahead

    def first_open(self, progress: int) -> int:
        """The oldest window that can still be revised."""
        return self.closed(progress - self.lateness) + 1

    def first_accepted(self, progress: int) -> int:
        """The oldest step that touches no window but those that can still be revised."""
        return self.span_end(self.first_open(progress) - 1)


class Tombstone(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What an expired series has sent, so that nothing it sends later is hidden behind that.

    Windows before `floor`, and those that `sent` marks SEALED, hold measurements that are no
    longer known, so they stay as they are. The others held only estimates, and are outranked.
    """

    floor: int
    sent: dict[int, int]

    def seals(self, window: int) -> bool:
        return window < self.floor or self.sent.get(window) == SEALED


class Due(NamedTuple):
    window: int
    revision: int
    step: np.ndarray  # the steps of its span that have a reading
    values: np.ndarray


class Track(msgspec.Struct, array_like=True, gc=False):
    partition: int  # or SPREAD
    oldest_mark: int
    store: Store | None = None  # None also in a saved change that leaves the store as it was
    log: bytearray = msgspec.field(default_factory=bytearray)
    progress: int = NEVER  # the newest step that two readings vouch for: lateness counts from it
    last: int = NEVER  # the latest arrival beyond `progress`
    head: int = NEVER  # the newest step that is not a lone jump: it closes windows
    closes_at: int = NEVER  # a head at this step closes another window
    revises_below: int = NEVER  # a reading before this step touches a closed or sent window
    first_open: int = NEVER
    sent: dict[int, int] = {}  # the revisions of the open windows
    arrived_ms: float = 0  # on the silence clock, as is `wake_ms`
    wake_ms: float = 0

    def note(self, step: int, near: int) -> None:
        """Move on to a step beyond `progress`. It takes two readings to move `progress` itself."""
        if step != self.last:
            self.progress = max(self.progress, min(step, self.last))
            self.last = step
            self.head = max(self.head, step if step - self.progress <= near else self.progress)

    def collect(
        self, rules: Rules, tombstone: Tombstone | None, through: int, flush: bool
    ) -> Iterator[Due]:
        """Yield each window that is closed or sent and has changed, then drop what is not needed.

        Windows up to `through` count as closed, and with `flush` those up to the newest reading.
        """
        layout, size = rules.layout, rules.layout.window
        rows, seen = (self.store or Store()).fold(self.log, rules.channels)
        self.log = bytearray()
        steps, closed = rows.step.data, rules.closed(self.head)
        through = max(through, closed, steps[-1] // size if flush else NEVER)
        through = max([through, *self.sent])
        for window in self._within_reach(rules, steps, through):
            start = window * size
            first = bisect_left(steps, start - layout.context)
            stop = bisect_left(steps, rules.span_end(window))
            revision = int(np.add.reduce(rows.readings[first:stop], dtype=np.int32))
            if tombstone:
                if tombstone.seals(window):
                    continue
                revision += tombstone.sent.get(window, 0)
            if self.sent.get(window) == revision:
                continue
            reach = bisect_left(steps, start - rules.max_gap), bisect_left(steps, start + size)
            if not all(map(math.isnan, rows.values[slice(*reach)].flat)):
                self.sent[window] = revision
                yield Due(window, revision, rows.step[first:stop], rows.values[first:stop])

        self.first_open = rules.first_open(self.progress)
        self.sent = {window: n for window, n in self.sent.items() if window >= self.first_open}
        self.closes_at = rules.span_end(closed + 1)
        self.revises_below = rules.span_end(max([closed, *self.sent]))
        keep = bisect_left(steps, self.first_open * size - layout.context)
        self.store = Store.of(rows, seen, keep, rules.first_accepted(self.progress))
        self.oldest_mark = int(rows.mark[keep:].min())

    def _within_reach(self, rules: Rules, steps: Sequence[int], through: int) -> Iterator[int]:
        """The open windows that have a reading inside them, or at most `max_gap` steps before."""
        window, size = self.first_open, rules.layout.window
        while (row := bisect_left(steps, window * size - rules.max_gap)) < len(steps):
            window = max(window, steps[row] // size)
            if window > through:
                return
            yield window
            window += 1

    def tombstone(self, rules: Rules, earlier: Tombstone | None) -> Tombstone:
        """What to remember once everything has been collected."""
        size, earlier = rules.layout.window, earlier or Tombstone(NEVER, {})
        floor = max(self.head // size + 1, earlier.floor)
        steps = (self.store or Store()).fold(self.log, rules.channels)[0].step
        sent = earlier.sent | self.sent | dict.fromkeys((steps // size).tolist(), SEALED)
        return Tombstone(floor, {window: n for window, n in sent.items() if window >= floor})
