"""Channels that are not plain gauges. Arrays are (batch, time, channel), in the channels' units.

`straighten` makes each channel continuous for the model; `constrain` takes its estimates back.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from dts_stream.config.channels import ChannelConfig
from dts_stream.model.folder import Channel
from dts_stream.windows.gaps import gap_ends, next_measured, previous_measured, straight_line

_RESTING = 4  # zeros in a span: a channel that only passes through zero has fewer


def held(channels: Sequence[ChannelConfig]) -> list[int]:
    """The channels whose last value stands until the next."""
    return [index for index, channel in enumerate(channels) if channel.kind == "held"]


def hold(
    values: np.ndarray, channels: Sequence[ChannelConfig], before: np.ndarray | None = None
) -> np.ndarray:
    """With each held channel's value carried on, starting from `before` (batch, channel)."""
    if not (which := held(channels)):
        return values
    values, reports = values.copy(), values[..., which]
    newest = previous_measured(~np.isnan(reports))
    earlier = np.nan if before is None else before[:, None, which]
    values[..., which] = np.where(newest < 0, earlier, np.take_along_axis(reports, newest, 1))
    return values


def straighten(values: np.ndarray, channels: Sequence[ChannelConfig]) -> np.ndarray:
    """Unwrap angles, and take resets and spurious zeros out of counters."""
    if not any(channel.kind in ("angle", "counter") for channel in channels):
        return values
    values = values.copy()
    for index, channel in enumerate(channels):
        column = values[..., index : index + 1]
        if channel.kind == "angle":
            turns = np.nan_to_num((column - _neighbours(column)[0]) / channel.period).round()
            column -= channel.period * turns.cumsum(axis=1)
        elif channel.kind == "counter":
            column[:] = without_glitches(column)
            before = _neighbours(column)[0]
            column += _lost_at_resets(column, before).cumsum(axis=1)
    return values


def constrain(
    estimates: np.ndarray,
    values: np.ndarray,
    own: slice,
    channels: Sequence[Channel],
    forecast: bool = False,
) -> None:
    """Put `estimates` of `values[:, own]` in range, in place.

    They are (1 or 3, batch, time, channel): a value, or a value, `lo` and `hi`.
    Each rule keeps the order of estimates, so a value stays between its `lo` and `hi`. An angle's
    are all turned with the first, and may pass zero or the period. A forecast's `own` lies past the
    end of `values`.
    """
    for index, channel in enumerate(channels):
        column, guess = values[..., index : index + 1], estimates[..., index : index + 1]
        if channel.kind == "angle":
            start = channel.min or 0.0
            guess[:] = guess.clip(guess[0] - channel.period / 2, guess[0] + channel.period / 2)
            guess -= (guess[0] - start) // channel.period * channel.period
            guess -= (guess[0] >= start + channel.period) * channel.period  # by rounding
            continue
        if channel.kind == "held":  # its values are held already, so only the future is in doubt
            guess[0] = column[:, -1:] if forecast else column[:, own]
            guess[1:2], guess[2:] = np.fmin(guess[1:2], guess[0]), np.fmax(guess[2:], guess[0])
            continue
        if forecast and channel.kind in ("counter", "state"):
            column = np.pad(column, ((0, 0), (0, guess.shape[2]), (0, 0)), constant_values=np.nan)
        if channel.kind == "counter":
            guess[:] = _count(guess, column, own, channel, forecast)
        if channel.rests_at_zero is not False:
            rests = channel.rests_at_zero or (column == 0).sum(axis=1, keepdims=True) >= _RESTING
            guess[:] = np.where(
                rests & ~(column < 0).any(axis=1, keepdims=True), guess.clip(0), guess
            )
        if channel.min is not None or channel.max is not None:
            guess[:] = guess.clip(*channel.bounds)
        if channel.kind == "state":
            guess[:] = _nearest_state(guess, column, own)


def constrain_gap(estimates: np.ndarray, column: np.ndarray, gap: slice, channel: Channel) -> None:
    """As `constrain`, over one gap of any length in one channel. A counter's rise is its own."""
    if channel.kind == "counter":
        channel = replace(channel, kind="gauge")
    constrain(estimates, column, gap, [channel])


