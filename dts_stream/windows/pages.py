"""The pages of a series that have left memory: where each is, and when it may be dropped.

A dropped page is sealed. A new revision of its windows would lack its measurements.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from dts_stream.windows import intervals
from dts_stream.windows.intervals import Edges
from dts_stream.windows.rows import Rows
from dts_stream.windows.rules import PAGE, Rules

OUTAGE_STEPS = 8  # at 10% loss, so many in a row are missing once in 10^8

Ref = tuple[int, int, int]  # only the store that gave it out knows what it means

# One entry for each page, in order of time.
INDEX = np.dtype([("page", "<i8"), ("stored_ms", "<i8"), ("outage", "?"), ("ref", "<i8", 3)])
NO_PAGES = np.empty(0, INDEX)


class Store(Protocol):
    """Keeps blobs, which never change. `cold` ones are seldom read, and stay long."""

    def put(self, blobs: Sequence[bytes], cold: bool = False) -> list[Ref]: ...

    def get(self, ref: Ref) -> bytes: ...

    def drop(self, refs: Iterable[Ref]) -> None: ...


def refs(index: np.ndarray) -> list[Ref]:
    return list(map(tuple, index["ref"].tolist()))


def pack(rows: Rows) -> bytes:
    return np.array([rows.channels, rows.table.shape[1]], "<i8").tobytes() + rows.table.tobytes()


def unpack(blob: bytes) -> Rows:
    words = np.frombuffer(blob, "<i8")
    return Rows(words[2:].reshape(-1, words[1]), int(words[0]))


def has_outage(page: int, rows: Rows) -> bool:
    if PAGE - len(rows) < OUTAGE_STEPS // 2:
        return False
    # A hole at either end may go on in the next page, so half the length counts there.
    ends = [page * PAGE - 1 - OUTAGE_STEPS // 2], [(page + 1) * PAGE + OUTAGE_STEPS // 2]
    return bool(np.diff(np.concatenate([ends[0], rows.step, ends[1]])).max() > OUTAGE_STEPS)


def lapsed(
    index: np.ndarray, held: set[int], sealed: Edges, front: int, rules: Rules, level_ms: float
) -> np.ndarray:
    """Which pages no reading that is within the lateness can touch any more.

    `held` are the pages in memory. All that was sent before `level_ms` has been read.
    """
    page = index["page"]
    stop = (page + 1) * PAGE
    # By its own time too: where a clock ran ahead, the right readings are yet to come.
    age_ms = level_ms - np.maximum(index["stored_ms"], stop * rules.step_ms)
    old = (age_ms > rules.kept_ms) & (stop + rules.layout.span <= front - rules.lateness)
    if not old.any():
        return old
    whole = np.concatenate([page[~index["outage"]], np.fromiter(held, np.int64)])
    for side in (page - 1, page + 1):
        inland = np.isin(side, whole) | intervals.holds(sealed, side * PAGE)
        old &= (inland & ~index["outage"]) | (age_ms > rules.outage_kept_ms)
    return old


def seal(sealed: Edges, dropped: list[int], kept: Iterable[int]) -> None:
    """Seal these pages, and each hole between sealed ones that no kept page lies in."""
    for page in dropped:
        intervals.add(sealed, page * PAGE, (page + 1) * PAGE)
    holes = np.searchsorted(sealed, np.fromiter(kept, np.int64) * PAGE, "right")
    for hole in sorted(set(range(2, len(sealed), 2)) - set(holes.tolist()), reverse=True):
        del sealed[hole - 1 : hole + 1]
