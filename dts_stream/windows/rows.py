"""A series' measurements on the grid, and how new readings join them.

The result does not depend on the order of the readings, and a repeat changes no value.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from dts_stream.windows.grid import distance, offset_of

# A value's rank is its `distance` from the step's time, between two bits. The lowest rank wins.
EARLY = 1 << 40  # its time lay ahead of its message's, so its clock was wrong: it loses to all
TARDY = 1  # it was sent long after its time, as by a clock set back: it loses a tie

_STEP, _TALLY, _RANKS = range(3)
_REPEAT = 1 << 32  # a tally holds its uncounted repeats above its count


class Rows:
    """One row for each step that has a measurement, in order of time.

    `table` is int64: the step; a tally of the values received for it; one rank for the whole row,
    or one for each channel where they differ; and the bits of each channel's value, or of NaN.
    """

    __slots__ = "channels", "table"

    def __init__(self, table: np.ndarray, channels: int) -> None:
        self.table, self.channels = table, channels

    @classmethod
    def empty(cls, channels: int) -> "Rows":
        return cls(np.empty((0, _RANKS + 1 + channels), np.int64), channels)

    @classmethod
    def of(
        cls, step: np.ndarray, tally: np.ndarray, rank: np.ndarray, values: np.ndarray
    ) -> "Rows":
        """`rank` is (row, 1) or (row, channel)."""
        table = np.concatenate([step[:, None], tally[:, None], rank, values.view(np.int64)], axis=1)
        return cls(table, values.shape[1])

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.table[rows], self.channels)

    @property
    def step(self) -> np.ndarray:
        return self.table[:, _STEP]

    @property
    def tally(self) -> np.ndarray:
        return self.table[:, _TALLY]

    @property
    def count(self) -> np.ndarray:
        """The values received, which give the revision. Repeats count only where two have differed.

        A displaced value is not kept, so its repeat cannot be told from a new one. To count all of
        such a step's repeats is the one way that does not depend on their order.
        """
        return self.tally & (_REPEAT - 1)

    @property
    def rank(self) -> np.ndarray:
        return self.table[:, _RANKS : -self.channels]

    @property
    def values(self) -> np.ndarray:
        return self.table[:, -self.channels :].view(np.float64)

    @property
    def offset_ms(self) -> np.ndarray:
        """Of each row's best reading."""
        return offset_of(self.rank.min(axis=1) % EARLY >> 1)

    def between(self, start: int, stop: int) -> "Rows":
        return self[slice(*self.step.searchsorted((start, stop)))]

    def widened(self, channels: int) -> "Rows":
        """With further channels, which have no measurement."""
        more = (0, 0), (0, channels - self.channels)
        rank = np.pad(self.rank, more, "edge") if self.rank.shape[1] > 1 else self.rank
        values = np.pad(self.values, more, constant_values=np.nan)
        return Rows.of(self.step, self.tally, rank, values)


class Merged(NamedTuple):
    rows: Rows
    changed: np.ndarray  # the steps whose count has risen, in order
    displaced: int  # values that lost their step to another


def ranks(offset_ms: np.ndarray, doubts: np.ndarray) -> np.ndarray:
    return distance(offset_ms) << 1 | doubts


def join(parts: Sequence[Rows]) -> Rows:
    """End to end. The parts have the same channels."""
    width = max(part.table.shape[1] for part in parts)
    tables = [
        part.table
        if part.table.shape[1] == width
        else Rows.of(part.step, part.tally, part.rank.repeat(part.channels, 1), part.values).table
        for part in parts
    ]
    return Rows(np.concatenate(tables), parts[0].channels)


def merge(
    rows: Rows, step: np.ndarray, rank: np.ndarray, values: np.ndarray, held: Container[int] = ()
) -> Merged:
    """Add readings, which come in order of arrival. In a `held` channel, a step's last one wins."""
    observed = values == values
    count = observed.sum(axis=1)
    onward = not len(rows) or step[0] > rows.table[-1, _STEP]
    if onward and count.all() and (step[1:] > step[:-1]).all():
        return Merged(join([rows, Rows.of(step, count, rank[:, None], values)]), step, 0)
    first, stop = rows.step.searchsorted((step.min(), step.max() + 1))
    contested, changed, displaced = _contest(rows[first:stop], step, rank, values, held)
    return Merged(join([rows[:first], contested, rows[stop:]]), changed, displaced)


def _contest(
    rows: Rows, step: np.ndarray, rank: np.ndarray, values: np.ndarray, held: Container[int]
) -> Merged:
    observed = values == values
    source, channel = observed.nonzero()
    steps = np.union1d(rows.step, step[source])
    shape, old = (len(steps), rows.channels), steps.searchsorted(rows.step)
    kept, kept_rank = np.full(shape, np.nan), np.zeros(shape, np.int64)
    tally = np.zeros(len(steps), np.int64)
    kept[old], kept_rank[old], tally[old] = rows.values, rows.rank, rows.tally
    repeats, count = np.divmod(tally, _REPEAT)
    measured = (kept == kept).sum(axis=1)

    row = steps.searchsorted(step[source])
    cell, new, new_rank = row * shape[1] + channel, values[observed], rank[source]
    first = np.unique(cell, return_index=True)[1]
    first = first[np.isnan(kept.flat[cell[first]])]
    kept.flat[cell[first]], kept_rank.flat[cell[first]] = new[first], new_rank[first]

    # The rest meet a standing value, one at a time, so that how they were batched plays no part.
    rivals = np.delete(np.arange(len(cell)), first)
    differs = np.zeros(len(cell), bool)
    standing, standing_rank = kept.reshape(-1).data, kept_rank.reshape(-1).data
    columns = (column[rivals].tolist() for column in (cell, new, new_rank))
    for index, at, value, place in zip(rivals.tolist(), *columns, strict=True):
        differs[index] = value != standing[at] or (place ^ standing_rank[at]) & ~(EARLY | TARDY)
        places = place, standing_rank[at]
        ours, theirs = map(_last_first, places) if at % shape[1] in held else places
        if (ours, -value) < (theirs, -standing[at]):
            standing[at], standing_rank[at] = value, place

    absent, received = np.isnan(kept), count + repeats + np.bincount(row, minlength=len(steps))
    contested = (count > measured) | (np.bincount(row[differs], minlength=len(steps)) > 0)
    counted = np.where(contested, received, (~absent).sum(axis=1))
    tally = counted + (received - counted) * _REPEAT
    best = np.where(absent, np.iinfo(np.int64).max, kept_rank).min(axis=1, keepdims=True)
    kept_rank = np.where(absent, best, kept_rank)
    merged = Rows.of(steps, tally, best if (kept_rank == best).all() else kept_rank, kept)
    return Merged(merged, steps[counted > count], int(differs.sum()))


def _last_first(rank: int) -> int:
    """The rank, with the later time in the place of the nearer."""
    return (rank & (EARLY | TARDY)) - 2 * int(offset_of(np.int64(rank % EARLY >> 1)))