def plausible(windows: np.ndarray, channels: Sequence[Channel]) -> np.ndarray:
    """Put synthetic windows, which have no measurements to lean on, in range."""
    for index, channel in enumerate(channels):
        column = windows[..., index]
        if channel.kind == "angle":
            column[:] = (column - (channel.min or 0)) % channel.period + (channel.min or 0)
        elif channel.kind == "counter":
            column[:] = np.maximum.accumulate(column.clip(0), axis=1)
        elif channel.states:
            states = np.array(channel.states)
            column[:] = states[np.searchsorted((states[1:] + states[:-1]) / 2, column)]
        column[:] = column.clip(0 if channel.rests_at_zero else -np.inf).clip(*channel.bounds)
    return windows


def nearest_turn(truth: Any, guess: Any, turn: Any) -> Any:
    """For scoring: the truth, with each angle moved by whole turns to lie nearest the guess."""
    return truth + np.nan_to_num(turn * np.round((guess - truth) / turn))


def _neighbours(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The measurements strictly before and after each cell; NaN where there is none."""
    padded = np.pad(column, ((0, 0), (1, 1), (0, 0)), constant_values=np.nan)
    observed = ~np.isnan(padded)
    before = previous_measured(observed)[:, :-2].clip(0)
    after = next_measured(observed)[:, 2:].clip(max=padded.shape[1] - 1)
    return np.take_along_axis(padded, before, 1), np.take_along_axis(padded, after, 1)


def without_glitches(column: np.ndarray) -> np.ndarray:
    """Drop zeros after which the count carries on from where it was."""
    before, after = _neighbours(np.where(column == 0, np.nan, column))
    return np.where((column == 0) & (after >= before), np.nan, column)


def _lost_at_resets(column: np.ndarray, before: np.ndarray) -> np.ndarray:
    """A fall by half or more is a restart from zero; a smaller one is a correction."""
    return np.where(column < before, np.where(column <= before / 2, before, before - column), 0)


def _count(
    guess: np.ndarray, column: np.ndarray, own: slice, channel: Channel, forecast: bool
) -> np.ndarray:
    """Rise from the measurement before the gap, and never past the one after it."""
    clean = without_glitches(column)
    left = gap_ends(clean)[0][:, own]
    straight = straighten(column, [channel])
    start, end, _ = (part[:, own] for part in gap_ends(straight))
    right = _neighbours(clean)[1][:, own]
    # Where the counter was reset in the gap, nothing says when: count on from its start.
    room = np.where(right >= left, right - left, np.where(np.isnan(right), np.inf, end - start))
    rise = (guess - start).clip(0, room)
    if not forecast:
        # Neighbouring windows meet on the straight line, so the count never falls between them.
        # Until a gap's end is in sight that line is level: any rise might overshoot.
        line = straight_line(straight)
        floor, ceiling = line[:, [max(own.start - 1, 0)]], line[:, [own.stop - 1]]
        rise[0] = rise[0].clip(floor - start, ceiling - start).clip(0, room)
        if len(rise) > 1:
            rise[1], rise[2] = np.minimum(rise[1], rise[0]), np.maximum(rise[2], rise[0])
    gap = np.isnan(column[:, own])
    for step in range(1, rise.shape[2]):
        earlier = np.where(gap[:, step] & gap[:, step - 1], rise[:, :, step - 1], 0)
        rise[:, :, step] = np.maximum(rise[:, :, step], earlier)
    return np.minimum(left + rise, np.where(right >= left, right, np.inf))


def _nearest_state(guess: np.ndarray, column: np.ndarray, own: slice) -> np.ndarray:
    """The nearer of the gap's two ends for the first estimate; any state seen for the others."""
    left, right, _ = (part[:, own] for part in gap_ends(column))
    chosen = np.where(np.abs(guess[0] - left) <= np.abs(guess[0] - right), left, right)
    seen = (np.unique(column)[None] if len(column) == 1 else column[..., 0])[None, :, None]
    distance = np.nan_to_num(np.abs(guess[1:] - seen), nan=np.inf)
    others = np.take_along_axis(seen, distance.argmin(axis=-1, keepdims=True), -1)
    others = np.where(guess[1:] < guess[0], np.minimum(others, chosen), np.maximum(others, chosen))
    return np.concatenate([chosen[None], others])
