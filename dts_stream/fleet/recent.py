"""The recent windows of a few series of one kind, to learn from and to judge by."""

from collections import Counter
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from dts_stream.windows.batch import Series
from dts_stream.windows.readings import Ready

MOST_SERIES = 8  # with more, each would be too short to show a day's or a week's cycle
MOST_ROWS, MOST_CELLS = 16_384, 131_072
_PATIENCE = 16  # windows of one other series, after which a silent one is taken to be gone
_MOST_WAITING, _LONGEST_WAIT = 64, 100_000  # series, and windows of all: they may be gone too


class Window(NamedTuple):
    series: str
    number: int
    values: np.ndarray  # (row, channel)


def stretches(windows: list[Window]) -> list[Series]:
    """Joined, where they are unbroken."""
    ranked = enumerate(sorted(windows, key=lambda each: each[:2]))
    runs = groupby(ranked, lambda pair: (pair[1].series, pair[1].number - pair[0]))
    joined = []
    for _, run in runs:
        _, numbers, parts = zip(*(own := [window for _, window in run]), strict=True)
        joined.append(Series(own[0].series, numbers[0] * len(parts[0]), np.concatenate(parts)))
    return joined


class Recent:
    """In order of arrival, which no device's wrong clock can upset."""

    def __init__(self, window: int, channels: int) -> None:
        self._window, self._most = window, max(min(MOST_ROWS, MOST_CELLS // channels) // window, 8)
        self._windows: dict[tuple[str, int], np.ndarray] = {}
        self._followed: dict[str, None] = {}  # the longest silent first
        self._waiting, self._waited = Counter[str](), 0  # windows of others, during its silence
        self.fresh = 0  # rows, since the last `take`

    @property
    def rows(self) -> int:
        return self._window * len(self._windows)

    def add(self, ready: Ready) -> None:
        own = ready.spans.values[:, ready.spans.layout.own]
        for row, heading in sorted(enumerate(ready.headings), key=lambda pair: pair[1].window):
            if self._follows(heading.series):
                key = heading.series, heading.window
                self.fresh += self._window * (key not in self._windows)
                self._windows[key] = own[row].copy()
        for key in list(islice(self._windows, max(len(self._windows) - self._most, 0))):
            del self._windows[key]

    def take(self) -> list[Window]:
        """Oldest first."""
        self.fresh = 0
        return [Window(*key, values) for key, values in self._windows.items()]

    def forget(self, windows: list[Window]) -> None:
        for series, number, _ in windows:
            self._windows.pop((series, number), None)

    def _follows(self, series: str) -> bool:
        silent = next(iter(self._followed), None)
        if series not in self._followed and len(self._followed) >= MOST_SERIES:
            self._waited += 1
            if series in self._waiting or len(self._waiting) < _MOST_WAITING:
                self._waiting[series] += 1
            if self._waiting[series] < _PATIENCE and self._waited < _LONGEST_WAIT:
                return False
            del self._followed[next(iter(self._followed))]
        self._followed.pop(series, None)
        self._followed[series] = None
        if silent != next(iter(self._followed)):
            self._waiting.clear()
            self._waited = 0
        return True
