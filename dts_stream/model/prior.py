"""A Gaussian prior over (channel x time): a vector autoregression on first differences.

It knows no level: adding a constant to a channel changes nothing. Shrinking its coefficients to
zero gives a random walk, whose fill is the straight line. Each channel is also regressed on the
later channels' changes in the same step, so that the innovations are independent of each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LAGS = 48
# Other channels enter through their net change over these stretches of lags; 0 is the same step.
_STRETCHES = (0, 1, 2, 3, 4, 6, 9, 13, 19, 25)
# Shrinkage, in imagined rows with no effect.
_OWN_RIDGE, _LAGGED_RIDGE, _SAME_STEP_RIDGE = 100.0, 500.0, 10.0


class Operators(NamedTuple):
    """The prior over a stretch of cells, in the order of `by_time`. Each maps a row vector."""

    whiten: Tensor  # (cell, cell): a departure from the mean -> its innovations
    colour: Tensor  # the inverse
    ahead: Tensor  # (value, cell): the LAGS + 1 values before the stretch -> its mean


def by_time(cells: Tensor) -> Tensor:
    """(batch, channel, time) as rows in order of time, so that any run of steps is a slice."""
    return cells.mT.flatten(1)


def by_channel(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(1, (-1, channels)).mT.contiguous()


def fit(changes: Tensor, known: Tensor) -> Tensor:
    """Fit to first differences (row, channel, LAGS + 1), of which the last is the target.

    `known` (row, channel) marks targets between two measurements. Returns the taps
    (channel, channel, lag) that turn changes into innovations of mean size 1.
    """
    channels, lagged = changes.shape[1], changes.flip(-1)
    lag, edges = torch.arange(LAGS + 1)[:, None], torch.tensor(_STRETCHES)
    pool = ((lag >= edges[:-1]) & (lag < edges[1:])).float()
    pooled = (lagged @ pool).flatten(1)
    stretch = torch.arange(pool.shape[1]).repeat(channels)
    source = torch.arange(channels).repeat_interleave(pool.shape[1])
    # Shrinking by each stretch's covariance, not its variances, spares the small differences
    # between channels that move together, which are what tie one to another.
    together = (stretch[:, None] == stretch) + 0.01 * torch.eye(len(stretch))
    shared = together * torch.where(stretch > 0, _LAGGED_RIDGE, _SAME_STEP_RIDGE)
    taps = torch.zeros(channels, channels, LAGS + 1)
    for channel in range(channels):
        use = (stretch > 0) | (source > channel)
        inputs = torch.cat([lagged[:, channel, 1:], pooled[:, use]], 1)
        ridge = torch.block_diag(torch.eye(LAGS) * _OWN_RIDGE, shared[use][:, use])
        found, size = _regress(inputs, lagged[:, channel, 0], known[:, channel].float(), ridge)
        cross = torch.zeros(len(use)).masked_scatter(use, found[LAGS:])
        taps[channel] = -cross.view(channels, -1) @ pool.T
        taps[channel, channel] += torch.cat([torch.ones(1), -found[:LAGS]])
        taps[channel] /= size
    return taps


def _regress(inputs: Tensor, target: Tensor, known: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression, reweighted toward least absolute error; and that error."""
    error, count = target, known.sum().clamp(min=1)
    for _ in range(4):
        typical = (error.abs() * known).sum() / count + 1e-12
        weighted = inputs * (known / (error.abs() / typical).clamp(min=0.15))[:, None]
        gram = (weighted.T @ inputs).double()
        gram += gram * ridge / count + 1e-9 * torch.eye(len(gram))
        found = torch.linalg.solve(gram, (weighted.T @ target).double()).float()
        error = target - inputs @ found
    size = (error.abs() * known).sum() / count + 0.01 * target.abs().mean()
    # A channel that never moved says nothing of how it will, and must not pin the others.
    return found, size if size > 0 else torch.ones(())


def unroll(taps: Tensor, length: int) -> Operators:
    taps = taps.cpu().double()
    on_values = pad(taps, (0, 1)) - pad(taps, (1, 0))
    lag = torch.arange(length)[:, None] - torch.arange(-LAGS - 1, length)
    band = on_values[..., lag.clamp(0, LAGS + 1)] * ((lag >= 0) & (lag <= LAGS + 1))
    band = band.permute(2, 0, 1, 3).flatten(0, 1)  # (innovation, channel, time)
    given, whiten = by_time(band[..., : LAGS + 1]).T, by_time(band[..., LAGS + 1 :]).T
    colour = whiten.inverse()
    return Operators(*(_tidy(matrix) for matrix in (whiten, colour, -given @ colour)))


def _tidy(matrix: Tensor) -> Tensor:
    """float32, without the rounding dust that would become slow subnormal numbers."""
    return matrix.where(matrix.abs() > 1e-12, 0).float().contiguous()


def simulate(taps: Tensor, innovations: Tensor) -> Tensor:
    """Run the prior from rest. Both the innovations and the result are (batch, channel, time)."""
    mix = taps[..., 0].inverse()
    changes = pad(mix @ innovations, (LAGS, 0))
    feedback = (mix @ taps[..., 1:].flip(-1).flatten(1)).T
    for step in range(innovations.shape[-1]):
        changes[..., LAGS + step] -= changes[..., step : LAGS + step].flatten(1) @ feedback
    return changes[..., LAGS:].cumsum(-1)
