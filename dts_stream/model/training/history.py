"""Training history: cleaned, scaled, split for validation, and drawn from as spans."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.errors import DtsError
from dts_stream.model import screening, variograms
from dts_stream.model.bridging import as_gauges
from dts_stream.model.counters import find_schedule
from dts_stream.model.folder import Channel
from dts_stream.model.group import MOST_CHANNELS
from dts_stream.model.kinds import hold, straighten, without_glitches
from dts_stream.model.prior.statistics import Record
from dts_stream.model.variograms import DAY_MS, Variograms
from dts_stream.windows.batch import Series
from dts_stream.windows.gaps import LONG, gap_lengths

MAX_CELLS = 8_000_000
MIN_ROWS = 16
_LIKENESS_ROWS = 20_000
_ENOUGH_DAYS, _ENOUGH_ROWS = 14, 4000  # to have seen most of what a device does
_PIECE = 8192
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


class History:
    """All series end to end. Every sixth block of rows is held out for validation."""

    def __init__(
        self,
        series: Sequence[Series],
        names: Sequence[str],
        kinds: Mapping[str, ChannelConfig],
        step_ms: int,
    ) -> None:
        if unknown := sorted(set(kinds) - set(names)):
            raise DtsError(f"settings name the channel {unknown[0]!r}; the data has {list(names)}")
        declared = [kinds.get(name, ChannelConfig()) for name in names]
        pieces = _thin([one for one in series if len(one.values)])
        lengths = np.array([len(piece.values) for piece in pieces], int)
        self.values = np.concatenate(
            [hold(piece.values[None], declared)[0] for piece in pieces]
            or [np.empty((0, len(names)))]
        )
        self.piece = np.repeat(np.arange(len(pieces)), lengths)
        first = np.array([piece.start for piece in pieces], int) - (lengths.cumsum() - lengths)
        self.step = first[self.piece] + np.arange(len(self.values))
        self.values[~np.isfinite(self.values)] = np.nan
        rows = np.flatnonzero(~np.isnan(self.values).all(axis=1))
        if len(rows) < MIN_ROWS:
            raise DtsError(f"training needs {MIN_ROWS} rows with values or more; got {len(rows)}")
        self.keys = np.unique([piece.key for piece in pieces], return_inverse=True)[1][self.piece]
        self.step_ms, self._edges = step_ms, lengths.cumsum()[:-1]
        screened = tuple(map(self._screened, range(len(names)), names, declared))
        self.values = screening.trusted(self.values, screened)
        for values in np.split(self.values, self._edges):
            values[:] = straighten(values[None], declared)[0]
        self.columns = tuple(map(self._scaled, range(len(names)), screened))
        days = len(np.unique(self.step[rows])) * step_ms / DAY_MS  # series side by side count once
        self.experience = min(days / _ENOUGH_DAYS, len(rows) / _ENOUGH_ROWS, 1.0)
        block = np.clip(len(rows) // 48, 2, 256)
        self.held_out = np.zeros(len(self.values), bool)
        self.held_out[rows] = (len(rows) - 1 - np.arange(len(rows))) // block % 6 == 0
        self.rows = {held: rows[self.held_out[rows] == held] for held in (False, True)}

    def draw(
        self,
        rng: np.random.Generator,
        count: int,
        span: range,
        held_out: bool = False,
        members: list[int] | None = None,
        whole: bool = False,
        shift: np.ndarray | int = 0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Spans around random rows: values, their first steps, and the rows that may be scored.

        With `whole`, a span that would overhang the end of its series is moved back. `shift` moves
        each by so many steps from its row.
        """
        anchor = rng.choice(self.rows[held_out], count)
        if whole:
            first, stop = (np.searchsorted(self.piece, self.piece[anchor], side) for side in _SIDES)
            anchor = np.minimum(anchor, stop - span.stop).clip(first)
        wanted = (anchor + shift)[:, None] + np.array(span)
        index = wanted.clip(0, len(self.values) - 1)
        inside = (index == wanted) & (self.piece[index] == self.piece[anchor, None])
        values = self.values[index] if members is None else self.values[index[..., None], members]
        values[~inside] = np.nan
        start = self.step[anchor] + shift + span.start
        return values, start, inside & (self.held_out[index] == held_out)

    def record(self, members: list[int]) -> tuple[Record, np.ndarray, np.ndarray]:
        """These channels' rows, centres and scales."""
        centre, scale = np.array(
            [(self.columns[n].centre, self.columns[n].scale) for n in members]
        ).T
        record = Record(self.values[:, members], self.step, self.piece, self.keys, ~self.held_out)
        return record, centre, scale

    def variograms(self, members: list[int]) -> Variograms:
        """Of these channels, but for any that is mostly absent, and would leave few whole rows."""
        columns = tuple(self.columns[member] for member in members)
        gauges = as_gauges(self.values[:, members], columns)
        gauges[self._edges] = np.nan  # no counter rises from one piece into the next
        gaps = gap_lengths(gauges[None])[0]
        table = variograms.features(gauges, self.step, self.step_ms)
        return variograms.measure(table, gaps, (gaps <= LONG).mean(axis=0) > 0.5, self.piece)

    def groups(self) -> tuple[tuple[int, ...], ...]:
        """Channels in groups that move together: the likest pairs are joined first."""
        count = len(self.columns)
        limit = -(-count // -(-count // MOST_CHANNELS))
        changes = np.sign(np.nan_to_num(np.diff(self.values[-_LIKENESS_ROWS:], axis=0))).astype("f")
        changes /= np.linalg.norm(changes, axis=0) + 1e-9
        pairs = np.array(np.triu_indices(count, 1))
        order = np.argsort(-np.square(changes.T @ changes)[*pairs], kind="stable")
        group_of = [[channel] for channel in range(count)]
        for first, second in zip(*pairs[:, order].tolist(), strict=True):
            one, other = group_of[first], group_of[second]
            if one is not other and len(one) + len(other) <= limit:
                one += other
                for channel in other:
                    group_of[channel] = one
        return tuple(sorted({tuple(sorted(group)) for group in group_of}))

    def _screened(self, index: int, name: str, declared: ChannelConfig) -> Channel:
        """Blank the channel's gross outliers, and find what is usual in the rest."""
        column = self.values[:, index]
        for rows in self.by_series() if declared.kind != "held" else ():
            distinct = np.unique(column[rows][~np.isnan(column[rows])])
            if len(distinct) >= 8:
                low, high = np.quantile(distinct, [0.02, 0.98], method="nearest")
                low, high = max(low, distinct[1]), min(high, distinct[-2])
                reach = 10 * (high - low)
                column[rows[(column[rows] < low - reach) | (column[rows] > high + reach)]] = np.nan
        found = msgspec.structs.asdict(declared) | screening.usual(column)
        if declared.kind == "counter":
            counts = without_glitches(column[None, :, None]).ravel()
            found["resets"] = find_schedule(counts, self.step, self.piece, self.step_ms)
        return Channel(**found, name=name, centre=0.0, scale=1.0)

    def _scaled(self, index: int, channel: Channel) -> Channel:
        column = self.values[:, index]
        seen = column[~np.isnan(column)]
        if not len(seen):
            seen = np.zeros(1)
        parts = (column[rows][~np.isnan(column[rows])] for rows in self.by_series())
        spreads = [part.std() for part in parts if len(part) and np.ptp(part) > 0]
        return msgspec.structs.replace(
            channel,
            centre=float(np.median(seen)),
            scale=float(np.median(spreads)) if spreads else 1.0,
            rests_at_zero=bool(seen.min() == 0 and seen.max() > 0 and (seen == 0).mean() > 0.002),
            states=tuple(np.unique(seen)[:256].tolist()) if channel.kind == "state" else (),
        )

    def by_series(self, most: int = 1000) -> list[np.ndarray]:
        """The rows of each of the first series."""
        edges = np.flatnonzero(np.diff(self.keys)) + 1
        return np.split(np.arange(len(self.keys)), edges[:most])[:most]


def _thin(series: list[Series]) -> list[Series]:
    """Evenly spread pieces of a history that is larger than training could use."""
    excess = sum(one.values.size for one in series) / MAX_CELLS
    if excess <= 1:
        return series
    pieces = [
        Series(one.key, one.start + row, one.values[row : row + _PIECE])
        for one in series
        for row in range(0, len(one.values), _PIECE)
    ]
    return [pieces[int(n)] for n in np.arange(0, len(pieces), excess)]
