"""The noise schedule, the loss and the sampler. Windows are (batch, channel, time).

A noise level runs from 0, clean, to 1, pure noise.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

STEPS = 500


def signal_share(level: Tensor) -> Tensor:
    """Alpha-bar of the cosine schedule."""
    angle = (level + 0.008) / 1.008 * math.pi / 2
    return (angle.cos() / math.cos(0.008 / 1.008 * math.pi / 2)).square().clamp(1e-8, 1)


def white(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32)).to(like.device)


def add_noise(clean: Tensor, noise: Tensor, level: Tensor) -> Tensor:
    """`level` is one number, or one for each entry of the first axis."""
    share = signal_share(level).view(-1, *[1] * (clean.ndim - 1))
    return share.sqrt() * clean + (1 - share).sqrt() * noise


def step_weight(level: Tensor) -> Tensor:
    """The paper's weight on the loss at each level."""
    share = signal_share(level)
    beta = (1 - share / signal_share(level - 1 / STEPS)).clamp(1e-6, 0.999)
    return (1 - beta).sqrt() * (1 - share).sqrt() / beta / 100


def reconstruction_loss(error: Tensor, fourier: float = 1.0) -> Tensor:
    """Each window's L1 error in time, plus `fourier` times the paper's term on its spectrum."""
    loss = error.abs().mean((-2, -1))
    if fourier:
        spectrum = torch.view_as_real(torch.fft.rfft(error, norm="forward"))
        weight = fourier * math.sqrt(error.shape[-1]) / 5
        loss = loss + weight * spectrum.abs().sum(-1).mean((-2, -1))
    return loss


def sample(
    predict: Callable[[Tensor, Tensor], Tensor],
    state: Tensor,
    levels: Sequence[float],
    noise: Callable[[], Tensor] | None = None,
    steer: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """DDIM from `state` down the levels; returns the last prediction of the clean window.

    `predict(state, level)` denoises, and may guide what it predicts. `steer(state, level)` guides
    each new state instead. With `noise`, steps are ancestral; without it, deterministic.
    """
    ladder = torch.tensor(levels, device=state.device)[:, None]
    for level, following in pairwise(ladder):
        clean = predict(state, level)
        share, next_share = signal_share(level), signal_share(following)
        direction = (state - share.sqrt() * clean) / (1 - share).sqrt()
        if noise is not None:
            fresh = (1 - share / next_share) / (1 - share)
            direction = (1 - fresh).clamp(min=0).sqrt() * direction + fresh.sqrt() * noise()
        state = add_noise(clean, direction, following)
        if steer is not None:
            state = steer(state, following)
    return predict(state, ladder[-1])
