"""The nowcaster's network: each target's median and interval, as a learned blend of estimates."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dts_stream.model.live.evidence import (
    ANCHORS,
    CANDIDATES,
    FEATURES,
    SIGNALS,
    TARGETS,
    Evidence,
)
from dts_stream.model.products import GRAIN, Dense

WIDTH, _BLOCKS = 128, 3
_TILE = 2 * GRAIN  # cases are padded to so many, for the quicker products
_KNOTS = (0, 1, 4, TARGETS - 1)  # the targets with weights of their own; the rest lie between
_SHUT = (2.0, 5.0, 5.0)  # how far from open the gate toward each anchor starts


class Nowcast(NamedTuple):
    """As departures from the last measurement, in the frame's units."""

    median: Tensor  # (case, TARGETS)
    reach: Tensor  # (2, case, TARGETS) from there down to the 5% quantile, and up to the 95%


class _Block(nn.Module):
    """A gated layer: a product lets one input decide how much another counts."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.value = Dense(WIDTH, WIDTH), Dense(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.addcmul(self.gate(hidden, "relu"), self.value(hidden, "hardtanh"), value=0.5)


class Nowcaster(nn.Module):
    between: Tensor
    shut: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.sizes = [len(_KNOTS) * CANDIDATES, len(_KNOTS) * (SIGNALS + 2), 2 * ANCHORS, TARGETS]
        self.read = Dense(CANDIDATES + FEATURES, WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.answer = Dense(WIDTH, sum(self.sizes))
        for parameter in self.answer.parameters():
            parameter.data *= 0.05
        place, knots = torch.arange(1.0, TARGETS + 1).log(), torch.tensor(_KNOTS).log1p()
        rising = ((place - knots[:-1, None]) / knots.diff()[:, None]).clamp(0, 1)
        ends = torch.ones(1, TARGETS), torch.zeros(1, TARGETS)
        self.register_buffer("between", -rising.diff(1, 0, *ends), False)
        self.register_buffer("shut", torch.tensor(_SHUT), False)

    def forward(self, evidence: Evidence, context: Tensor | None = None) -> Nowcast:
        """`context` (case, WIDTH) is what fine-tuning has learned of these channels."""
        inputs, curves, anchors, unit = evidence
        out = self._layers(inputs, context)
        leads, weights, gates, shift = out.split(self.sizes, 1)
        pull = (leads.unflatten(1, (-1, CANDIDATES)) * inputs[:, None, :CANDIDATES]).sum(-1)
        weights = (weights.reshape(-1, len(_KNOTS)) @ self.between).view(
            len(out), SIGNALS + 2, TARGETS
        )
        blend = (weights[:, :SIGNALS] * curves).sum(1) + 0.8 * curves[:, 0]
        median = unit * (blend + (pull @ self.between + shift) / 4)
        # An interval may stretch to an anchor: a switch leaves the truth where it was, or far off.
        toward = anchors[..., None] - median.detach()[:, None]
        gates = (2 * gates.unflatten(1, (2, ANCHORS)) - self.shut).sigmoid()[..., None]
        stretch = (gates[:, 0] * (-toward).relu()).sum(1), (gates[:, 1] * toward.relu()).sum(1)
        widths = (2 * weights[:, SIGNALS:].clamp(-4, 3)).exp().transpose(0, 1)
        return Nowcast(median, unit * widths + torch.stack(stretch))

    def _layers(self, inputs: Tensor, context: Tensor | None) -> Tensor:
        count = len(inputs)
        padding = -count % _TILE if count > _TILE else 0
        hidden = self.read(pad(inputs, (0, 0, 0, padding)) if padding else inputs)
        if context is not None:
            hidden[:count] += context
        return self.answer(self.blocks(hidden))[:count]

    @torch.no_grad()
    def round(self) -> None:
        """To half precision, as it is stored: a model then fits in a broker's message of 1 MB."""
        for parameter in self.parameters():
            parameter.copy_(parameter.half())
