"""A stream's spans. They hold what the network sees, and more only around a long gap."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dts_stream.windows.batch import Spans

Stretch = tuple[np.ndarray, np.ndarray]  # the steps that have a measurement, and their values


@dataclass(frozen=True)
class StreamSpans(Spans):
    wide: list[Stretch | None] = field(kw_only=True)

    @classmethod
    def concat(cls, parts: Sequence["StreamSpans"]) -> "StreamSpans":
        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts])

        before = None if parts[0].before is None else joined("before")
        wide = [each for part in parts for each in part.wide]
        return cls(parts[0].layout, joined("start"), joined("values"), before, wide=wide)

    def only(self, rows: np.ndarray) -> "StreamSpans":
        before = None if self.before is None else self.before[rows]
        wide = [self.wide[row] for row in rows.tolist()]
        return StreamSpans(self.layout, self.start[rows], self.values[rows], before, wide=wide)

    def digest(self, row: int) -> bytes:
        """Of all the values that a row has."""
        before = () if self.before is None else (self.before[row],)
        arrays = self.values[row], *before, *(self.wide[row] or ())
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def measured(self, row: int, channel: int) -> np.ndarray:
        if not (wide := self.wide[row]):
            return super().measured(row, channel)
        return wide[0][~np.isnan(wide[1][:, channel])]

    def end(self, row: int) -> int:
        stop = int(self.start[row]) + self.layout.window
        return max(int(wide[0][-1]) + 1, stop) if (wide := self.wide[row]) else super().end(row)

    def take(self, row: int, first: int, stop: int) -> np.ndarray:
        if not (wide := self.wide[row]):
            return super().take(row, first, stop)
        inside = slice(*wide[0].searchsorted((first, stop)))
        taken = np.full((stop - first, self.values.shape[2]), np.nan)
        taken[wide[0][inside] - first] = wide[1][inside]
        return taken
