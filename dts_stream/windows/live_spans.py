"""Cut the spans of live rows out of their series' rows and logs, and leave both as they are."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dts_stream.windows import lasting
from dts_stream.windows.gaps import LONG, lead_in
from dts_stream.windows.grid import snap
from dts_stream.windows.pace import Pace
from dts_stream.windows.readings import Heading, Ready
from dts_stream.windows.roster import Roster
from dts_stream.windows.rows import Rows
from dts_stream.windows.rules import BATCH_CELLS, PAGE, live_revision
from dts_stream.windows.spans import StreamSpans, Stretch
from dts_stream.windows.track import LOG_HEAD, Track


class Step(NamedTuple):
    key: str
    track: Track
    pace: Pace
    step: int
    first: bool  # it has had no row before
    offline: bool = False


class LiveReady(NamedTuple):
    """Each window is one step. A heading's `due_ms` is that step's time, in its first row only."""

    ready: Ready
    offline: np.ndarray


def as_live(steps: Sequence[Step], roster: Roster) -> Iterator[LiveReady]:
    alike: dict[tuple[int, int], list[Step]] = {}
    for each in steps:
        alike.setdefault((id(each.track.rules), id(each.track.schema)), []).append(each)
    for same in alike.values():
        track = same[0].track
        most = max(BATCH_CELLS // (track.rules.live.span * track.rows.channels), 1)
        for first in range(0, len(same), most):
            if len((live := _cut(same[first : first + most], roster)).ready):
                yield live


def _cut(steps: list[Step], roster: Roster) -> LiveReady:
    rules, columns = steps[0].track.rules, steps[0].track.columns
    back = rules.live.context + PAGE * bool(rules.lasting)
    for each in steps:
        roster.thaw_steps(each.track, each.step - back, each.step + 1)
    values, counts = _spans(steps)
    headings, kept = [], []
    for row, (each, count) in enumerate(zip(steps, counts, strict=True)):
        pace, revision = each.pace, live_revision(count)
        if each.step == pace.heard:
            if revision == pace.revision:
                continue  # a repeat
            pace.revision = revision
        time_ms = each.step * rules.step_ms + pace.phase_ms if each.first else math.nan
        kept.append(row)
        headings.append(
            Heading(each.key, each.step, pace.phase_ms, revision, time_ms, each.track.head.era)
        )
    if len(kept) < len(steps):
        steps, values = [steps[row] for row in kept], values[kept]
    values, before = values[..., columns] if columns else values, None
    wide: list[Stretch | None] = [None] * len(steps)
    if rules.held:
        before = np.array([_held_before(each) for each in steps])
    if rules.max_gap > LONG:
        wide = [_before_gaps(each, roster, span) for each, span in zip(steps, values, strict=True)]
    start, offline = np.array([each.step for each in steps]), [each.offline for each in steps]
    spans = StreamSpans(rules.live, start, values, before, wide=wide)
    return LiveReady(Ready(rules.kind, spans, headings), np.array(offline, bool))


def _spans(steps: list[Step]) -> tuple[np.ndarray, list[int]]:
    """The spans, and how many values each one's last step has received.

    All the logs are laid on at once. Only where two readings share a cell do they need a contest.
    """
    track = steps[0].track
    length, channels, step_ms = track.rules.live.span, track.rows.channels, track.rules.step_ms
    values = np.full((len(steps), length, channels), np.nan)
    doubtful = {row for row, each in enumerate(steps) if _lay(each.track.rows, each, values[row])}

    logs = [each.track.log for each in steps]
    log = np.frombuffer(b"".join(logs), np.int64).reshape(-1, LOG_HEAD + channels)
    owner = np.arange(len(steps)).repeat([len(each) // track.width for each in logs])
    origin_ms = np.array([(e.step + 1 - length) * step_ms + e.pace.phase_ms for e in steps])
    place, offset_ms = snap(log[:, 0] - origin_ms[owner], step_ms)
    inside = (place >= 0) & (place < length)
    new, owner = log[inside, LOG_HEAD:].view(np.float64), owner[inside]
    cell = ((owner * length + place[inside]) * channels)[:, None] + np.arange(channels)
    cell, new, flat = cell[new == new], new[new == new], values.reshape(-1)
    shared = ~np.isnan(flat[cell])
    flat[cell] = order = np.arange(len(cell))
    shared |= flat[cell] != order
    flat[cell] = new
    doubtful.update((cell[shared] // (length * channels)).tolist())
    doubtful.update(owner[np.abs(offset_ms[inside]) > step_ms / 4].tolist())

    counts = np.count_nonzero(values[:, -1] == values[:, -1], axis=1).tolist()
    for row in doubtful:
        each, values[row] = steps[row], np.nan
        _lay(rows := each.track.preview(each.pace.phase_ms), each, values[row])
        counts[row] = int(rows.between(each.step, each.step + 1).count.sum())
    return values, counts


def _lay(rows: Rows, each: Step, span: np.ndarray) -> bool:
    """Copy those of the rows that lie in the span. Returns whether they go as far as its end."""
    step, origin = rows.step, each.step + 1 - len(span)
    first, stop = bisect_left(step.data, origin), bisect_left(step.data, each.step + 1)
    if first < stop:
        span[step[first:stop] - origin] = rows.values[first:stop]
    return first < stop and step[stop - 1] == each.step


def _held_before(each: Step) -> list[float]:
    rules = each.track.rules
    first = each.step - rules.live.context
    return [
        lasting.previous(each.track, name, first)[1] if name in rules.held else math.nan
        for name in rules.kind.schema.channels
    ]


def _before_gaps(each: Step, roster: Roster, span: np.ndarray) -> Stretch | None:
    """The rows since well before any long gap that is still to be estimated."""
    track, rules, firsts = each.track, each.track.rules, []
    silent = np.isnan(span[-LONG - 1 :]).all(axis=0).tolist()
    for name, is_silent in zip(rules.kind.schema.channels, silent, strict=True):
        if is_silent and name not in rules.held and (limit := rules.lasting.get(name, 0)) > LONG:
            left = lasting.previous(track, name, each.step - LONG)[0]
            firsts += [left - lead_in(limit)] * (each.step - left <= limit)
    if not firsts:
        return None
    first = min(*firsts, each.step - rules.live.context)
    roster.thaw_steps(track, first, each.step + 1)
    rows = track.preview(each.pace.phase_ms).between(first, each.step + 1)
    return rows.step, rows.values[:, track.columns or slice(None)]
