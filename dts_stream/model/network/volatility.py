"""How large the prior's innovations are, cell by cell, in the window at hand.

Guidance puts a change where the prior finds it least surprising, so these sizes decide which
channels and which side of a gap it listens to. They are learned through guidance itself.
"""

import torch
from torch import Tensor, nn

from dts_stream.model.frame import Frame
from dts_stream.model.products import affine
from dts_stream.model.span import AHEAD, LIVE

HIDDEN = 12
_FEATURES = 10
_FLOOR = 0.05  # on an innovation's size, whose logarithm is taken
_NEAR, _WIDE = 3, 12  # steps over which the neighbourhoods fade
_UNMEASURED = 0.02  # the weight of an innovation of the line across a gap


class Volatility(nn.Module):
    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        lag = torch.arange(LIVE) - torch.arange(LIVE)[:, None]
        near = (-lag.abs() / _NEAR).exp()
        kernels = [(-lag.abs() / _WIDE).exp(), near * (lag > 0), near * (lag < 0)]
        self.register_buffer("kernels", torch.stack(kernels), False)
        self.hidden = nn.Parameter(0.4 * torch.randn(HIDDEN, _FEATURES))
        self.bias = nn.Parameter(torch.zeros(HIDDEN, 1, 1, 1))
        self.out = nn.Parameter(torch.zeros(1, HIDDEN + _FEATURES))

    def forward(self, innovations: Tensor, frame: Frame, identity: Tensor) -> Tensor:
        """From the straight line's innovations over the core's live steps, to sizes over all.

        `identity` (HIDDEN, channel) is what fine-tuning has learned of each channel.
        """
        past, steps = frame.past, innovations.shape[-1]
        with torch.no_grad():
            seen, kernels = frame.seen[..., :steps], self.kernels[:, :steps, :steps]
            measured = seen * frame.observed[..., past - 1 : past + steps - 1].view(torch.uint8)
            size, weight = innovations.abs() + _FLOOR, measured + _UNMEASURED
            pair = torch.stack([size * weight, weight])
            # The logarithms of the mean size around each cell, before it and after it.
            wide, before, after = (
                total.add_(2e-3 * _FLOOR).div_(count.add_(1e-3)).log_()
                for total, count in (affine(pair, kernel.T) for kernel in kernels)
            )
            own = size.log_() - wide
            crowd = own.mean(1, keepdim=True).expand_as(own)
            overall = wide.mean(1, keepdim=True).expand_as(own)
            change = frame.travel[..., past - 1 : past + steps].diff().div_(frame.volatility)
            features = [wide, before - wide, after - wide, own, own * measured, crowd, overall]
            features += [measured, seen, change.add_(_FLOOR).log_()]
            inputs = torch.stack(features).clamp_(-5, 5).flatten(1)
        hidden = (self.hidden @ inputs).view(-1, *size.shape)
        hidden = hidden.add_(self.bias + identity[:, None, :, None]).relu_().flatten(1)
        learned = self.out[:, :HIDDEN] @ hidden + self.out[:, HIDDEN:] @ inputs
        learned = learned.view_as(wide) + 0.5 * (wide - overall)
        # Guidance sees only ratios; the overall size comes from the measurements.
        live = overall + (learned - learned.mean((1, 2), keepdim=True)).clamp(-4, 4)
        return torch.cat([live, wide[..., -1:].expand(-1, -1, AHEAD)], -1).exp()
