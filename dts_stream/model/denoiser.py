"""The default denoiser: the Diffusion-TS network on each channel, and a residual head on each gap.

The encoder reads the past once. The first step predicts the core from that and the prior's
forecast alone; measurements in the core reach it through guidance. Later steps also see the
previous guided estimate, and refine it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dts_stream.model.cells import FACTS, MARKS, MOVES, Cells
from dts_stream.model.folder import Shape
from dts_stream.model.frame import CLOCK_FEATURES, CORE, PAST, Frame
from dts_stream.model.network import Network

_SOURCE_PATCH = 24
_HIDDEN = 96
_CANDIDATES = MOVES + 2


def squash(ratio: Tensor) -> Tensor:
    """Linear near zero and bounded far from it, so that no input can swamp the network."""
    return ratio * (1 + ratio.square() / 9).rsqrt()


@dataclass(frozen=True)
class Scene:
    """All that stays the same from step to step."""

    frame: Frame
    cells: Cells
    forecast: Tensor  # (batch, channel, CORE): the prior's mean, given the past
    memory: Tensor
    setting: Tensor  # tokens for the channel, its scale and the clock
    links: Tensor  # (channel, channel)


class Prediction(NamedTuple):
    clean: Tensor  # (batch, channel, CORE)
    reach: Tensor | None  # (cell, 2): from the estimate down to `lo` and up to `hi`


class Denoiser(nn.Module):
    def __init__(self, shape: Shape, channels: int) -> None:
        super().__init__()
        width, self.patch = shape.width, shape.patch
        self.network = Network(shape, 1, PAST // _SOURCE_PATCH)
        self.identity = nn.Parameter(0.1 * torch.randn(channels, width))
        self.read_scale = nn.Linear(3, width)
        self.read_clock = nn.Linear(CLOCK_FEATURES, width, bias=False)
        self.read_past = nn.Linear(_SOURCE_PATCH, width)
        self.read_forecast = nn.Linear(3 * self.patch, width)
        self.read_estimate = nn.Linear(7 * self.patch, width)
        self.share = nn.Linear(width, width, bias=False)
        self.read_cell = nn.Linear(2 * _CANDIDATES + MARKS + FACTS + width, _HIDDEN)
        self.head = nn.Sequential(
            nn.SiLU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.SiLU(),
            nn.Linear(_HIDDEN, _CANDIDATES + 3 + 2 * MARKS),
        )
        for parameter in self.head[-1].parameters():
            parameter.data *= 0.05

    def survey(
        self, frame: Frame, cells: Cells, forecast: Tensor, channels: Tensor, links: Tensor
    ) -> Scene:
        """Run the encoder. `channels` numbers the frame's channels within the model."""
        sizes = [frame.volatility.log() / 3 + 1, (frame.spread / frame.volatility).log() / 2]
        scales = squash(torch.cat([*sizes, frame.level], -1))
        who = (self.identity[channels] + self.read_scale(scales))[:, :, None]
        when = self.read_clock(frame.clock[:, self.patch // 2 :: self.patch])[:, None]
        past = squash(frame.line[..., :PAST] / frame.spread / 2).unflatten(-1, (-1, _SOURCE_PATCH))
        tokens = (self.read_past(past) + who).flatten(0, 1)
        memory = self.network.encode(tokens, self.network.embed_level(tokens.new_ones(1)))
        return Scene(frame, cells, forecast, memory, who + when, links)

    def forward(
        self, scene: Scene, state: Tensor, level: Tensor, previous: Tensor | None
    ) -> Prediction:
        """`state` is the noisy departure from the straight line; `previous` the last estimate."""
        frame = scene.frame
        line, spread = frame.line[..., PAST:], frame.spread
        profile = (frame.profile - frame.profile.mean(-1, keepdim=True)) / spread
        if previous is None:
            base = scene.forecast
            tokens = self._read(self.read_forecast, base / spread, profile, state / spread)
        else:
            base = previous
            tokens = self._read(
                self.read_estimate,
                base / spread,
                base.diff(prepend=base[..., :1]) / frame.volatility / 2,
                (base - line) / frame.volatility / 2,
                frame.observed[..., PAST:].float() - 0.5,
                (frame.echo - frame.echo.mean(-1, keepdim=True)) / spread,
                profile,
                state / spread,
            )
        tokens = tokens + scene.setting
        tokens = tokens + self.share((scene.links @ tokens.flatten(2)).view_as(tokens))
        vector = self.network.embed_level(level)
        if len(vector) > 1:
            vector = vector.repeat_interleave(line.shape[1], 0)
        parts, tokens = self.network.decode(tokens.flatten(0, 1), vector, scene.memory)
        learned = parts.total().view_as(line) * frame.volatility
        if previous is None:
            return Prediction(base + learned, None)
        departure, reach = self._refine(scene.cells, tokens, previous - line, state)
        base = base.flatten().index_copy(
            0, scene.cells.index, line.take(scene.cells.index) + departure
        )
        return Prediction(base.view_as(line) + learned, reach)

    def _read(self, layer: nn.Module, *signals: Tensor) -> Tensor:
        patches = [signal.unflatten(-1, (CORE // self.patch, self.patch)) for signal in signals]
        return layer(squash(torch.cat(patches, -1)))

    def _refine(
        self, cells: Cells, tokens: Tensor, guided: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each cell's departure from the line, as a learned blend of moves, and its interval."""
        guided = guided.flatten().index_select(0, cells.index)[:, None]
        moves = torch.cat([guided, state.take(cells.index)[:, None], cells.moves], 1)
        unit = cells.unit[:, None] + guided.detach().abs() / 4
        token = tokens.flatten(0, 1).index_select(0, cells.index // self.patch)
        ratios = squash(moves / unit)
        inputs = [
            ratios,
            (ratios.abs() + 0.05).log() / 2,
            squash(cells.marks / unit / 3),
            cells.facts,
            token,
        ]
        out = self.head(self.read_cell(torch.cat(inputs, 1)))
        weights, shift, widths, gates = out.split([_CANDIDATES, 1, 2, 2 * MARKS], 1)
        # Distant targets, such as the span's mean, pull no harder than a few local units.
        limited = torch.cat([moves[:, :2], (ratios * unit)[:, 2:]], 1)
        blend = (weights * limited).sum(1, keepdim=True) + 0.8 * guided + shift * unit / 4
        toward = cells.marks - blend.detach()
        toward = torch.stack([-toward, toward], 1).relu()
        gates = (2 * gates.view(-1, 2, MARKS) - gates.new_tensor([2, 2, 2, 5, 5])).sigmoid()
        return blend[:, 0], unit * (2 * widths.clamp(-4, 3)).exp() + (gates * toward).sum(2)
