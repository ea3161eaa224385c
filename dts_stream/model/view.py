"""What the network is shown of some spans: held values carried on, and suspects left out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dts_stream.model import kinds
from dts_stream.model.estimate import Estimate
from dts_stream.model.folder import Channel
from dts_stream.model.screening import screen

Rows = np.ndarray | slice
Map = Callable[..., Iterator[Any]]

_SCREENED_CELLS = 1 << 19  # at a time, which stay in a cache


@dataclass(frozen=True)
class View:
    """Each array is (batch, time, channel)."""

    values: np.ndarray
    wild: np.ndarray
    stuck: np.ndarray

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        seen: slice,
        channels: tuple[Channel, ...],
        before: np.ndarray | None,
        each: Map = map,
    ) -> "View":
        """Of `values[:, seen]`. `before` has the held channels' last values before all `values`."""
        values = kinds.hold(values[:, : seen.stop], channels, before)[:, seen]
        wild, stuck = np.empty((2, *values.shape), bool)
        size = max(_SCREENED_CELLS // max(values[:1].size, 1), 1)

        def work(first: int) -> None:
            rows = slice(first, first + size)
            wild[rows], stuck[rows] = screen(values[rows], channels)

        list(each(work, range(0, len(values), size)))
        return cls(values, wild, stuck)

    def suspect(self, place: slice) -> np.ndarray:
        return self.wild[:, place] | self.stuck[:, place]

    def tame(self, rows: Rows) -> np.ndarray:
        """These rows, with no wild reading."""
        values, wild = self.values[rows], self.wild[rows]
        if wild.any():
            values = values.copy()
            values[wild] = np.nan
        return values

    def estimate(self, run: Callable[[np.ndarray, Rows], Estimate], rows: Rows) -> Estimate:
        """What `run` makes of these rows' values.

        No other channel sees a stuck one's readings. Its own gaps do, as it may have nothing else.
        """
        values, stuck = self.tame(rows), self.stuck[rows]
        estimate = run(values, rows)
        if stuck.any():
            some = np.flatnonzero(stuck.any(axis=(1, 2)))
            numbers = np.arange(len(self.values))[rows][some]
            freed = run(np.where(stuck[some], np.nan, values[some]), numbers)
            sound = ~stuck[some].any(axis=1, keepdims=True)
            for whole, part in ((estimate, freed), (estimate.ahead, freed.ahead)):
                if whole and part:
                    whole.bands[:, some] = np.where(sound, part.bands, whole.bands[:, some])
        return estimate
