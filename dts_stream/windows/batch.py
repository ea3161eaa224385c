"""The shapes that pass between windowing and the model."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.windows.gaps import AFTER, LONG, lead_in


class Series(NamedTuple):
    """One unbroken stretch of a series on the grid. Step `n` is `n * step_ms` after the epoch."""

    key: str
    start: int
    values: np.ndarray  # (step, channel) float64, NaN where nothing was measured


@dataclass(frozen=True)
class Layout:
    """A window's result depends on the steps [start - context, start + window + lookahead + reach).

    It is due after the `lookahead`. The `reach` matters only to a gap that is still open then, or
    that is long and ended under AFTER steps earlier.
    """

    context: int
    window: int
    lookahead: int
    reach: int = 0

    @classmethod
    def of(
        cls,
        config: WindowConfig,
        model_context: int,
        max_gaps: Sequence[int] = (),
        kinds: Sequence[ChannelConfig] = (),
    ) -> "Layout":
        """`max_gaps` and `kinds` are the channels'. The first is needed unless it is in steps."""
        longest = max(max_gaps or config.max_gaps([""], 1))
        near = cls(max(model_context, min(longest, LONG)), config.window, config.lookahead)
        if longest <= LONG and not any(channel.kind == "counter" for channel in kinds):
            return near
        context = max(near.context, longest + lead_in(longest))
        return replace(near, context=context, reach=max(longest + AFTER - near.lookahead, 0))

    def near(self, model_context: int) -> "Layout":
        """The part that the network sees. It is all that a window with no long gap depends on."""
        return Layout(min(self.context, max(model_context, LONG)), self.window, self.lookahead)

    @property
    def due(self) -> int:
        """How many steps of its span have passed when a window is due."""
        return self.context + self.window + self.lookahead

    @property
    def span(self) -> int:
        return self.due + self.reach

    @property
    def own(self) -> slice:
        """Where the window lies in its span."""
        return slice(self.context, self.context + self.window)


@dataclass(frozen=True)
class Spans:
    """Windows of any series, each with its context and lookahead.

    The methods read around a long gap. A file, which has whole series, answers them from those.
    """

    layout: Layout
    start: np.ndarray  # (batch,) int64, each window's first step: a multiple of layout.window
    values: np.ndarray  # (batch, layout.span, channel) float64, NaN where nothing was measured
    before: np.ndarray | None = None  # (batch, channel) each held channel's last value before that

    def __len__(self) -> int:
        return len(self.start)

    def measured(self, row: int, channel: int) -> np.ndarray:
        """The steps that have a measurement, in order."""
        seen = np.flatnonzero(~np.isnan(self.values[row, :, channel]))
        return seen + (self.start[row] - self.layout.context)

    def end(self, row: int) -> int:
        """The step from which nothing is known or wanted."""
        return int(self.start[row]) - self.layout.context + self.layout.span

    def take(self, row: int, first: int, stop: int) -> np.ndarray:
        """(step, channel), with NaN outside the span."""
        origin = int(self.start[row]) - self.layout.context
        return cut(self.values[row, None], first - origin, stop - origin)[0]

    def identity(self, row: int, first: int, stop: int) -> Hashable:
        """The same for rows that `take` the same from these steps."""
        return hashlib.sha1(self.take(row, first, stop).tobytes(), usedforsecurity=False).digest()


def cut(values: np.ndarray, first: int, stop: int) -> np.ndarray:
    """`values[:, first:stop]`, with NaN where that reaches past either end."""
    if first >= 0 and stop <= values.shape[1]:
        return values[:, first:stop]
    inside, missed = values[:, max(first, 0) : max(stop, 0)], min(max(-first, 0), stop - first)
    padding = (0, 0), (missed, stop - first - missed - inside.shape[1]), (0, 0)
    return np.pad(inside, padding, constant_values=np.nan)
