"""The gaps that training cuts into its spans."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.span import AHEAD, CORE, FAR, LEAD, LIVE, PAST, SPAN, WINDOW


class Pattern(IntEnum):
    SCATTER = 0
    DENSE = 1
    OUTAGE = 2  # runs in single channels
    BLACKOUT = 3  # runs in all
    FORECAST = 4
    FAR_FORECAST = 5
    NEWEST = 6  # the edge of a live series, where some channels have yet to report
    LONG = 7  # runs as long as the core, or longer


# Each pattern's share of the spans, and of the loss. The first five are what users meet most.
# Forecasts need few spans of their own, because any span's last steps are one.
_SPANS = (0.21, 0.15, 0.22, 0.17, 0.10, 0.03, 0.06, 0.06)
LOSS_SHARES = (0.18, 0.17, 0.19, 0.17, 0.19, 0.03, 0.03, 0.04)
COMMON = Pattern.FAR_FORECAST
_ALSO_FORECAST = 0.3
_GOLDEN = 0.618034


class Masks(NamedTuple):
    hidden: Tensor  # (batch, channel, SPAN)
    scored: Tensor  # (batch, CORE)
    pattern: Tensor  # (batch, CORE)


def cut(generator: torch.Generator, count: int, channels: int, validation: bool) -> Masks:
    device = generator.device
    time = torch.arange(SPAN, device=device)

    def uniform(low: float = 0, high: float = 1, rows: int = 1, steps: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(
            count, rows, steps, generator=generator, device=device
        )

    def runs(rows: int, longest: Tensor, chance: Tensor | float, first: int, last: int) -> Tensor:
        """At most one run in each row, with its middle between the steps `first` and `last`."""
        half, middle = 1 + uniform(rows=rows) * longest / 2, uniform(first, last, rows)
        return ((time - middle).abs() < half) & (uniform(rows=rows) < chance)

    # Golden-ratio steps give any run of spans its due share of each pattern.
    turn = (torch.arange(count, device=device) * _GOLDEN + uniform()[0, 0]) % 1
    kind = torch.bucketize(turn, turn.new_tensor(_SPANS).cumsum(0)[:-1])[:, None, None]

    rate = uniform(0, 0.2) * (uniform() < 0.2)
    rate = rate.where(kind != Pattern.SCATTER, uniform(0.02, 0.25))
    rate = rate.where(kind != Pattern.DENSE, uniform(0.25, 0.65))
    hidden = uniform(rows=channels, steps=SPAN) < rate

    longest, chance = 24 + 24 * (uniform() < 0.15), uniform(0.15, 0.8).clamp(min=1 / channels)
    outage = runs(channels, longest, chance, PAST, PAST + LIVE - LEAD)
    outage |= runs(channels, longest, chance, 0, PAST) | runs(channels, longest, chance, 0, SPAN)
    blackout = runs(1, longest / 2, 1, PAST + LEAD, PAST + LEAD + WINDOW)
    blackout |= runs(1, longest / 2, 1, 0, PAST + LIVE) | runs(1, longest / 2, 0.5, 0, PAST + LIVE)
    long = runs(1, longest * 2, 1, PAST + LEAD, PAST + LEAD + WINDOW)
    long = long & (uniform(rows=channels) < (2 * chance).where(uniform() < 0.3, chance))
    for pattern, gaps in (
        (Pattern.OUTAGE, outage),
        (Pattern.BLACKOUT, blackout),
        (Pattern.LONG, long),
    ):
        hidden |= gaps & (kind == pattern)

    newest = kind == Pattern.NEWEST
    end = torch.where(newest, uniform(PAST + LEAD, PAST + LIVE).ceil(), SPAN - AHEAD)
    end = end.where(kind != Pattern.FAR_FORECAST, SPAN - FAR)
    silent = uniform(rows=channels).square() * 8 * (uniform(rows=channels) < 0.4) * newest
    hidden |= time >= end - silent.ceil()
    # Some series are young, and some lack a channel throughout.
    hidden |= time < uniform(0, PAST + 2 * LEAD) * (uniform() < 0.08)
    hidden |= uniform(rows=channels) < 0.01

    time, kind, end = time[PAST:], kind[:, 0], end[:, 0]
    # Only the window is given out, but there is as much to learn from the steps around it.
    first, stop = (LEAD, LEAD + WINDOW) if validation else (0, LIVE - 4)
    scored = (time >= PAST + first) & (time < PAST + stop)
    scored = scored.where(~newest[:, 0], (time - end).abs() <= LEAD)
    forecast = (kind == Pattern.FORECAST) | (kind == Pattern.FAR_FORECAST)
    scored = scored.where(~forecast, time >= end)
    also = (time >= PAST + LIVE) & (kind < COMMON) & (uniform()[:, 0] < _ALSO_FORECAST)
    return Masks(hidden, scored | also, kind.expand(-1, CORE).masked_fill(also, Pattern.FORECAST))
