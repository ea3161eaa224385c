"""Gaussian priors over (channel x time), each a vector autoregression on first differences.

A prior knows no level: adding a constant to a channel changes nothing. Shrinking its coefficients
to zero gives a random walk, whose fill is the straight line.
"""

import torch
from torch import Tensor

LAGS = 48
# Other channels enter through their net change over these stretches of lags.
_STRETCHES = (0, 1, 2, 3, 5, 8, 12, 18, 24)
# One prior is fitted by least absolute error and suits calm stretches; the other suits busy ones.
_ROBUST = (True, False)
COUNT = len(_ROBUST)
_OWN_RIDGE, _CROSS_RIDGE = 30.0, 300.0


def fit(changes: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Fit to first differences (row, channel, LAGS + 1), of which the last is the target.

    `known` (row, channel) marks targets between two measurements. Returns the coefficients
    (prior, channel, channel, lag), newest lag first, and the innovations' covariances.
    """
    channels = changes.shape[1]
    past, target = changes[..., :-1].flip(-1), changes[..., -1]
    lag = torch.arange(LAGS)[:, None]
    edges = torch.tensor(_STRETCHES)
    pool = ((lag >= edges[:-1]) & (lag < edges[1:])).float()
    pooled = past @ pool
    coefficients = torch.zeros(COUNT, channels, channels, LAGS)
    errors = torch.zeros(COUNT, *target.shape)
    for channel in range(channels):
        others = torch.arange(channels) != channel
        inputs = torch.cat([past[:, channel], pooled[:, others].flatten(1)], 1)
        ridge = torch.full(inputs.shape[1:], _CROSS_RIDGE)
        ridge[:LAGS] = _OWN_RIDGE
        for prior, robust in enumerate(_ROBUST):
            found = _regress(inputs, target[:, channel], known[:, channel].float(), ridge, robust)
            coefficients[prior, channel, channel] = found[:LAGS]
            coefficients[prior, channel, others] = found[LAGS:].view(-1, pool.shape[1]) @ pool.T
            errors[prior, :, channel] = target[:, channel] - inputs @ found
    covariances = [_covariance(errors[n] * known, known, _ROBUST[n]) for n in range(COUNT)]
    return coefficients, torch.stack(covariances)


def _regress(inputs: Tensor, target: Tensor, known: Tensor, ridge: Tensor, robust: bool) -> Tensor:
    """Ridge regression, reweighted toward L1 or Huber loss. `ridge` counts in imagined rows."""
    error, found = target, torch.zeros(inputs.shape[1])
    for _ in range(4 if robust else 2):
        typical = (error.abs() * known).sum() / known.sum().clamp(min=1) + 1e-12
        weight = known / (error.abs() / typical).clamp(min=0.2 if robust else 4.0)
        weighted = inputs * weight[:, None]
        gram = (weighted.T @ inputs).double()
        gram += torch.diag(gram.diagonal() * ridge / known.sum().clamp(min=1) + 1e-12)
        found = torch.linalg.solve(gram, (weighted.T @ target).double()).float()
        error = target - inputs @ found
    return found


def _covariance(errors: Tensor, known: Tensor, robust: bool) -> Tensor:
    errors, known = errors.double(), known.double()
    eye = torch.eye(errors.shape[1], dtype=torch.float64)
    plain = (errors.square().sum(0) / known.sum(0).clamp(min=1)).clamp(min=1e-6)
    covariance = torch.diag(plain)
    for _ in range(5):
        distance = (errors @ covariance.inverse() * errors).mean(1, keepdim=True)
        distance = distance / distance.mean().clamp(min=1e-12)
        weight = (distance + 0.05).rsqrt() if robust else distance.clamp(min=10).rsqrt()
        weight = weight / weight.mean()
        covariance = (errors * weight).T @ errors / ((known * weight).T @ known + 3)
        # Moments taken pair by pair need not be positive definite.
        size = (covariance.diagonal() + 1e-3 * plain).sqrt()
        values, vectors = torch.linalg.eigh((covariance / size / size[:, None]) * (1 - eye) + eye)
        covariance = vectors * values.clamp(min=2e-3) @ vectors.T * size * size[:, None]
    return covariance.float()


def unroll(coefficients: Tensor, covariance: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Each prior over `length` steps, given the LAGS + 1 values before them.

    Returns its precision (prior, cell, cell) and the map from those values to its mean
    (prior, value, cell). Cells and values are ordered by channel, then time.
    """
    count, channels = coefficients.shape[:2]
    eye = torch.eye(channels, dtype=torch.float64).expand(count, -1, -1)[..., None]
    on_changes = torch.cat([eye, -coefficients.cpu().double()], -1)
    pad = torch.nn.functional.pad
    on_values = pad(on_changes, (0, 1)) - pad(on_changes, (1, 0))
    whiten = torch.linalg.cholesky(covariance.cpu().double()).inverse()
    taps = torch.einsum("pij,pjcl->picl", whiten, on_values)
    lag = torch.arange(length)[:, None] - torch.arange(-LAGS - 1, length)
    band = taps[..., lag.clamp(0, LAGS + 1)] * ((lag >= 0) & (lag <= LAGS + 1))
    band = band.transpose(2, 3).flatten(1, 2)  # (prior, innovation, channel, time)
    given, free = band[..., : LAGS + 1].flatten(2), band[..., LAGS + 1 :].flatten(2)
    return (free.mT @ free).float(), -torch.linalg.solve(free, given).mT.float().contiguous()


def simulate(coefficients: Tensor, shocks: Tensor) -> Tensor:
    """Run one prior from rest on innovations (batch, channel, time)."""
    changes = torch.nn.functional.pad(shocks, (LAGS, 0))
    taps = coefficients.flip(-1).flatten(1).T
    for step in range(shocks.shape[-1]):
        changes[..., LAGS + step] += changes[..., step : LAGS + step].flatten(1) @ taps
    return changes[..., LAGS:].cumsum(-1)
