"""The daily and weekly cycle: a history's mean profile, and a span's own earlier cycles."""

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.span import AHEAD, CORE, PAST, SPAN
from dts_stream.model.variograms import DAY_MS, WEEK_MS

# Of the week: all down to waves of six hours, and the day's own down to two hours.
HARMONICS = (*range(1, 29), *range(35, 85, 7))
# With fewer cycles, a profile is mostly the weather of those days.
_DAYS_FOR_DAILY, _DAYS_FOR_WEEKLY = 7, 56
_BINS = 10_080  # the week's minutes
_FADING = 0.85  # the weight of each earlier cycle, relative to the one after it


def fit_profile(changes: np.ndarray, usable: np.ndarray, step: np.ndarray, step_ms: int) -> Tensor:
    """The mean week's complex amplitudes, (channel, harmonic, 2), or zeros for a short history.

    It is found from the first differences (row, channel), so that drift does not leak into it.
    """
    harmonic = np.array(HARMONICS)
    days = len(np.unique(step[usable.any(axis=1)])) * step_ms / DAY_MS
    keep = np.where(harmonic % 7, days >= _DAYS_FOR_WEEKLY, days >= _DAYS_FOR_DAILY)
    keep &= 2 * harmonic * step_ms < WEEK_MS
    amplitudes = np.zeros((changes.shape[1], len(harmonic)), complex)
    if keep.any():
        bins, count = step * step_ms % WEEK_MS * _BINS // WEEK_MS, usable.sum(axis=0).clip(1)
        centred = (changes - (changes * usable).sum(axis=0) / count) * usable / count
        totals = np.stack([np.bincount(bins, column, _BINS) for column in centred.T])
        differencing = 1 - np.exp(-2j * np.pi * harmonic[keep] * step_ms / WEEK_MS)
        amplitudes[:, keep] = 2 * np.fft.rfft(totals)[:, harmonic[keep]] / differencing
    return torch.view_as_real(torch.from_numpy(amplitudes)).float()


def week_angle(step: Tensor, step_ms: Tensor) -> Tensor:
    return (step * step_ms % WEEK_MS).float() * (2 * torch.pi / WEEK_MS)


def waves(step_ms: Tensor) -> Tensor:
    """(prior, 2 * harmonic, CORE): amplitudes at the core's first step -> the profile over it."""
    time = torch.arange(CORE, device=step_ms.device)
    angle = week_angle(time, step_ms[:, None])[:, None] * time.new_tensor(HARMONICS)[:, None]
    return torch.cat([angle.cos(), -angle.sin()], 1)


def seasonal_lag(step_ms: int) -> Tensor:
    """(SPAN, CORE): a span -> the mean of its earlier days, or weeks, at each step of the core.

    It is zero where a cycle is no whole number of steps, or is longer than the past.
    """
    cycle, left = divmod(DAY_MS if step_ms < DAY_MS else WEEK_MS, step_ms)
    operator, time = torch.zeros(SPAN, CORE), torch.arange(CORE)
    if left or not 2 <= cycle <= PAST:
        return operator
    # A lag shorter than the forecast would look into the future.
    for earlier, lag in enumerate(range(-(-AHEAD // cycle) * cycle, PAST + 1, cycle)):
        operator[PAST + time - lag, time] = _FADING**earlier
    return operator / operator.sum(0)
