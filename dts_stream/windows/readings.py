"""What goes into the windower and what comes out, in columns."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.windows.spans import StreamSpans

Fields = dict[str, float]
_COLUMNS = "time_ms", "values", "record", "sent_ms"


class Schema(NamedTuple):
    """What a series' readings are laid out by. It says nothing of any model."""

    step_ms: int
    channels: tuple[str, ...]


class DeviceKind(NamedTuple):
    """Series that are windowed alike, and share a model."""

    schema: Schema
    context: int  # the steps before a window that its model sees
    kinds: tuple[ChannelConfig, ...] = ()  # of the channels, where any is no gauge
    model: str = ""  # the path of a given one; none for a kind that was discovered
    fixed: bool = False  # a new field does not become a channel
    follows_rate: bool = False
    refusal: str = ""  # why its readings are not taken

    @property
    def id(self) -> str:
        """The same in every worker and every run."""
        declared = not self.model and any(kind != ChannelConfig() for kind in self.kinds)
        identity = (self.schema, self.kinds) if declared else self.schema
        return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:8]


@dataclass(frozen=True)
class Readings:
    """One row for each reading: a series, a time and any of the channels, in order of arrival."""

    series: list[str]
    time_ms: np.ndarray  # (reading,) int64
    values: np.ndarray  # (reading, channel) float64, NaN where the reading has none
    record: np.ndarray  # (reading,) int64, the index of its message among those decoded
    sent_ms: np.ndarray  # (reading,) int64, its message's own time
    extras: list[Fields | None] | None = None  # each one's numbers that `values` has no column for

    def __len__(self) -> int:
        return len(self.series)

    def take(self, rows: np.ndarray) -> "Readings":
        """The readings at these indices."""
        columns: list[Any] = [getattr(self, name)[rows] for name in _COLUMNS]
        chosen = rows.tolist()
        taken = Readings([self.series[row] for row in chosen], *columns)
        return replace(taken, extras=[self.extras[row] for row in chosen]) if self.extras else taken

    def fields(self, row: int, columns: Sequence[str]) -> Fields:
        """All that one reading has."""
        pairs = zip(columns, self.values[row].tolist(), strict=False)
        found = {name: value for name, value in pairs if value == value}
        return found | ((self.extras and self.extras[row]) or {})

    def shifted(self, records: int) -> "Readings":
        """As of a batch that has so many more records before these."""
        return replace(self, record=self.record + records)

    @classmethod
    def concat(cls, parts: Sequence["Readings"]) -> "Readings":
        columns: list[Any] = [
            np.concatenate([getattr(p, name) for p in parts]) for name in _COLUMNS
        ]
        extras = [each for part in parts for each in part.extras or [None] * len(part)]
        return replace(cls([key for part in parts for key in part.series], *columns), extras=extras)


class Heading(NamedTuple):
    """Says which window a span is of."""

    series: str
    window: int  # counted from the epoch
    phase_ms: int
    revision: int
    due_ms: float  # when it fell due
    era: int = 0  # how often its series' rate had changed
    attempt: int = 0  # how often the model has failed on it


@dataclass(frozen=True)
class Ready:
    """Windows to fill and send."""

    kind: DeviceKind
    spans: StreamSpans
    headings: list[Heading]

    def __len__(self) -> int:
        return len(self.headings)

    def take(self, rows: np.ndarray) -> "Ready":
        return Ready(
            self.kind, self.spans.only(rows), [self.headings[row] for row in rows.tolist()]
        )

    @classmethod
    def concat(cls, parts: Sequence["Ready"]) -> "Ready":
        if len(parts) == 1:
            return parts[0]
        spans = StreamSpans.concat([part.spans for part in parts])
        return cls(parts[0].kind, spans, [heading for part in parts for heading in part.headings])
