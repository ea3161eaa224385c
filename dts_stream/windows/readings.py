"""What goes into the windower and what comes out, in columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from dts_stream.windows.batch import Spans


@dataclass(frozen=True)
class Readings:
    """One row for each reading: a series, a time and any of the channels, in order of arrival."""

    series: list[str]
    time_ms: np.ndarray  # (reading,) int64
    values: np.ndarray  # (reading, channel) float64, NaN where the reading has none
    record: np.ndarray  # (reading,) int64, the index of its message among those decoded
    partition: np.ndarray  # (reading,) int64
    mark: np.ndarray  # (reading,) int64, where a restart must rewind to in order to read it again

    def __len__(self) -> int:
        return len(self.series)

    def take(self, rows: np.ndarray) -> "Readings":
        """The readings at these indices."""
        columns = (getattr(self, column.name)[rows] for column in fields(self)[1:])
        return Readings([self.series[row] for row in rows.tolist()], *columns)


@dataclass(frozen=True)
class Ready:
    """Windows to fill and send."""

    spans: Spans
    series: list[str]
    revision: list[int]
    due_ms: list[float]  # when each fell due, by the caller's clock

    def __len__(self) -> int:
        return len(self.series)

    @classmethod
    def concat(cls, parts: Sequence["Ready"]) -> "Ready":
        start = np.concatenate([part.spans.start for part in parts])
        values = np.concatenate([part.spans.values for part in parts])
        return cls(
            Spans(parts[0].spans.layout, start, values),
            [key for part in parts for key in part.series],
            [revision for part in parts for revision in part.revision],
            [due for part in parts for due in part.due_ms],
        )
