"""Channels whose gaps matter beyond a window's span: held values, counters, a raised `max_gap`.

A series marks the measurement before each of their gaps of a page or more, and their newest one.
So the start of any gap is found in memory, however long ago it was.
"""

from bisect import bisect_left
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.windows.gaps import AFTER
from dts_stream.windows.rules import NEVER, PAGE

if TYPE_CHECKING:
    from dts_stream.windows.track import Track

Mark = tuple[int, float]  # a measurement's step and value
UNMARKED: Mark = NEVER, np.nan
SEEN_GAP = 16  # steps: a window sees both ends of a gap that is no longer


def measured(track: "Track", name: str, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """A channel's steps and values in this range, of the rows in memory."""
    rows = track.rows.between(first, stop)
    column = rows.values[:, track.schema.channels.index(name)]
    return rows.step[column == column], column[column == column]


def previous(track: "Track", name: str, step: int) -> Mark:
    """The channel's last measurement before this step. The page before must be in memory."""
    steps, values = measured(track, name, step - PAGE, step)
    if len(steps):
        return int(steps[-1]), float(values[-1])
    marks = track.head.marks.get(name, [])
    return marks[at - 1] if (at := bisect_left(marks, (step,))) else UNMARKED


def note(track: "Track", first: int, last: int) -> None:
    """Readings came for these steps: renew the marks, and make the gaps beside them pending.

    The two pages on either side must be in memory.
    """
    head, rules, size = track.head, track.rules, track.rules.layout.window
    low, high = first - AFTER, last + PAGE + 1
    for name, limit in rules.lasting.items():
        steps, values = measured(track, name, low, high)
        if not len(steps) or steps[0] > last:
            continue
        marks, before = head.marks.get(name, []), previous(track, name, low)
        later = marks[bisect_left(marks, (last + 1,)) :]
        ends = np.r_[before[0], steps, -NEVER]
        lengths, values = np.diff(ends) - 1, np.r_[before[1], values]
        near = (ends[:-1] > NEVER) & (ends[:-1] <= last)
        marked = near & (lengths >= PAGE)
        earlier = marks[: bisect_left(marks, (before[0],))]
        new = zip(ends[:-1][marked].tolist(), values[marked].tolist(), strict=True)
        head.marks[name] = [*earlier, *new, *later]
        for at in np.flatnonzero(near & (lengths > min(SEEN_GAP, rules.layout.lookahead))).tolist():
            start, end = int(ends[at]) + 1, int(ends[at + 1])
            if end == -NEVER:  # its end is not in sight, and what lies ahead goes out in its time
                end = later[0][0] if later else max(head.front, (head.through + 1) * size - 1)
            head.pending.update(range(start // size, min(end, start + limit) // size + 1))


def forget(track: "Track") -> None:
    """Of the marks in sealed steps, only the last can still begin a gap that is wanted."""
    if sealed := track.head.sealed:
        for marks in track.head.marks.values():
            first, stop = (bisect_left(marks, (edge,)) for edge in sealed[-2:])
            del marks[first : max(stop - 1, first)]
