"""One group of channels that are filled together: its prior, adapter and calibration."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dts_stream.model.folder import Shape
from dts_stream.model.live.adapter import LiveAdapter
from dts_stream.model.network.adapter import Adapter
from dts_stream.model.network.cells import GAP_CLASSES, Cells
from dts_stream.model.network.head import Quantiles
from dts_stream.model.prior.prior import Prior
from dts_stream.model.tensors import pick
from dts_stream.model.variograms import Variograms

MOST_CHANNELS = 12  # a solve's cost is cubic in these, and a model's is linear in groups
# An interval that reaches so many times the span's mean change a step marks a sudden event. One
# wrong guess at its shape can outweigh all other gaps. Hedging it costs 3% on average, and with 8
# some stretches of 1,500 rows still lose to the line by over 5%.
_SUDDEN = 6
_SEASONED_ROWS = 4000  # of history: the hedge fades until then


class Group(nn.Module):
    channels: Tensor
    shrinkage: Tensor  # (channel, gap class) the share of its departure from the line to keep
    conformal: Tensor  # (channel, gap class) the factor on its interval
    products: Tensor  # the history's `Variograms`, as is pairs
    pairs: Tensor

    def __init__(self, shape: Shape, members: Sequence[int], prior: Prior) -> None:
        super().__init__()
        self.members, self.prior, self.adapter = list(members), prior, Adapter(shape, len(members))
        self.live = LiveAdapter(len(members))
        self.register_buffer("channels", torch.tensor(members), persistent=False)
        self.register_buffer("shrinkage", torch.ones(len(members), GAP_CLASSES))
        self.register_buffer("conformal", torch.ones(len(members), GAP_CLASSES))
        self.keep(Variograms.blank(len(members)))

    def keep(self, variograms: Variograms) -> None:
        for name, array in variograms._asdict().items():
            self.register_buffer(name, torch.from_numpy(array).float())

    def calibrated(self, cells: Cells, quantiles: Quantiles, volatility: Tensor) -> Tensor:
        """Value, lo and hi of each cell, as departures from the line: (3, cell)."""
        entry = cells.row % len(self.members) * GAP_CLASSES + cells.gap_class
        median = quantiles.median
        down, up = quantiles.reach * pick(self.conformal, entry)
        closed, novice = cells.gap_class % 2 == 0, (1 - self.prior.rows / _SEASONED_ROWS).relu()
        risk = (down + up) / (2 * _SUDDEN * pick(volatility, cells.row)) * closed * novice
        sure = (median - down).relu() - (-median - up).relu()  # the interval, nearest the line
        hedged = sure.lerp(median, (1 + risk.square()).rsqrt())
        value = hedged * pick(self.shrinkage, entry) * ~cells.stuck
        return torch.stack([value, value.minimum(median - down), value.maximum(median + up)])
