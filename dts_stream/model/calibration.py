"""What held-out cells say of a model: how far to trust it, and how wide its intervals must be."""

from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.cells import CLASSES

COVER = 0.9
_STRETCH, _STRETCHES = 16, 128
_CLEAR_GAIN = 0.35  # over the line: this much earns full trust, even on a short history
_FEW_STRETCHES = 4  # in fewer, any gain may be luck


class Marks(NamedTuple):
    """A row for each held-out cell. `truth` and `value` are departures from the line."""

    truth: Tensor
    value: Tensor
    reach: Tensor  # (cell, 2)
    channel: Tensor
    gap_class: Tensor
    pattern: Tensor
    step: Tensor


def trust(marks: Marks, channels: int, experience: float) -> Tensor:
    """The share of its departure from the line to keep, by channel and class of gap.

    Standard errors are taken over stretches of time, since the same few events are examined many
    times. With no evidence the line wins.
    """
    shares, line = torch.linspace(0, 1, 11), marks.truth.abs()
    gain = line[:, None] - (marks.value[:, None] * shares - marks.truth[:, None]).abs()
    stretch = (marks.step // _STRETCH).unique(return_inverse=True)[1] % _STRETCHES
    table = torch.zeros(channels * CLASSES * _STRETCHES, len(shares))
    table.index_add_(0, (marks.channel * CLASSES + marks.gap_class) * _STRETCHES + stretch, gain)
    table = table.view(channels, CLASSES, _STRETCHES, -1)
    won = table.sum((1, 2))[:, -1] / torch.bincount(marks.channel, line, channels).clamp(min=1e-12)
    # Each class borrows evidence from the channel's others, and a little from other channels.
    table = table + 0.3 * table.sum(1, keepdim=True) + 0.03 * table.mean(0).sum(0)
    best = shares[(table.sum(2) - 0.5 * table.std(2) * _STRETCHES**0.5).argmax(-1)]
    # A small gain on a short history may not outlast a change of conditions. Going part of the
    # way keeps most of it, and sheds most of the risk.
    earned = won / _CLEAR_GAIN * min(len(stretch.unique()) / _FEW_STRETCHES, 1)
    return torch.minimum(best, earned.clamp(min=experience)[:, None])


def widen(marks: Marks) -> Tensor:
    """Factors on the intervals, by class of gap, with which they cover COVER of the cells."""
    error = marks.truth - marks.value
    need = torch.maximum(-error / marks.reach[:, 0], error / marks.reach[:, 1])

    # The conformal allowance for a finite sample, counted in stretches.
    stretches = len((marks.step // _STRETCH).unique())
    cover = min(COVER * (1 + 1 / max(stretches, 1)), 0.97)

    def factor(needs: Tensor, evidence: int) -> Tensor:
        """Drawn toward 1 where there are few cells."""
        if not len(needs):
            return torch.ones(())
        return needs.quantile(cover).clamp(0.2, 20) ** (len(needs) / (len(needs) + evidence))

    overall = factor(need, 10)
    by_class = [factor(need[marks.gap_class == n] / overall, 500) for n in range(CLASSES)]
    return overall * torch.stack(by_class)
