"""How large the prior's innovations are, cell by cell, in the window at hand.

Guidance puts a change where the prior finds it least surprising, so these sizes decide which
channels and which side of a gap it listens to. They are learned through guidance itself.
"""

import torch
from torch import Tensor, nn

from dts_stream.model.frame import AHEAD, LIVE, PAST, Frame

_HIDDEN = 8
_SIGNS = 9
_FLOOR = 0.05


class Volatility(nn.Module):
    kernels: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        lag = torch.arange(LIVE) - torch.arange(LIVE)[:, None]
        near = (-lag.abs() / 3).exp()
        kernels = [(-lag.abs() / 12).exp(), near * (lag > 0), near * (lag < 0)]
        self.register_buffer("kernels", torch.stack(kernels), False)
        self.identity = nn.Parameter(torch.zeros(_HIDDEN, 1, channels, 1))
        self.hidden = nn.Parameter(0.4 * torch.randn(_HIDDEN, _SIGNS))
        self.out = nn.Parameter(torch.zeros(1, _HIDDEN + _SIGNS))

    def forward(self, surprise: Tensor, frame: Frame, channels: Tensor) -> Tensor:
        """From the straight line's innovations over the LIVE steps, to sizes over the core."""
        with torch.no_grad():
            seen = frame.seen[..., :LIVE]
            sound = seen * frame.observed[..., PAST - 1 : PAST + LIVE - 1].view(torch.uint8)
            size = surprise.abs() + _FLOOR
            weight = sound + 0.02
            pair = torch.stack([size * weight, weight]).view(1, -1, LIVE).expand(3, -1, -1)
            total, count = (pair @ self.kernels).view(3, 2, *size.shape).unbind(1)
            wide, before, after = (total + 2e-3 * _FLOOR).div_(count + 1e-3).log_()
            own = size.log_() - wide
            crowd = own.mean(1, keepdim=True).expand_as(own)
            mood = wide.mean(1, keepdim=True).expand_as(own)
            signs = [wide, before - wide, after - wide, own, own * sound, crowd, mood, sound, seen]
            facts = torch.stack(signs).clamp_(-5, 5).flatten(1)
        hidden = (self.hidden @ facts).view(-1, *size.shape)
        hidden = hidden.add_(self.identity[:, :, channels]).relu_().flatten(1)
        learned = self.out[:, :_HIDDEN] @ hidden + self.out[:, _HIDDEN:] @ facts
        learned = learned.view_as(wide) + 0.5 * (wide - mood)
        # Guidance sees only ratios; the overall size comes from the measurements.
        live = mood + (learned - learned.mean((1, 2), keepdim=True)).clamp(-4, 4)
        return torch.cat([live, wide[..., -1:].expand(-1, -1, AHEAD)], -1).exp()
