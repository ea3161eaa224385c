"""The shapes that pass between windowing and the model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dts_stream.config.windows import WindowConfig


class Series(NamedTuple):
    """One unbroken stretch of a series on the grid. Step `n` is `n * step_ms` after the epoch."""

    key: str
    start: int
    values: np.ndarray  # (step, channel) float64, NaN where nothing was measured


@dataclass(frozen=True)
class Layout:
    """A window's result depends on the steps [start - context, start + window + lookahead)."""

    context: int
    window: int
    lookahead: int

    @classmethod
    def of(cls, config: WindowConfig, model_context: int) -> "Layout":
        # The context covers `max_gap`, so that flags too are a function of the span alone.
        return cls(max(model_context, config.max_gap), config.window, config.lookahead)

    @property
    def span(self) -> int:
        return self.context + self.window + self.lookahead

    @property
    def own(self) -> slice:
        """Where the window lies in its span."""
        return slice(self.context, self.context + self.window)


@dataclass(frozen=True)
class Spans:
    """Windows of any series, each with its context and lookahead."""

    layout: Layout
    start: np.ndarray  # (batch,) int64, each window's first step: a multiple of layout.window
    values: np.ndarray  # (batch, layout.span, channel) float64, NaN where nothing was measured

    def __len__(self) -> int:
        return len(self.start)
