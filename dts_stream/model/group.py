"""One group of channels that are filled together: its prior, adapter and calibration."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dts_stream.model.folder import Shape
from dts_stream.model.network.adapter import Adapter
from dts_stream.model.network.cells import GAP_CLASSES, Cells
from dts_stream.model.network.head import Quantiles
from dts_stream.model.prior.prior import Prior
from dts_stream.model.tensors import pick
from dts_stream.model.variograms import Variograms

MOST_CHANNELS = 12  # a solve's cost is cubic in these, and a model's is linear in groups


class Group(nn.Module):
    channels: Tensor
    shrinkage: Tensor  # (channel, gap class) the share of its departure from the line to keep
    conformal: Tensor  # (channel, gap class) the factor on its interval
    products: Tensor  # the history's `Variograms`, as is pairs
    pairs: Tensor

    def __init__(self, shape: Shape, members: Sequence[int], prior: Prior) -> None:
        super().__init__()
        self.members, self.prior, self.adapter = list(members), prior, Adapter(shape, len(members))
        self.register_buffer("channels", torch.tensor(members), persistent=False)
        self.register_buffer("shrinkage", torch.ones(len(members), GAP_CLASSES))
        self.register_buffer("conformal", torch.ones(len(members), GAP_CLASSES))
        self.keep(Variograms.blank(len(members)))

    def keep(self, variograms: Variograms) -> None:
        for name, array in variograms._asdict().items():
            self.register_buffer(name, torch.from_numpy(array).float())

    def calibrated(self, cells: Cells, quantiles: Quantiles) -> Tensor:
        """Value, lo and hi of each cell, as departures from the line: (3, cell)."""
        entry = cells.row % len(self.members) * GAP_CLASSES + cells.gap_class
        median = quantiles.median
        value = median * pick(self.shrinkage, entry) * ~cells.stuck
        down, up = quantiles.reach * pick(self.conformal, entry)
        return torch.stack([value, value.minimum(median - down), value.maximum(median + up)])
