"""The paper's synthesis layers: a polynomial trend, and a season of the strongest waves."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from dts_stream.model.products import affine


class Parts(NamedTuple):
    """Each (batch, output, time)."""

    trend: Tensor
    season: Tensor
    residual: Tensor

    def total(self) -> Tensor:
        return self.trend + self.season + self.residual


def trend_of(signal: Tensor) -> Tensor:
    """The cubic polynomial nearest to `signal` along its last axis."""
    basis = _cubics(signal.shape[-1], signal.device)
    return signal @ basis @ basis.T


def season_of(signal: Tensor) -> Tensor:
    """The k strongest Fourier components along the last axis, k = ln(number of frequencies)."""
    length = signal.shape[-1]
    waves = _waves(length, signal.device)
    spectrum = affine(signal, waves.T).unflatten(-1, (2, -1))
    with torch.no_grad():
        power = spectrum.square().sum(-2, keepdim=True)
        rival = power.topk(int(math.log(power.shape[-1])) + 1).values[..., -1:]
        # A steep ramp in place of a hard cut, so that rounding cannot swap two components.
        keep = (4 * (power / (rival + 1e-12) - 1)).clamp(0, 1)
    return affine((spectrum * keep).flatten(-2), waves)


@lru_cache
@torch.inference_mode(False)
def _cubics(length: int, device: torch.device) -> Tensor:
    """An orthonormal basis, (time, 4)."""
    powers = torch.linspace(-1, 1, length)[:, None] ** torch.arange(4)
    return torch.linalg.qr(powers).Q.to(device)


@lru_cache
@torch.inference_mode(False)
def _waves(length: int, device: torch.device) -> Tensor:
    """Orthonormal cosines, then sines. At these lengths a product is quicker than an FFT."""
    angle = torch.outer(torch.arange(length), torch.arange(1, (length + 1) // 2)) / length
    angle = 2 * math.pi * angle
    return (torch.cat([angle.cos(), angle.sin()], 1) * math.sqrt(2 / length)).to(device)
