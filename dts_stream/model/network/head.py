"""The residual head: each missing cell's quantiles, as a learned blend of simple estimates.

A blend keeps the units of what it blends, so one set of weights serves any scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dts_stream.model.network.cells import ANCHORS, CANDIDATES, FEATURES, Cells
from dts_stream.model.products import Dense, affine
from dts_stream.model.tensors import squash

DETAILS = 2  # numbers that the decoder gives for each cell
NOISY = 4  # views of the sampler's state at each cell
_BLENDED = 2 + CANDIDATES
_TILE = 2048  # cells whose hidden layers fit in a CPU's cache
# How far from open the gate toward each anchor starts: the gap's ends and the line, then the
# span's lowest and highest values, which matter seldom.
_SHUT = (2.0, 2.0, 2.0, 5.0, 5.0)


class Quantiles(NamedTuple):
    """Of each cell, as departures from the straight line."""

    median: Tensor  # (cell,)
    reach: Tensor  # (2, cell) from the median down to the 5% quantile, and up to the 95%
    inner: Tensor  # (2, cell) the share of each at which the 25% and the 75% quantile lie


class ResidualHead(nn.Module):
    shut: Tensor

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.read = Dense(2 * _BLENDED + ANCHORS + FEATURES + DETAILS, hidden, bias=False)
        self.read_noisy = Dense(NOISY, hidden, bias=False)
        self.gate = Dense(hidden, hidden)
        self.answer = Dense(hidden, _BLENDED + 5 + 2 * ANCHORS)
        for parameter in self.answer.parameters():
            parameter.data *= 0.05
        self.register_buffer("shut", torch.tensor(_SHUT)[:, None], False)

    def forward(
        self,
        cells: Cells,
        mean: Tensor,
        guided: Tensor,
        details: Tensor,
        noisy: Tensor | None,
        context: Tensor,
        token: Tensor,
    ) -> Quantiles:
        """`mean` is the prior's estimate of each cell, and `guided` the network's after guidance.

        `context` (token, hidden) is the decoder's, and `token` is each cell's row of it.
        """
        unit = cells.unit + mean.detach().abs() / 4
        ratios = squash(torch.cat([mean[None], (guided - mean)[None], cells.candidates]) / unit)
        sizes, anchors = (ratios.abs() + 0.05).log() / 2, squash(cells.anchors / (3 * unit))
        inputs, weight = [ratios, sizes, anchors, cells.features, details], self.read.weight
        if noisy is not None:
            inputs, weight = [*inputs, noisy], torch.cat([weight, self.read_noisy.weight], 1)
        out = self._layers(torch.cat(inputs), weight, context, token)
        weights, shift, widths, inner, gates = out.split([_BLENDED, 1, 2, 2, 2 * ANCHORS])
        # Squashed, distant targets such as the span's mean pull no harder than a few local units.
        pull = (weights[1:] * ratios[1:]).sum(0) + (shift[0] + details[0]) / 4
        median = (0.8 + weights[0]) * mean + pull * unit
        # An interval may stretch to an anchor: a step in a gap leaves the truth at either end.
        toward = cells.anchors - median.detach()
        toward = torch.stack([-toward, toward]).relu()
        gates = (2 * gates.unflatten(0, (2, ANCHORS)) - self.shut).sigmoid()
        reach = unit * (2 * widths.clamp(-4, 3)).exp() + (gates * toward).sum(1)
        return Quantiles(median, reach, (2 * inner - 0.7).sigmoid())

    def _layers(self, inputs: Tensor, weight: Tensor, context: Tensor, token: Tensor) -> Tensor:
        """(output, cell)."""
        size, answers = _TILE if inputs.is_cpu else max(len(token), 1), []
        for columns, rows in zip(inputs.split(size, 1), token.split(size), strict=True):
            hidden = affine(columns.T, weight, None, "relu", context.index_select(0, rows))
            hidden = hidden.addcmul(hidden, self.gate(hidden, "hardtanh"))
            answers.append(self.answer(hidden).T)
        return torch.cat(answers, 1)
