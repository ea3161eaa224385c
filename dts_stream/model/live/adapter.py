"""What a history teaches the nowcaster of one group's channels. At first it changes nothing."""

import torch
from torch import Tensor, nn

from dts_stream.model.live.network import WIDTH, Nowcast
from dts_stream.model.network.adapter import CLOCK_WAVES


class LiveAdapter(nn.Module):
    shrinkage: Tensor  # (channel, 2) the share of its departure to keep: now, and in a forecast
    conformal: Tensor  # (channel, 2) the factor on its interval, likewise

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.identity = nn.Parameter(torch.zeros(channels, WIDTH))
        self.clock = nn.Parameter(torch.zeros(CLOCK_WAVES, WIDTH))
        self.register_buffer("shrinkage", torch.ones(channels, 2))
        self.register_buffer("conformal", torch.ones(channels, 2))

    def forward(self, waves: Tensor, channel: Tensor) -> Tensor:
        """Each case's context for the network, from its channel and its time of the week."""
        return self.identity.index_select(0, channel).addmm(waves, self.clock)

    def calibrated(self, nowcast: Nowcast, channel: Tensor) -> Tensor:
        """Value, lo and hi, as departures from the last measurement: (3, case, target)."""
        median, reach = nowcast
        ahead = torch.arange(median.shape[1], device=median.device).clamp_(max=1)
        tables = self.shrinkage, self.conformal
        keep, factor = (table[:, ahead].index_select(0, channel) for table in tables)
        value, (down, up) = median * keep, reach * factor
        return torch.stack([value, value.minimum(median - down), value.maximum(median + up)])
