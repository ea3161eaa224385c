"""Ties between channels, read from each span itself. They need no history, and follow drift."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.tensors import inverse_root

# Changes over one step show the ties of quick movements. Those over four are less blurred by
# sensor noise, short delays and the lines across gaps.
LAGS = (1, 4)
_GAP_WEIGHT = 0.5  # a row's weight falls by this factor for each channel that it lacks
_MEMORY = 150  # steps, over which a row's weight falls by e
_RIDGE, _RIDGE_ROWS = 0.002, 0.5  # the second is in imagined rows with no tie


class Ties(NamedTuple):
    """A regression of each channel's changes on the others', for each lag."""

    slopes: Tensor  # (lag, batch, channel, other)
    unexplained: Tensor  # (lag, batch, channel) the share of the variance
    rows: Tensor  # (lag, batch) how many, in effect, it was fitted to
    correlation: Tensor  # (batch, channel, other) at the last lag; zero on the diagonal


def find_ties(
    values: Tensor, observed: Tensor, lags: tuple[int, ...] = LAGS, trust: Tensor | None = None
) -> Ties:
    """`values` (batch, channel, time) change by about 1 a step, and are filled where not seen.

    `trust` (batch, time) is a further weight on each step.
    """
    channels, length = values.shape[1:]
    identity = torch.eye(channels, device=values.device)
    age = torch.arange(length - 1, -1, -1, device=values.device) / _MEMORY
    seen = observed.view(torch.uint8)
    grams, rows = [], []
    for lag in lags:
        changes = values[..., lag:] - values[..., :-lag]
        whole = (seen[..., lag:] & seen[..., :-lag]).sum(1, dtype=torch.uint8).float()
        weight = ((channels - whole) * math.log(_GAP_WEIGHT) - age[lag:]).exp_() * whole.clamp(
            max=1
        )
        weight = weight if trust is None else weight * trust[:, lag:]
        weight = weight / (weight.sum(1, keepdim=True) + 1e-30)
        rows.append(1 / (weight.square().sum(1) + 1 / length))
        # As in least absolute error, so that one event does not decide the ties.
        weight = weight * (changes.square().mean(1) + lag / 2).rsqrt()
        grams.append(changes * weight[:, None] @ changes.mT)
    gram, count = torch.stack(grams), torch.stack(rows)
    size = (gram.diagonal(dim1=-2, dim2=-1) + 1e-6).sqrt()
    correlation = gram / (size[..., None] * size[..., None, :]) * (1 - identity)
    ridge = _RIDGE + _RIDGE_ROWS / count
    root = inverse_root((correlation + identity * (1 + ridge[..., None, None])).flatten(0, 1))[0]
    precision = (root.mT @ root).view_as(gram)
    unexplained = 1 / precision.diagonal(dim1=-2, dim2=-1).clamp(min=0.5)
    slopes = precision * (identity - 1) * (unexplained * size)[..., None] / size[..., None, :]
    return Ties(slopes, unexplained, count, correlation[-1])
