"""What goes into the windower and what comes out, in columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from dts_stream.windows.spans import StreamSpans


class Schema(NamedTuple):
    """What a series' readings are laid out by. It says nothing of any model."""

    step_ms: int
    channels: tuple[str, ...]


@dataclass(frozen=True)
class Readings:
    """One row for each reading: a series, a time and any of the channels, in order of arrival."""

    series: list[str]
    time_ms: np.ndarray  # (reading,) int64
    values: np.ndarray  # (reading, channel) float64, NaN where the reading has none
    record: np.ndarray  # (reading,) int64, the index of its message among those decoded
    sent_ms: np.ndarray  # (reading,) int64, its message's own time

    def __len__(self) -> int:
        return len(self.series)

    def take(self, rows: np.ndarray) -> "Readings":
        """The readings at these indices."""
        columns = (getattr(self, column.name)[rows] for column in fields(self)[1:])
        return Readings([self.series[row] for row in rows.tolist()], *columns)

    def shifted(self, records: int) -> "Readings":
        """As of a batch that has so many more records before these."""
        return replace(self, record=self.record + records)

    @classmethod
    def concat(cls, parts: Sequence["Readings"]) -> "Readings":
        columns = ([getattr(part, column.name) for part in parts] for column in fields(cls)[1:])
        return cls([key for part in parts for key in part.series], *map(np.concatenate, columns))


class Heading(NamedTuple):
    """Says which window a span is of."""

    series: str
    window: int  # counted from the epoch
    phase_ms: int
    revision: int
    due_ms: float  # when it fell due
    attempt: int = 0  # how often the model has failed on it


@dataclass(frozen=True)
class Ready:
    """Windows to fill and send."""

    spans: StreamSpans
    headings: list[Heading]

    def __len__(self) -> int:
        return len(self.headings)

    def take(self, rows: np.ndarray) -> "Ready":
        return Ready(self.spans.only(rows), [self.headings[row] for row in rows.tolist()])

    @classmethod
    def concat(cls, parts: Sequence["Ready"]) -> "Ready":
        if len(parts) == 1:
            return parts[0]
        spans = StreamSpans.concat([part.spans for part in parts])
        return cls(spans, [heading for part in parts for heading in part.headings])
