"""Cut a series' pending windows out of its rows."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dts_stream.windows.fleet import Fleet
from dts_stream.windows.rules import NEVER, PAGE, revision
from dts_stream.windows.track import Track, span_pages


class Due(NamedTuple):
    window: int
    revision: int
    step: np.ndarray  # the steps of its span that have a measurement
    values: np.ndarray


def newest_window(track: Track, fleet: Fleet) -> int:
    """The newest window that has a measurement, and has yet to go out."""
    size, index = fleet.rules.layout.window, track.index
    newest = int(track.rows.step[-1]) if len(track.rows) else NEVER
    if len(index) and index["page"][-1] * PAGE > newest and track.head.pending:
        fleet.thaw(track, index["page"][-1:])
        newest = int(track.rows.step[-1])
    return newest // size


def cut(track: Track, fleet: Fleet, through: float) -> Iterator[Due]:
    """The pending windows up to `through`, but for those with nothing to measure or estimate."""
    rules, pending = fleet.rules, track.head.pending
    layout, size = rules.layout, rules.layout.window
    if not (windows := sorted(window for window in pending if window <= through)):
        return
    pending.difference_update(windows)
    if (
        len(track.index)
        and windows[0] * size - layout.context < (track.index[-1]["page"] + 1) * PAGE
    ):
        fleet.thaw(track, span_pages(windows, rules))
    step, count, values = track.rows.step, track.rows.count, track.rows.values
    steps = step.data
    for window in windows:
        start = window * size
        own = slice(bisect_left(steps, start), bisect_left(steps, start + size))
        if bisect_left(steps, start - rules.max_gap) == own.stop or track.is_sealed(window, rules):
            continue
        first = start - layout.context
        span = slice(bisect_left(steps, first), bisect_left(steps, first + layout.span))
        around = span.stop - span.start - (own.stop - own.start)
        yield Due(window, revision(sum(count[own].data), around), step[span], values[span])
