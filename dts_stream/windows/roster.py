"""The series of one shard, and which of their readings are in memory."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from dts_stream.windows import pages
from dts_stream.windows.clock import Clock
from dts_stream.windows.eras import earlier_key
from dts_stream.windows.newcomer import Newcomer
from dts_stream.windows.pages import Ref, Store
from dts_stream.windows.rows import Rows
from dts_stream.windows.rules import NEVER, PAGE
from dts_stream.windows.track import Folded, Track

_PUT_BYTES = 2 << 20  # pages are stored in batches, since each call waits for the store


class Roster:
    """Nothing in the store is dropped here. It becomes `garbage`, as saved states may need it."""

    def __init__(self, store: Store, most_series: int, most_bytes: int) -> None:
        self.store, self.clock = store, Clock()
        self.most_series, self.most_bytes = most_series, most_bytes
        self.active: dict[str, Track] = {}
        # Series that have been silent for long, oldest first, and then those with no page left.
        self.expired: OrderedDict[str, Track] = OrderedDict()
        self.gone: OrderedDict[str, Track] = OrderedDict()
        self.changed: dict[str, None] = {}  # since the journal last looked, in order
        self.garbage: list[Ref] = []
        self.grown = 0  # bytes, since the last `tidy`
        self.newcomers: dict[str, Newcomer] = {}
        # Series that have a window to send, and since when.
        self.closing: dict[str, float] = {}
        self.revising: dict[str, float] = {}
        # Those whose next step will close one, if anyone asks. They are not saved.
        self.nearing: dict[str, None] | None = None
        self.scan_ms = 0.0  # on the silence clock: when a series may next have fallen silent
        # Values that were not used since the caller last looked: by reason, and series or field.
        self.rejected = Counter[tuple[str, str]]()

    def __len__(self) -> int:
        return len(self.active) + len(self.newcomers)

    def tracks(self) -> Iterator[tuple[str, Track]]:
        return chain(self.active.items(), self.expired.items(), self.gone.items())

    def key_of(self, series: str, era: int) -> str:
        track = self.find(series)
        return series if track and track.head.era == era else earlier_key(series, era)

    def reject(self, reason: str, whose: str, values: int) -> None:
        self.rejected[reason, whose] += values

    def rouse(self, key: str, track: Track) -> Track:
        """Count a series among the active ones, be it new or expired."""
        track.head.expired_ms = None
        track.head.wake_ms = self.clock.arrival_ms + track.rules.grace_ms
        self.scan_ms, self.changed[key] = min(self.scan_ms, track.head.wake_ms), None
        self.place(key, track)
        return track

    def rename(self, key: str, new: str) -> None:
        track = self.active[new] = self.active.pop(key)
        track.saved_log, track.changed_from, track.index_changed = 0, NEVER, True
        self.changed[new] = self.changed[key] = None
        for waiting in (self.closing, self.revising):
            waiting.pop(key, None)

    def find(self, series: str) -> Track | None:
        return self.active.get(series) or self.expired.get(series) or self.gone.get(series)

    def place(self, series: str, track: Track | None) -> None:
        """File a series by its state, or forget it."""
        for shelf in (self.active, self.expired, self.gone):
            shelf.pop(series, None)
        if track and track.head.expired_ms is None:
            self.active[series] = track
        elif track:
            (self.expired if len(track.index) or track.size else self.gone)[series] = track

    def fold(self, track: Track, wait_from: int | None = None) -> Folded:
        """Readings from the time `wait_from` on stay in the log."""
        before, waiting = track.rows.table.nbytes, b""
        if wait_from is not None:
            waiting = track.take_log(wait_from).tobytes()
        folded = track.fold(self.store, self.garbage) if track.log else Folded(np.empty(0), 0)
        track.log += waiting
        if folded.displaced:
            self.reject("shared_step", "", folded.displaced)
        self.grown += track.rows.table.nbytes - before
        return folded

    def thaw(self, track: Track, wanted: Iterable[int]) -> None:
        before = track.size
        track.thaw(wanted, self.store, self.garbage)
        self.grown += track.size - before

    def thaw_steps(self, track: Track, first: int, stop: int) -> None:
        if len(track.index) and first < (track.index[-1]["page"] + 1) * PAGE:
            page = track.index["page"]
            self.thaw(track, page[(page >= first // PAGE) & (page * PAGE < stop)])

    def relieve(self) -> None:
        """Tidy before the next save, if much has come into memory."""
        if self.grown > self.most_bytes // 4:
            self.tidy()

    def tidy(self) -> None:
        """Store the pages that are not needed soon, and more if memory is short."""
        excess = sum(track.size for track in self.active.values()) - self.most_bytes
        batch: list[tuple[Track, list[tuple[int, Rows]]]] = []
        batch_bytes = 0
        for track in filter(None, map(self.find, self.changed)):
            everything = excess > 0 or (track.head.resting and not track.log)
            if excess > 0 and track.log:
                self.fold(track)
            if spare := list(track.spare_pages(everything)):
                batch.append((track, spare))
                size = sum(rows.table.nbytes for _, rows in spare)
                batch_bytes, excess = batch_bytes + size, excess - size
            if batch_bytes >= _PUT_BYTES:
                self._freeze(batch)
                batch, batch_bytes = [], 0
        self._freeze(batch)
        self._forget()
        self.grown = 0

    def clear(self) -> None:
        self.garbage += [ref for _, track in self.tracks() for ref in pages.refs(track.index)]
        waiting = self.newcomers, self.closing, self.revising
        for shelf in (self.active, self.expired, self.gone, *waiting):
            shelf.clear()

    def _freeze(self, batch: list[tuple[Track, list[tuple[int, Rows]]]]) -> None:
        blobs = [pages.pack(rows) for _, spare in batch for _, rows in spare]
        refs = iter(self.store.put(blobs, cold=True) if blobs else ())
        for track, spare in batch:
            track.freeze([(page, rows, next(refs)) for page, rows in spare], self.clock.now_ms)
            track.prune(self.clock.level_ms, self.garbage)

    def _forget(self) -> None:
        """An expired series first loses its pages, and much later the memory of having had any."""
        while self.expired:
            series, track = next(iter(self.expired.items()))
            oldest_ms = self.clock.level_ms - track.rules.outage_kept_ms
            if (track.head.expired_ms or 0) > oldest_ms and len(self.expired) <= self.most_series:
                break
            track.drop(np.ones(len(track.index), bool), set(), self.garbage)
            track.head.pending.clear()
            self.gone[series], self.changed[series] = self.expired.pop(series), None
        while len(self.gone) > self.most_series:
            self.changed[self.gone.popitem(last=False)[0]] = None
