"""Cut a series' pending windows out of its rows."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dts_stream.windows import lasting
from dts_stream.windows.gaps import AFTER, LONG, lead_in
from dts_stream.windows.readings import Heading, Ready
from dts_stream.windows.roster import Roster
from dts_stream.windows.rows import Rows
from dts_stream.windows.rules import NEVER, PAGE, Rules, revision
from dts_stream.windows.spans import StreamSpans, Stretch
from dts_stream.windows.track import Track, span_pages


class Due(NamedTuple):
    window: int
    revision: int
    step: np.ndarray  # the steps of its span that have a measurement
    values: np.ndarray
    before: dict[str, float]  # each held channel's value as the span begins
    wide: Stretch | None


def newest_window(track: Track, roster: Roster) -> int:
    """The newest window that has a measurement, and has yet to go out."""
    size, index = track.rules.layout.window, track.index
    newest = int(track.rows.step[-1]) if len(track.rows) else NEVER
    if len(index) and index["page"][-1] * PAGE > newest and track.head.pending:
        roster.thaw(track, index["page"][-1:])
        newest = int(track.rows.step[-1])
    return newest // size


def cut(track: Track, roster: Roster, through: float) -> Iterator[Due]:
    """The pending windows up to `through`, but for those with nothing to measure or estimate."""
    rules, pending = track.rules, track.head.pending
    if not (windows := sorted(window for window in pending if window <= through)):
        return
    pending.difference_update(windows)
    oldest = windows[0] * rules.layout.window - rules.layout.context - PAGE * bool(rules.lasting)
    if len(track.index) and oldest < (track.index[-1]["page"] + 1) * PAGE:
        roster.thaw(track, span_pages(windows, rules))
    yield from describe(track, roster, track.rows, windows)


def describe(track: Track, roster: Roster, rows: Rows, windows: list[int]) -> Iterator[Due]:
    """These windows of a series, as these rows of it have them."""
    rules, layout, size = track.rules, track.rules.layout, track.rules.layout.window
    step, count, values = rows.step, rows.count, rows.values
    steps = step.data
    for window in windows:
        start = window * size
        own = slice(bisect_left(steps, start), bisect_left(steps, start + size))
        in_reach = bisect_left(steps, start - min(rules.max_gap, LONG)) < own.stop
        if not (in_reach or _lasts_into(track, rules, start)) or track.is_sealed(window):
            continue
        first = start - layout.context
        span = slice(bisect_left(steps, first), bisect_left(steps, first + layout.span))
        around = span.stop - span.start - (own.stop - own.start)
        before = {name: lasting.previous(track, name, first)[1] for name in rules.held}
        wide = _around_gaps(track, roster, start) if rules.lasting else None
        around += bool(wide and wide[0][-1] >= first + layout.span)  # a gap's far end has come
        number = revision(sum(count[own].data), around)
        due = Due(window, number, step[span], values[span], before, wide)
        if columns := track.columns:
            wide = wide and (wide[0], wide[1][:, columns])
            due = due._replace(values=due.values[:, columns], wide=wide)
        yield due


def as_ready(batch: Sequence[tuple[Heading, Due]], rules: Rules) -> Ready:
    (headings, items), layout = zip(*batch, strict=True), rules.layout
    channels = rules.kind.schema.channels
    start = np.array([item.window for item in items]) * layout.window
    values, before = np.full((len(items), layout.span, len(channels)), np.nan), None
    for span, first, item in zip(values, start.tolist(), items, strict=True):
        whole = len(item.step) == layout.span
        span[slice(None) if whole else item.step - (first - layout.context)] = item.values
    if items[0].before:
        before = np.array([[item.before.get(name, np.nan) for name in channels] for item in items])
    spans = StreamSpans(layout, start, values, before, wide=[item.wide for item in items])
    return Ready(rules.kind, spans, list(headings))


def _lasts_into(track: Track, rules: Rules, start: int) -> bool:
    limits = rules.lasting.items()
    return any(start - lasting.previous(track, name, start)[0] <= limit for name, limit in limits)


def _around_gaps(track: Track, roster: Roster, start: int) -> Stretch | None:
    """The rows on both sides of the window's long gaps. None if it has no such gap."""
    rules, firsts, stops = track.rules, [], []
    stop = start + rules.layout.window
    for name in rules.lasting.keys() - rules.held:
        limit, left = rules.lasting[name], lasting.previous(track, name, start)[0]
        steps = lasting.measured(track, name, start, stop + rules.layout.lookahead)[0]
        ends = np.r_[left, steps, -NEVER]
        long = (np.diff(ends) > lasting.SEEN_GAP + 1) & (ends[:-1] < stop - 1) & (ends[1:] > start)
        if len(begins := ends[:-1][long & (ends[:-1] >= start - limit)]):
            firsts.append(int(begins[0]) - lead_in(limit))
            stops.append(int(begins[-1]) + limit + AFTER + 1)
    if not firsts:
        return None
    first = min(*firsts, start - rules.layout.context)
    stop = max(*stops, stop + rules.layout.lookahead)
    roster.thaw_steps(track, first, stop)
    rows = track.rows.between(first, stop)
    return (rows.step, rows.values) if len(rows) else None
