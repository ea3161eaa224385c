"""The series of one shard, and which of their readings are in memory."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from dts_stream.windows import pages
from dts_stream.windows.clock import Clock
from dts_stream.windows.pages import Ref, Store
from dts_stream.windows.rows import Rows
from dts_stream.windows.rules import Rules
from dts_stream.windows.track import Folded, Track

_PUT_BYTES = 4 << 20  # pages are stored in batches, since each call waits for the store


class Fleet:
    """Nothing in the store is dropped here. It becomes `garbage`, as saved states may need it."""

    def __init__(self, rules: Rules, store: Store, most_series: int, most_bytes: int) -> None:
        self.rules, self.store, self.clock = rules, store, Clock()
        self.most_series, self.most_bytes = most_series, most_bytes
        self.active: dict[str, Track] = {}
        # Series that have been silent for long, oldest first, and then those with no page left.
        self.expired: OrderedDict[str, Track] = OrderedDict()
        self.gone: OrderedDict[str, Track] = OrderedDict()
        self.changed: dict[str, None] = {}  # since the journal last looked, in order
        self.garbage: list[Ref] = []
        self.displaced = 0  # values that lost their step, since the caller last looked
        self.grown = 0  # bytes, since the last `tidy`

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

    def fold(self, track: Track) -> Folded:
        before = track.size
        folded = track.fold(self.rules, self.store, self.garbage)
        self.displaced += folded.displaced
        self.grown += track.size - before
        return folded

    def thaw(self, track: Track, wanted: Iterable[int]) -> None:
        before = track.size
        track.thaw(wanted, self.store, self.garbage)
        self.grown += track.size - before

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
            if spare := list(track.spare_pages(self.rules, everything)):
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
        for shelf in (self.active, self.expired, self.gone):
            self.garbage += [ref for track in shelf.values() for ref in pages.refs(track.index)]
            shelf.clear()

    def _freeze(self, batch: list[tuple[Track, list[tuple[int, Rows]]]]) -> None:
        blobs = [pages.pack(rows) for _, spare in batch for _, rows in spare]
        refs = iter(self.store.put(blobs, cold=True) if blobs else ())
        for track, spare in batch:
            track.freeze([(page, rows, next(refs)) for page, rows in spare], self.clock.now_ms)
            track.prune(self.rules, self.clock.level_ms, self.garbage)

    def _forget(self) -> None:
        """An expired series first loses its pages, and much later the memory of having had any."""
        oldest_ms = self.clock.level_ms - self.rules.outage_kept_ms
        while self.expired:
            series, track = next(iter(self.expired.items()))
            if (track.head.expired_ms or 0) > oldest_ms and len(self.expired) <= self.most_series:
                break
            track.drop(np.ones(len(track.index), bool), set(), self.rules, self.garbage)
            track.head.pending.clear()
            self.gone[series], self.changed[series] = self.expired.pop(series), None
        while len(self.gone) > self.most_series:
            self.changed[self.gone.popitem(last=False)[0]] = None
