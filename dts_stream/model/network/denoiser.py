"""The default denoiser: the Diffusion-TS Transformer on each channel, guided, and a residual head.

The encoder reads the conditioning once. At every noise level the same decoder gives trend, season
and residual; guidance pulls their sum to the measurements; and the head refines each missing cell.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dts_stream.model.folder import Shape
from dts_stream.model.network.adapter import Adapter
from dts_stream.model.network.cells import Cells
from dts_stream.model.network.conditioning import COVARIATES, TRAITS, Conditioning
from dts_stream.model.network.head import DETAILS, Quantiles, ResidualHead
from dts_stream.model.network.synthesis import Parts
from dts_stream.model.network.transformer import Transformer
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.prior.prior import Prior
from dts_stream.model.products import Dense
from dts_stream.model.sampling.guidance import PriorGuidance
from dts_stream.model.span import AHEAD, CORE, PAST
from dts_stream.model.tensors import pick, squash

_PAST_PATCH = 36  # the past needs less detail than the core
_CORE_SIGNALS = 5 + COVARIATES


class Encoding(NamedTuple):
    """All that stays the same from one noise level to the next."""

    given: Conditioning
    cells: Cells
    memory: Tensor  # (batch * channel, token, width) of the past and the core
    tokens: Tensor  # those of the core, with what their neighbours' say
    context: Tensor  # (batch * channel, 1, hidden) each channel's traits, for the head


class Prediction(NamedTuple):
    parts: Parts  # each (batch, channel, CORE), in the frame's units
    correction: Tensor  # what guidance added to their sum
    quantiles: Quantiles


class Denoiser(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.patch, self.sizes = shape.patch, [shape.width, shape.hidden]
        width, hidden = self.sizes
        self.volatility = Volatility()
        self.read_traits = nn.Sequential(
            Dense(TRAITS, hidden), nn.ReLU(), Dense(hidden, width + hidden)
        )
        self.read_past = Dense(2 * _PAST_PATCH, width)
        self.read_core = Dense(_CORE_SIGNALS * self.patch, width)
        self.read_state = Dense(self.patch, width, bias=False)
        self.transformer = Transformer(shape, 1, PAST // _PAST_PATCH + CORE // self.patch)
        self.share = Dense(width, width, bias=False)
        self.to_head = Dense(width, hidden)
        self.level_to_head = Dense(width, hidden, bias=False)
        self.to_details = Dense(width, DETAILS * self.patch)
        for parameter in self.to_details.parameters():
            parameter.data *= 0.05
        self.head = ResidualHead(hidden)

    def encode(self, given: Conditioning, cells: Cells, prior: Prior, adapter: Adapter) -> Encoding:
        frame = given.frame
        traits, context = (self.read_traits(given.traits) + adapter.identity).split(self.sizes, -1)
        middles = torch.arange(
            PAST + self.patch // 2, PAST + CORE, self.patch, device=traits.device
        )
        when = adapter.waves(prior, frame.start[:, None] + middles) @ adapter.clock
        past, core = self._patches(given)
        tokens = torch.cat([self.read_past(past), self.read_core(core) + when[:, None]], 2)
        tokens = tokens.add_(traits[:, :, None]).flatten(0, 1)
        # The conditioning has no noise in it.
        memory = self.transformer.encode(tokens, self.transformer.embed_level(tokens.new_zeros(1)))
        own = memory[:, -len(middles) :].contiguous()
        heard = (given.neighbours + adapter.links) @ own.view(*traits.shape[:2], -1)
        tokens = self.share(heard.view_as(own), onto=own)
        return Encoding(given, cells, memory, tokens, context.flatten(0, 1)[:, None])

    def forward(
        self, encoding: Encoding, guidance: PriorGuidance, level: Tensor, state: Tensor | None
    ) -> Prediction:
        """`level` is (1,) or (batch,). `state` (cell,) is what the noise leaves of the signal.

        At the level 1 it leaves nothing, and None spares the work on those zeros.
        """
        given, cells, memory, tokens, context = encoding
        frame, mean, noisy = given.frame, given.mean.detach(), None
        vector = self.transformer.embed_level(level)
        if len(vector) > 1:
            vector = vector.repeat_interleave(mean.shape[1], 0)
        if state is not None:
            dense = cells.scatter(squash(state), mean)
            tokens = tokens + self.read_state(dense.view(len(tokens), -1, self.patch))
            beside = pad(dense, (1, 1))
            views = dense, beside[..., :-2], beside[..., 2:], squash(given.correlation @ dense)
            noisy = torch.stack([pick(view, cells.index) for view in views])
        skip = (mean / frame.spread).flatten(0, 1)[:, None]
        parts, tokens = self.transformer.decode(tokens, vector, memory, skip)
        parts = Parts(*(part.view_as(mean) * frame.spread for part in parts))
        clean = parts.total()
        correction = guidance.guide(clean, mean)

        context = self.to_head(tokens).add_(context + self.level_to_head(vector)[:, None])
        details = self.to_details(tokens).view(-1, DETAILS).index_select(0, cells.index).T
        estimates = (pick(x - frame.core, cells.index) for x in (given.mean, clean + correction))
        quantiles = self.head(
            cells, *estimates, details, noisy, context.flatten(0, 1), cells.index // self.patch
        )
        return Prediction(parts, correction, quantiles)

    @torch.no_grad()
    def _patches(self, given: Conditioning) -> tuple[Tensor, Tensor]:
        """The inputs of the past's tokens and of the core's: (batch, channel, token, input)."""
        frame, mean = given.frame, given.mean
        pace, past = 2 * frame.volatility, frame.line[..., :PAST]

        def changes(signal: Tensor) -> Tensor:
            return signal.diff(prepend=signal[..., :1]).div_(pace)

        def patched(signals: list[Tensor], size: int) -> Tensor:
            return squash(torch.cat([signal.unflatten(-1, (-1, size)) for signal in signals], -1))

        extent = frame.spread + (past.amax(-1, True) - past.amin(-1, True)) / 4
        cycles = given.covariates[:2]
        core = [
            mean / frame.spread,
            changes(mean),
            (mean - frame.core).div_(pace),
            frame.seen - 0.5,
            pad(given.left_out / frame.volatility, (0, AHEAD)),
            *(cycles - cycles.mean(-1, keepdim=True)).div_(extent),
            *changes(given.covariates[2:]),
        ]
        return patched([past / extent, changes(past)], _PAST_PATCH), patched(core, self.patch)
