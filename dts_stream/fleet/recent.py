"""The recent windows of a few series of one kind, to learn from and to judge by."""

from collections import OrderedDict

import numpy as np

from dts_stream.windows.batch import Series
from dts_stream.windows.readings import Ready

MOST_SERIES = 8  # with more, each would be too short to show a day's or a week's cycle
MOST_ROWS, MOST_CELLS = 16_384, 131_072


class Recent:
    def __init__(self, window: int, channels: int) -> None:
        self._window, self._most = window, max(min(MOST_ROWS, MOST_CELLS // channels) // window, 8)
        self._series: OrderedDict[str, dict[int, np.ndarray]] = OrderedDict()
        self._offered = 0  # windows of other series, since one of ours came
        self.fresh = 0  # rows, since the last `take`

    @property
    def rows(self) -> int:
        return self._window * sum(map(len, self._series.values()))

    def add(self, ready: Ready) -> None:
        own = ready.spans.values[:, ready.spans.layout.own]
        for heading, values in zip(ready.headings, own, strict=True):
            if heading.series not in self._series and not self._has_room():
                continue
            windows = self._series.setdefault(heading.series, {})
            self._series.move_to_end(heading.series)
            self.fresh += self._window * (heading.window not in windows)
            windows[heading.window] = values.copy()
            if len(windows) * len(self._series) > self._most:
                del windows[next(iter(windows))]

    def take(self) -> list[Series]:
        """Unbroken stretches, oldest first."""
        self.fresh, stretches = 0, []
        for key, windows in self._series.items():
            numbers = np.array(sorted(windows))
            for run in (
                np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if windows else ()
            ):
                values = np.concatenate([windows[number] for number in run.tolist()])
                stretches.append(Series(key, int(run[0]) * self._window, values))
        return stretches

    def forget_older(self, share: float) -> None:
        for windows in self._series.values():
            for number in sorted(windows)[: int(len(windows) * share)]:
                del windows[number]

    def _has_room(self) -> bool:
        """Now and then the series that was heard from longest ago gives way, as it may be gone."""
        self._offered += 1
        if len(self._series) >= MOST_SERIES and self._offered >= _TURNOVER:
            self._series.popitem(last=False)
            self._offered = 0
        return len(self._series) < MOST_SERIES


_TURNOVER = 100_000
