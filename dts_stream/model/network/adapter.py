"""What fine-tuning learns of one group's own channels. All zero, it leaves the base model as is."""

import torch
from torch import Tensor, nn

from dts_stream.model.folder import Shape
from dts_stream.model.network import volatility
from dts_stream.model.prior.prior import Prior
from dts_stream.model.prior.seasons import HARMONICS

_CLOCK = (1, 7, 14)  # harmonics of the week
CLOCK_WAVES = 2 * len(_CLOCK)


class Adapter(nn.Module):
    harmonics: Tensor
    places: Tensor

    def __init__(self, shape: Shape, channels: int) -> None:
        super().__init__()
        self.identity = nn.Parameter(torch.zeros(channels, shape.width + shape.hidden))
        self.volatility = nn.Parameter(torch.zeros(volatility.HIDDEN, channels))
        self.links = nn.Parameter(torch.zeros(channels, channels))
        self.clock = nn.Parameter(torch.zeros(CLOCK_WAVES, shape.width))
        self.register_buffer("harmonics", torch.tensor(_CLOCK), False)
        self.register_buffer("places", torch.tensor([*map(HARMONICS.index, _CLOCK)]), False)

    def waves(self, prior: Prior, steps: Tensor) -> Tensor:
        """At each step (batch, token), those of the cycles that the history shows."""
        enough = (prior.profile[:, :, self.places] != 0).flatten(0, 1).any(0).any(-1)
        angle = prior.week_angle(steps)[..., None] * self.harmonics
        return torch.cat([angle.sin() * enough, angle.cos() * enough], -1)
