"""A saved series under the present settings and models, which may be others than before."""

import numpy as np

from dts_stream.windows import pages
from dts_stream.windows.rows import EARLY, TARDY
from dts_stream.windows.rules import NEVER, PAGE
from dts_stream.windows.track import UNCHANGED, Head, Track, series_of
from dts_stream.windows.windower import Windower


def refit(windower: Windower, key: str, track: Track, window: int) -> bool:
    """File a series whose windows were of this length. Returns whether it had to change."""
    kind = windower.catalogue.resume(series_of(key, track.head), track.schema)
    if regridded := kind.schema.step_ms != track.schema.step_ms:
        track = _regridded(windower, track, window, kind.schema.step_ms)
    track.adopt(rules := windower.catalogue.rules(kind))
    if window != windower.window:
        # The windows that had yet to go out, and those in memory, go out at the new length.
        head = track.head
        runs = [(old * window, (old + 1) * window - 1) for old in head.pending]
        runs += [(step, step) for step in track.rows.step.tolist()]
        head.pending, head.through = {w for run in runs for w in rules.seeing(*run)}, NEVER
        track.settle()
    windower.roster.place(key, track)
    return regridded or window != windower.window or track.changed_from != UNCHANGED


def _regridded(windower: Windower, track: Track, window: int, step_ms: int) -> Track:
    """The series begun anew on another step, from the readings in memory or yet to go out."""
    roster, old, old_ms = windower.roster, track.head, track.schema.step_ms
    unsent = (range(number * window, (number + 1) * window) for number in old.pending)
    roster.thaw(track, {step // PAGE for steps in unsent for step in steps})
    roster.garbage += pages.refs(track.index)
    rows = track.rows
    time_ms = rows.step * old_ms + (old.phase_ms or 0) + rows.offset_ms
    doubts = rows.rank.min(axis=1) & (EARLY | TARDY)
    log = np.column_stack([time_ms, doubts, rows.values.view(np.int64)]).tobytes() + track.log
    head = Head(old.front * old_ms // step_ms, roster.clock.silence_ms, ignored=old.ignored)
    head.era, head.since_ms, head.ended = old.era, old.since_ms, old.ended
    if len(behind := track.index["page"][track.index["page"] * PAGE < old.front]):
        head.sealed = [NEVER, (int(behind[-1]) + 1) * PAGE * old_ms // step_ms]
    return Track(track.schema._replace(step_ms=step_ms), head, rows[:0], bytearray(log))
