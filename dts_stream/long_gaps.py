"""Which gaps of a batch are filled whole, not window by window, and their estimates.

Each is a function of the steps around its gap alone, so all the windows that it crosses agree.
"""

import logging
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.errors import reason_for
from dts_stream.model.bridging import bridge
from dts_stream.model.counters import resets_in
from dts_stream.model.estimate import line_estimate
from dts_stream.model.span import FADE, MARGIN
from dts_stream.windows.batch import Spans
from dts_stream.windows.gaps import AFTER, LONG, lead_in

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

_LEAD_IN = 1024  # steps before a gap that are read, or twice its length, as far as `max_gap` allows


class Gap(NamedTuple):
    """The steps from `first` up to `stop`. Those before `taken` are left to the network."""

    first: int
    stop: int
    closed: bool  # `stop` is measured
    taken: int


class Piece(NamedTuple):
    """The part of a gap that lies in one window."""

    row: int
    channel: int
    place: slice
    bands: np.ndarray  # (3, step): value, lo and hi
    season: np.ndarray
    fallback: str | None
    share: np.ndarray  # (step,) its weight, beside the network's estimate

    @property
    def cells(self) -> tuple[int, slice, int]:
        return self.row, self.place, self.channel


def in_windows(model: "Imputer", spans: Spans, near: np.ndarray, limits: np.ndarray) -> list[Piece]:
    """`near` is what the network sees of each span, and `limits` each channel's `max_gap`."""
    kind, layout = np.array([column.kind for column in model.info.columns]), spans.layout
    counter, raised = kind == "counter", (limits > LONG) & (kind != "held")
    if not (counter | raised).any():
        return []
    lacking = np.isnan(near)
    might = counter | (raised & (lacking[:, -1] | (lacking.sum(axis=1) > LONG)))
    might &= np.isnan(spans.values[:, layout.own]).any(axis=1)
    bridges, pieces = _Bridges(model, spans, limits), []
    for row, channel in np.argwhere(might).tolist():
        start = int(spans.start[row])
        wanted = range(start, start + layout.window)
        for gap in _gaps(model, spans, row, channel, wanted, int(limits[channel])):
            pieces.append(bridges.piece(row, channel, gap, wanted))
    return pieces


def in_forecasts(model: "Imputer", ahead: Spans, limits: np.ndarray) -> list[Piece]:
    """`ahead` has the forecasts as its windows, of which it holds no values."""
    columns, horizon = model.info.columns, ahead.layout.window
    recent = ahead.values[:, max(ahead.layout.context - LONG, 0) : ahead.layout.context]
    might = np.array([[horizon > FADE.start or column.resets is not None for column in columns]])
    if (limits > LONG).any():
        might = might | (np.isnan(recent).all(axis=1) & (limits > LONG))
    might = might & [column.kind != "held" for column in columns]
    bridges, pieces = _Bridges(model, ahead, limits, forecast=True), []
    for row, channel in np.argwhere(np.broadcast_to(might, (len(ahead), len(columns)))).tolist():
        start, measured = int(ahead.start[row]), ahead.measured(row, channel)
        if not (count := np.searchsorted(measured, start)):
            continue
        first, wanted = int(measured[count - 1]) + 1, range(start, start + horizon)
        kind, resets = columns[channel].kind, resets_in(columns[channel].resets, first, wanted[-1])
        # A counter that changed hands might fall.
        whole = start - first >= LONG or resets or (kind == "counter" and horizon > FADE.start)
        gap = Gap(first, wanted.stop, False, start if whole else start + FADE.start)
        if start - first < max(limits[channel], 1) and gap.taken < gap.stop:
            piece = bridges.piece(row, channel, gap, wanted)
            if kind == "gauge" and not whole:
                piece.share[:] = ((np.arange(len(piece.share)) + 1) / len(FADE)).clip(max=1)
            pieces.append(piece)
    return pieces


def _gaps(
    model: "Imputer", spans: Spans, row: int, channel: int, wanted: range, limit: int
) -> Iterator[Gap]:
    """Those to fill whole that have steps in `wanted`. One over the `limit` has no far end."""
    column, measured = model.info.columns[channel], spans.measured(row, channel)
    low, high = np.searchsorted(measured, [wanted.start, wanted.stop])
    ends = measured[max(low - 1, 0) : high + 1].tolist()
    if high == len(measured):
        ends.append(wanted.stop + limit + 1)  # too far away to count
    for before, after in pairwise(ends):
        if after == (first := before + 1):
            continue
        closed = after - first <= limit
        stop = after if closed else min(first + limit, spans.end(row))
        whole = closed and stop - first > LONG
        if column.kind == "counter":
            # A window that cannot see a gap's end would leave its rise to the next one.
            unseen = closed and stop - first > min(spans.layout.lookahead, MARGIN)
            fell = closed and np.diff(spans.take(row, before, stop + 1)[[0, -1], channel])[0] < 0
            whole = unseen or fell or bool(resets_in(column.resets, first, stop))
        gap = Gap(first, stop, closed, first if whole else first + LONG)
        if max(gap.taken, wanted.start) < min(stop, wanted.stop):
            yield gap


class _Bridges:
    """Estimates each gap once, however many windows it crosses."""

    def __init__(
        self, model: "Imputer", spans: Spans, limits: np.ndarray, forecast: bool = False
    ) -> None:
        self._model, self._spans, self._limits, self._forecast = model, spans, limits, forecast
        self._made: dict[Hashable, tuple[np.ndarray, str | None]] = {}

    def piece(self, row: int, channel: int, gap: Gap, wanted: range) -> Piece:
        lead = max(2 * (gap.stop - gap.first) * gap.closed, _LEAD_IN)
        if self._forecast:
            first = max(gap.first - lead, wanted.start - self._spans.layout.context)
        else:
            first = gap.first - min(lead, lead_in(int(self._limits[channel])))
        stop = gap.stop + AFTER * gap.closed
        key = channel, first, gap[:3], self._spans.identity(row, first, stop)
        if key not in self._made:
            place = slice(gap.first - first, gap.stop - first)
            self._made[key] = self._estimate(
                self._spans.take(row, first, stop), first, channel, place
            )
        made, fallback = self._made[key]
        begin, end = max(gap.taken, wanted.start), min(gap.stop, wanted.stop)
        *bands, season = made[:, begin - gap.first : end - gap.first]
        place = slice(begin - wanted.start, end - wanted.start)
        return Piece(row, channel, place, np.array(bands), season, fallback, np.ones(end - begin))

    def _estimate(
        self, values: np.ndarray, first: int, channel: int, gap: slice
    ) -> tuple[np.ndarray, str | None]:
        climate = self._model.climate(channel)
        own, group = climate.members.index(channel), values[:, climate.members]
        try:
            with np.errstate(all="ignore"):
                made = bridge(climate, group, first, own, gap, self._forecast)
            if not np.isfinite(made).all():
                raise FloatingPointError("the estimate of a long gap is not finite")
        except (ArithmeticError, ValueError) as error:
            log.warning("a long gap falls back to a straight line: %s", reason_for(error))
            bands = line_estimate(values[None, :, channel, None], gap).bands[:, 0, :, 0]
            return np.vstack([bands, np.zeros_like(bands[0])]), reason_for(error)
        return made, None
