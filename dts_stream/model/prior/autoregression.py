"""A Gaussian prior over (channel x time): a vector autoregression on first differences.

It knows no level: adding a constant to a channel changes nothing. Shrinking its coefficients to
zero gives a random walk, whose fill is the straight line. Each channel is also regressed on the
later channels' changes in the same step, so that the innovations are independent of each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LAGS = 48  # two days of hourly readings
# Other channels enter through their net change over these stretches of lags; 0 is the same step.
_STRETCHES = (0, 1, 2, 3, 4, 6, 9, 13, 19, 25)
# Shrinkage, in imagined rows with no effect. Ties within a step are few and strong, so they need
# the least evidence, and the many lagged ones the most.
_OWN_RIDGE, _LAGGED_RIDGE, _SAME_STEP_RIDGE = 100.0, 500.0, 10.0
# In each round of reweighting, rows that err by less than this share of the mean count alike.
# Starting low would favour the rows where nothing happened, and leave every tie too weak.
_SMALLEST_ERRORS = (3.0, 1.0, 0.4, 0.2)
_IMAGINED_ERRORS = 4  # as large as the changes themselves, so that a few rows claim no precision


class Operators(NamedTuple):
    """Priors over a stretch of cells, in the order of `by_time`. Each maps a row vector."""

    whiten: Tensor  # (prior, cell, cell): a departure from the mean -> its innovations
    colour: Tensor  # the inverse
    ahead: Tensor  # (prior, value, cell): the LAGS + 1 values before the stretch -> its mean


def by_time(cells: Tensor) -> Tensor:
    """(..., channel, time) as rows in order of time, so that any run of steps is a slice."""
    return cells.mT.flatten(-2)


def by_channel(rows: Tensor, channels: int) -> Tensor:
    return rows.unflatten(-1, (-1, channels)).mT.contiguous()


def random_walk(channels: int, step_size: float) -> Tensor:
    return pad(torch.eye(channels)[..., None] / step_size, (0, LAGS))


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
    for smallest in _SMALLEST_ERRORS:
        typical = (error.abs() * known).sum() / count + 1e-12
        weighted = inputs * (known / (error.abs() / typical).clamp(min=smallest))[:, None]
        gram = (weighted.T @ inputs).double()
        gram += gram * ridge / count + 1e-9 * torch.eye(len(gram))
        found = torch.linalg.solve(gram, (weighted.T @ target).double()).float()
        error = target - inputs @ found
    change = target.abs().mean()
    size = ((error.abs() * known).sum() + _IMAGINED_ERRORS * change) / (count + _IMAGINED_ERRORS)
    size += 0.01 * change  # a tie is never taken for exact, which keeps the solves sound
    # A channel that never moved says nothing of how it will, and must not pin the others.
    return found, size if size > 0 else torch.ones(())


def unroll(taps: Tensor, length: int) -> Operators:
    """The matrices of each prior's `taps` (prior, channel, channel, lag) over `length` steps."""
    taps = taps.double()
    on_values = pad(taps, (0, 1)) - pad(taps, (1, 0))
    time = torch.arange(-LAGS - 1, length, device=taps.device)
    lag = time[LAGS + 1 :, None] - time
    band = on_values[..., lag.clamp(0, LAGS + 1)] * ((lag >= 0) & (lag <= LAGS + 1))
    band = band.permute(0, 3, 1, 2, 4).flatten(1, 2)  # (prior, innovation, channel, time)
    given, whiten = by_time(band[..., : LAGS + 1]).mT, by_time(band[..., LAGS + 1 :]).mT
    # The inverse of `whiten`: the response to the first step's innovations, shifted to each step.
    channels = taps.shape[1]
    mix, response = (
        whiten[:, :channels, :channels].inverse(),
        torch.zeros_like(whiten[:, :channels]),
    )
    response[..., :channels] = mix
    for done in range(channels, length * channels, channels):
        effect = response[..., :done] @ whiten[:, :done, done : done + channels]
        response[..., done : done + channels] = -effect @ mix
    rows = [pad(response, (done, -done)) for done in range(0, length * channels, channels)]
    colour = torch.cat(rows, 1)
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
