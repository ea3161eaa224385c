"""What the network is shown of some spans: held values carried on, and suspects left out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dts_stream.model import kinds
from dts_stream.model.estimate import Estimate
from dts_stream.model.folder import Channel
from dts_stream.model.screening import screen

Rows = np.ndarray | slice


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
    ) -> "View":
        """Of `values[:, seen]`. `before` has the held channels' last values before all `values`."""
        values = kinds.hold(values[:, : seen.stop], channels, before)[:, seen]
        return cls(values, *screen(values, channels))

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
