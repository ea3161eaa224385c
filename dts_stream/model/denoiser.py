"""The default denoiser: the Diffusion-TS network on each channel, and a residual head on each gap.

The encoder reads the past once. The first step predicts the core from that and the prior's
forecast alone; measurements in the core reach it through guidance. Later steps also see the
previous guided estimate, and refine it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from dts_stream.model.cells import FACTS, MARKS, MOVES, Cells, pick
from dts_stream.model.folder import Shape
from dts_stream.model.frame import CLOCK_FEATURES, CORE, PAST, Frame
from dts_stream.model.group import Group
from dts_stream.model.network import Network

_SOURCE_PATCH = 36
_HIDDEN = 96
_TILE = 2048
_CANDIDATES = MOVES + 2


def squash(ratio: Tensor) -> Tensor:
    """Linear near zero and bounded far from it, so that no input can swamp the network."""
    return ratio * torch.addcmul(ratio.new_ones(()), ratio, ratio, value=1 / 9).rsqrt()


@dataclass(frozen=True)
class Scene:
    """All that stays the same from step to step."""

    frame: Frame
    cells: Cells
    forecast: Tensor  # (batch, channel, CORE): the prior's mean, given the past
    profile: Tensor
    memory: Tensor
    setting: Tensor  # tokens for the channel, its scale and the clock
    links: Tensor  # (channel, channel)


class Prediction(NamedTuple):
    clean: Tensor  # (batch, channel, CORE), as a departure from the straight line
    reach: Tensor | None  # (2, cell): from the estimate down to `lo` and up to `hi`


class Denoiser(nn.Module):
    shut: Tensor  # how far the gate toward each mark starts from open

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
        self.read_cell = nn.Linear(2 * _CANDIDATES + MARKS + FACTS, _HIDDEN, bias=False)
        self.read_token = nn.Linear(width, _HIDDEN)
        self.gate = nn.Linear(_HIDDEN, _HIDDEN)
        self.answer = nn.Linear(_HIDDEN, _CANDIDATES + 3 + 2 * MARKS)
        for parameter in self.answer.parameters():
            parameter.data *= 0.05
        self.register_buffer("shut", torch.tensor([2.0, 2, 2, 5, 5])[:, None], False)

    def survey(self, group: Group, frame: Frame, cells: Cells, forecast: Tensor) -> Scene:
        """Run the encoder."""
        sizes = [frame.volatility.log() / 3 + 1, (frame.spread / frame.volatility).log() / 2]
        scales = squash(torch.cat([*sizes, frame.level], -1))
        who = (self.identity[group.channels] + self.read_scale(scales))[:, :, None]
        when = self.read_clock(group.framer.clock(frame.steps[:, self.patch // 2 :: self.patch]))
        past = squash(frame.line[..., :PAST] / (2 * frame.spread))
        tokens = (self.read_past(past.unflatten(-1, (-1, _SOURCE_PATCH))) + who).flatten(0, 1)
        memory = self.network.encode(tokens, self.network.embed_level(tokens.new_ones(1)))
        profile = (frame.profile - frame.profile.mean(-1, keepdim=True)) / frame.spread
        return Scene(frame, cells, forecast, profile, memory, who + when[:, None], group.links)

    def forward(
        self, scene: Scene, state: Tensor, level: Tensor, previous: Tensor | None
    ) -> Prediction:
        """`state` is the noisy departure from the straight line; `previous` the last estimate."""
        frame, cells = scene.frame, scene.cells
        line, spread = frame.core, frame.spread
        if previous is None:
            signals = scene.forecast / spread, scene.profile, state / spread
            tokens = self._read(self.read_forecast, *signals)
        else:
            estimate, pace = line + previous, 2 * frame.volatility
            tokens = self._read(
                self.read_estimate,
                estimate / spread,
                estimate.diff(prepend=estimate[..., :1]) / pace,
                previous / pace,
                frame.seen - 0.5,
                (frame.echo - frame.echo.mean(-1, keepdim=True)) / spread,
                scene.profile,
                state / spread,
            )
        tokens = tokens + scene.setting
        links = scene.links.expand(len(tokens), -1, -1)
        tokens = tokens + self.share(links.bmm(tokens.flatten(2)).view_as(tokens))
        vector = self.network.embed_level(level)
        if len(vector) > 1:
            vector = vector.repeat_interleave(line.shape[1], 0)
        parts, tokens = self.network.decode(tokens.flatten(0, 1), vector, scene.memory)
        learned = parts.total().view_as(line) * frame.volatility
        if previous is None:
            return Prediction(scene.forecast - line + learned, None)
        departure, reach = self._refine(cells, tokens, previous, state)
        refined = previous.flatten().index_copy(0, cells.index, departure)
        return Prediction(refined.view_as(line) + learned, reach)

    def _read(self, layer: nn.Module, *signals: Tensor) -> Tensor:
        patches = [signal.unflatten(-1, (CORE // self.patch, self.patch)) for signal in signals]
        return layer(squash(torch.cat(patches, -1)))

    def _head(self, inputs: Tensor, tokens: Tensor, token: Tensor) -> Tensor:
        """(output, cell), from each cell's inputs and token. A CPU's cache holds a tile of them."""
        read, answers = self.read_token(tokens).flatten(0, 1), []
        size = _TILE if inputs.is_cpu else max(len(token), 1)
        for columns, rows in zip(inputs.split(size, 1), token.split(size), strict=True):
            hidden = silu(read.index_select(0, rows).addmm_(columns.T, self.read_cell.weight.T))
            hidden = hidden.addcmul(hidden, self.gate(hidden).clamp(-3, 3))
            answers.append(self.answer.bias[:, None].addmm(self.answer.weight, hidden.T))
        return torch.cat(answers, 1)

    def _refine(
        self, cells: Cells, tokens: Tensor, guided: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each cell's departure from the line, as a learned blend of moves, and its interval."""
        guided = pick(guided, cells.index)
        moves = torch.cat([guided[None], pick(state, cells.index)[None], cells.moves])
        unit = cells.unit + guided.detach().abs() / 4
        ratios = squash(moves / unit)
        sizes, marks = (ratios.abs() + 0.05).log() / 2, squash(cells.marks / (3 * unit))
        inputs = torch.cat([ratios, sizes, marks, cells.facts])
        out = self._head(inputs, tokens, cells.index // self.patch)
        weights, shift, widths, gates = out.split([_CANDIDATES, 1, 2, 2 * MARKS])
        # Distant targets, such as the span's mean, pull no harder than a few local units.
        limited = torch.cat([moves[:2], ratios[2:] * unit])
        blend = (weights * limited).sum(0) + 0.8 * guided + shift[0] * unit / 4
        toward = cells.marks - blend.detach()
        toward = torch.stack([-toward, toward]).relu()
        gates = (2 * gates.unflatten(0, (2, MARKS)) - self.shut).sigmoid()
        return blend, unit * (2 * widths.clamp(-4, 3)).exp() + (gates * toward).sum(1)
