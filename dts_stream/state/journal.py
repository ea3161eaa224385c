"""A windower as a list of blobs: a snapshot of every series, and then what has changed since.

Changes are appended until they outweigh the snapshot. So a save costs what changed, and a restore
reads at most twice what is in memory, however long the job has run.
"""

from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np

from dts_stream.state.packing import pack, unpack
from dts_stream.state.refitting import refit
from dts_stream.windows import pages
from dts_stream.windows.clock import Clock
from dts_stream.windows.newcomer import Newcomer
from dts_stream.windows.pages import Ref
from dts_stream.windows.readings import Schema
from dts_stream.windows.rows import Rows, join
from dts_stream.windows.rules import NEVER
from dts_stream.windows.track import UNCHANGED, Head, Track, series_of
from dts_stream.windows.windower import Windower

ENTRY_BYTES = 1 << 20  # so that a snapshot is never held whole beside the state itself
LEAST_SPARE_BYTES = 1 << 20
MOST_CHANGES = 200  # entries, as each save lists them all
_HEAD_BYTES = 100


class Journal(msgspec.Struct):
    entries: list[Ref] = []
    spare_bytes: int = 0  # how much more may be appended before the next snapshot
    spare_entries: int = 0
    clock: Clock = msgspec.field(default_factory=Clock)
    window: int = 0  # the length by which its series' windows are numbered


class _Series(msgspec.Struct, array_like=True, gc=False):
    schema: int  # an index into the entry's
    head: Head
    due: bool
    log_from: int
    log: bytes
    rows_from: int  # the step from which these replace the earlier ones
    rows: bytes
    index: bytes | None


class _Entry(msgspec.Struct, array_like=True):
    schemas: list[Schema]
    series: dict[str, _Series | None]
    newcomers: dict[str, Newcomer] = {}
    retries: list[tuple[str, int, int, float]] | None = None


def save(windower: Windower, before: Journal) -> Journal:
    """Write what has changed. Entries that are no longer needed join the roster's garbage."""
    roster = windower.roster
    roster.tidy()
    whole = before.spare_bytes <= 0 or before.spare_entries <= 0
    names = [*dict(roster.tracks()), *roster.newcomers] if whole else list(roster.changed)
    roster.changed.clear()
    refs, size = [], 0
    if names or windower.retries:
        for blob in _entries(windower, names, whole):
            refs += roster.store.put([blob])
            size += len(blob)
    clock, window = msgspec.structs.replace(roster.clock), windower.window
    if whole:
        roster.garbage += before.entries
        return Journal(refs, max(size, LEAST_SPARE_BYTES), MOST_CHANGES, clock, window)
    spare = before.spare_bytes - size, before.spare_entries - len(refs)
    return Journal(before.entries + refs, *spare, clock, window)


def restore(windower: Windower, journal: Journal, wanted: Callable[[str], bool]) -> bool:
    """Add the journal's wanted series. Returns whether further saves may be appended to it."""
    roster, as_saved = windower.roster, journal.window == windower.window
    found: dict[str, tuple[Track | Newcomer, bool]] = {}
    retries: list[tuple[str, int, int, float]] = []
    for ref in journal.entries:
        entry = unpack(roster.store.get(ref), _Entry)
        retries = retries if entry.retries is None else entry.retries
        found |= {key: (each, False) for key, each in entry.newcomers.items() if wanted(key)}
        for key, saved in entry.series.items():
            before, _ = found.pop(key, (None, False))
            if saved and wanted(series_of(key, saved.head)):
                track = before if isinstance(before, Track) else None
                found[key] = _apply(track, saved, entry.schemas[saved.schema]), saved.due
    later_ms = roster.clock.silence_ms - journal.clock.silence_ms
    for key, (each, due) in sorted(found.items(), key=lambda item: _expired_ms(item[1][0])):
        if isinstance(each, Newcomer):
            each.moved_ms += later_ms
            roster.newcomers[key] = each
            continue
        each.head.moved_ms += later_ms
        each.head.wake_ms += later_ms
        as_saved &= not (changed := refit(windower, key, each, journal.window))
        if key in roster.active and (due or changed):
            roster.closing[key] = roster.clock.now_ms
    if journal.window == windower.window:
        windower.retries |= {(k, window): (n, at) for k, window, n, at in retries if k in found}
    return as_saved and not later_ms


def _expired_ms(series: Track | Newcomer) -> float:
    return (isinstance(series, Track) and series.head.expired_ms) or 0


def _entries(windower: Windower, keys: Iterable[str], whole: bool) -> Iterator[bytes]:
    roster, entry, numbers, size = windower.roster, _Entry([], {}), dict[int, int](), 0
    for key in keys:
        if newcomer := roster.newcomers.get(key):
            entry.newcomers[key] = newcomer
            size += 16 * (sum(newcomer.counts.values()) + len(newcomer.repeats))
        elif track := roster.find(key):
            if (number := numbers.setdefault(id(track.schema), len(numbers))) == len(entry.schemas):
                entry.schemas.append(track.schema)
            due = key in roster.closing or key in roster.revising
            entry.series[key] = saved = _describe(track, number, due, whole)
            size += _HEAD_BYTES + len(saved.log) + len(saved.rows) + len(saved.index or b"")
        else:
            entry.series[key] = None
        if size > ENTRY_BYTES:
            yield pack(entry)
            entry, numbers, size = _Entry([], {}), {}, 0
    entry.retries = [(*name, *when) for name, when in windower.retries.items()]
    yield pack(entry)


def _describe(track: Track, schema: int, due: bool, whole: bool) -> _Series:
    log_from, rows_from = (0, NEVER) if whole else (track.saved_log, track.changed_from)
    rows = b"" if rows_from == UNCHANGED else pages.pack(track.rows.between(rows_from, UNCHANGED))
    index = track.index.tobytes() if whole or track.index_changed else None
    track.saved_log, track.changed_from, track.index_changed = len(track.log), UNCHANGED, False
    log = bytes(track.log[log_from:])
    return _Series(schema, track.head, due, log_from, log, rows_from, rows, index)


def _apply(track: Track | None, saved: _Series, schema: Schema) -> Track:
    track = track or Track(schema, saved.head, Rows.empty(len(schema.channels)))
    track.schema, track.head = schema, saved.head
    track.log[saved.log_from :] = saved.log
    track.saved_log = len(track.log)
    if saved.rows:
        earlier = [] if saved.rows_from == NEVER else [track.rows.between(NEVER, saved.rows_from)]
        track.rows = join([*earlier, pages.unpack(saved.rows)])
    if saved.index is not None:
        track.index = np.frombuffer(saved.index, pages.INDEX)
        track.shed()
    return track
