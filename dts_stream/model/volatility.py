"""How large the prior's innovations are, cell by cell, in the window at hand.

Guidance puts a change where the prior finds it least surprising, so these sizes decide which
channels and which side of a gap it listens to. They are learned through guidance itself.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dts_stream.model.frame import CORE

_HIDDEN = 16
_FLOOR = 0.05


class Volatility(nn.Module):
    kernels: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        lag = torch.arange(CORE) - torch.arange(CORE)[:, None]
        near = (-lag.abs() / 3).exp()
        kernels = [(-lag.abs() / 12).exp(), near * (lag > 0), near * (lag < 0)]
        self.register_buffer("kernels", torch.stack(kernels)[:, None].contiguous(), False)
        self.identity = nn.Parameter(torch.zeros(channels, _HIDDEN))
        self.hidden = nn.Parameter(0.4 * torch.randn(_HIDDEN, 9))
        self.out = nn.Parameter(torch.zeros(1, _HIDDEN + 9))

    def forward(self, surprise: Tensor, observed: Tensor, channels: Tensor) -> Tensor:
        """From the innovations of the straight line. All are (batch, channel, CORE)."""
        with torch.no_grad():
            seen = observed.float()
            sound = seen * pad(seen[..., :-1], (1, 0), value=1)
            size = surprise.abs()
            weight = sound + 0.02
            sums = torch.stack([size * weight, weight]).flatten(1, 2) @ self.kernels
            local = (sums[:, 0] + 1e-3 * _FLOOR) / (sums[:, 1] + 1e-3)
            wide, before, after = (local + _FLOOR).log().view(3, *size.shape)
            own = (size + _FLOOR).log() - wide
            crowd = own.mean(1, keepdim=True).expand_as(own)
            mood = wide.mean(1, keepdim=True).expand_as(own)
            signs = [wide, before - wide, after - wide, own, own * sound, crowd, mood, sound, seen]
            facts = torch.stack(signs, 2).clamp(-5, 5)
        hidden = (self.hidden @ facts + self.identity[channels, :, None]).relu()
        learned = self.out[:, :_HIDDEN] @ hidden + self.out[:, _HIDDEN:] @ facts
        learned = learned[:, :, 0] + 0.5 * (wide - mood)
        # Guidance sees only ratios; the overall size comes from the measurements.
        return (mood + (learned - learned.mean((1, 2), keepdim=True)).clamp(-4, 4)).exp()
