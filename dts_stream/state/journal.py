"""A windower as a list of blobs: a snapshot of every series, and then what has changed since.

Changes are appended until they outweigh the snapshot. So a save costs what changed, and a restore
reads at most twice what is in memory, however long the job has run.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import msgspec
import numpy as np

from dts_stream.state.packing import pack, unpack
from dts_stream.windows import pages
from dts_stream.windows.clock import Clock
from dts_stream.windows.pages import Ref
from dts_stream.windows.readings import Schema
from dts_stream.windows.rows import EARLY, TARDY, Rows, join
from dts_stream.windows.rules import NEVER, PAGE
from dts_stream.windows.track import UNCHANGED, Head, Track
from dts_stream.windows.windower import Windower

ENTRY_BYTES = 2 << 20  # so that a snapshot is never held whole beside the state itself
LEAST_SPARE_BYTES = 1 << 20
MOST_CHANGES = 200  # entries, as each save lists them all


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
    retries: list[tuple[str, int, int, float]] | None = None


def save(windower: Windower, before: Journal) -> Journal:
    """Write what has changed. Entries that are no longer needed join the fleet's garbage."""
    fleet = windower.fleet
    fleet.tidy()
    whole = before.spare_bytes <= 0 or before.spare_entries <= 0
    names = [*fleet.active, *fleet.expired, *fleet.gone] if whole else list(fleet.changed)
    fleet.changed.clear()
    refs, size = [], 0
    if names or windower.retries:
        for blob in _entries(windower, names, whole):
            refs += fleet.store.put([blob])
            size += len(blob)
    clock, window = msgspec.structs.replace(fleet.clock), windower.rules.layout.window
    if whole:
        fleet.garbage += before.entries
        return Journal(refs, max(size, LEAST_SPARE_BYTES), MOST_CHANGES, clock, window)
    spare = before.spare_bytes - size, before.spare_entries - len(refs)
    return Journal(before.entries + refs, *spare, clock, window)


def restore(windower: Windower, journal: Journal, wanted: Callable[[str], bool]) -> bool:
    """Add the journal's wanted series. Returns whether further saves may be appended to it."""
    fleet, tracks, due = windower.fleet, dict[str, Track](), dict[str, bool]()
    retries: list[tuple[str, int, int, float]] = []
    for ref in journal.entries:
        entry = unpack(fleet.store.get(ref), _Entry)
        schemas = [_shared(schema) for schema in entry.schemas]
        retries = retries if entry.retries is None else entry.retries
        for name, saved in entry.series.items():
            track = tracks.pop(name, None)
            if saved and wanted(name):
                tracks[name], due[name] = _apply(track, saved, schemas[saved.schema]), saved.due
    as_saved = journal.window == windower.rules.layout.window
    later_ms = fleet.clock.silence_ms - journal.clock.silence_ms
    for name, track in sorted(tracks.items(), key=lambda item: item[1].head.expired_ms or 0):
        track.head.moved_ms += later_ms
        track.head.wake_ms += later_ms
        if track.schema.step_ms != windower.schema.step_ms:
            _regrid(windower, name, track, journal.window)
            as_saved = False
            continue
        as_saved &= _fit(windower, track, journal.window)
        fleet.place(name, track)
        if name in fleet.active and (due[name] or journal.window != windower.rules.layout.window):
            windower.closing[name] = fleet.clock.now_ms
    if journal.window == windower.rules.layout.window:
        windower.retries |= {(s, window): (n, at) for s, window, n, at in retries if s in tracks}
    return as_saved and not later_ms


@lru_cache(maxsize=1024)
def _shared(schema: Schema) -> Schema:
    """One object for all the series that have this schema."""
    return schema


def _entries(windower: Windower, names: Iterable[str], whole: bool) -> Iterator[bytes]:
    schemas: dict[Schema, int] = {}
    series: dict[str, _Series | None] = {}
    size, schema, number = 0, None, 0
    for name in names:
        series[name] = None
        if not (track := windower.fleet.find(name)):
            continue
        if track.schema is not schema:
            schema, number = track.schema, schemas.setdefault(track.schema, len(schemas))
        due = name in windower.closing or name in windower.revising
        series[name] = saved = _describe(track, number, due, whole)
        if (
            size := size + len(saved.log) + len(saved.rows) + len(saved.index or b"")
        ) > ENTRY_BYTES:
            yield pack(_Entry(list(schemas), series))
            series, size = {}, 0
    retries = [(*name, *when) for name, when in windower.retries.items()]
    yield pack(_Entry(list(schemas), series, retries))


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


def _fit(windower: Windower, track: Track, window: int) -> bool:
    """Suit a series to the present channels and window. Returns whether it was so already."""
    rules, head, schema = windower.rules, track.head, windower.schema
    if track.schema == schema:
        track.schema = schema
    elif new := tuple(name for name in schema.channels if name not in set(track.schema.channels)):
        track.widen(_shared(Schema(schema.step_ms, track.schema.channels + new)))
    if window != rules.layout.window:
        # The windows that had yet to go out, and those in memory, go out at the new length.
        runs = [(old * window, (old + 1) * window - 1) for old in head.pending]
        runs += [(step, step) for step in track.rows.step.tolist()]
        head.pending, head.through = {w for run in runs for w in rules.seeing(*run)}, NEVER
    track.settle(rules)
    return track.changed_from == UNCHANGED


def _regrid(windower: Windower, name: str, track: Track, window: int) -> None:
    """Begin the series anew on another step, from the readings in memory or yet to go out."""
    unsent = (range(old * window, (old + 1) * window) for old in track.head.pending)
    windower.fleet.thaw(track, {step // PAGE for steps in unsent for step in steps})
    old_ms, new_ms, rows = track.schema.step_ms, windower.schema.step_ms, track.rows
    fleet, schema = windower.fleet, _shared(track.schema._replace(step_ms=new_ms))
    fleet.garbage += pages.refs(track.index)
    time_ms = rows.step * old_ms + (track.head.phase_ms or 0) + rows.offset_ms
    doubts = rows.rank.min(axis=1) & (EARLY | TARDY)
    log = np.column_stack([time_ms, doubts, rows.values.view(np.int64)]).tobytes() + track.log
    if not log:
        return
    head = Head(track.head.front * old_ms // new_ms, fleet.clock.silence_ms)
    if len(behind := track.index["page"][track.index["page"] * PAGE < track.head.front]):
        head.sealed = [NEVER, (int(behind[-1]) + 1) * PAGE * old_ms // new_ms]
    track = Track(schema, head, Rows.empty(rows.channels), bytearray(log))
    _fit(windower, track, windower.rules.layout.window)
    fleet.place(name, track)
    windower.closing[name] = fleet.clock.now_ms
