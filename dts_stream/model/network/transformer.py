"""The Diffusion-TS network: an encoder-decoder Transformer that gives trend, season and residual.

It works on tokens. A token stands for `patch` time steps of `outputs` values each.
"""

import torch
from torch import Tensor, nn

from dts_stream.model.folder import Shape
from dts_stream.model.network.synthesis import Parts, season_of, trend_of
from dts_stream.model.products import Dense, batched


def _norm(tokens: Tensor) -> Tensor:
    size = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True)
    return tokens * (size.square() / tokens.shape[-1] + 1e-6).rsqrt()


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.out = Dense(width, width), Dense(width, width)
        # With one head, `query` and `out` can stand for these too.
        self.key_value = Dense(width, 2 * width) if heads > 1 else None

    def forward(self, tokens: Tensor, source: Tensor, onto: Tensor) -> Tensor:
        if self.key_value is None:
            return self.out(_attend(self.query(tokens), source, source), onto=onto)
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(tokens), *self.key_value(source).chunk(2, -1))
        )
        return self.out(_attend(query, key, value).transpose(1, 2).flatten(2), onto=onto)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # Softmax written out: torch's own, and even its sum, are far slower on rows this short.
    weights = batched(query, key.mT).mul_(query.shape[-1] ** -0.5).clamp_(-30, 30).exp_()
    total = weights @ weights.new_ones(weights.shape[-1], 1)
    return batched(weights / total, value)


class _Block(nn.Module):
    """Self-attention, attention to a memory if there is one, and an MLP."""

    def __init__(self, shape: Shape, decoder: bool) -> None:
        super().__init__()
        width, hidden = shape.width, shape.width * shape.expand
        self.adapt = Dense(width, 2 * width)
        nn.init.zeros_(self.adapt.weight)
        nn.init.zeros_(self.adapt.bias)
        self.attend = _Attention(width, shape.heads)
        self.recall = _Attention(width, shape.heads) if decoder else None
        self.squared = shape.activation == "relu2"
        self.mlp = nn.Sequential(Dense(width, hidden), nn.SiLU(), Dense(hidden, width))

    def forward(self, tokens: Tensor, level: Tensor, memory: Tensor | None = None) -> Tensor:
        gain, shift = self.adapt(level)[:, None].chunk(2, -1)  # adaptive layer norm
        normed = torch.addcmul(shift, _norm(tokens), 1 + gain)
        tokens = self.attend(normed, normed, tokens)
        if self.recall is not None:
            tokens = self.recall(_norm(tokens), memory, tokens)
        widen, silu, narrow = self.mlp
        if not self.squared:
            return narrow(silu(widen(_norm(tokens))), onto=tokens)
        hidden = widen(_norm(tokens), "relu")
        return narrow(hidden.square() if hidden.requires_grad else hidden.square_(), onto=tokens)


class Transformer(nn.Module):
    def __init__(self, shape: Shape, outputs: int, source_tokens: int) -> None:
        super().__init__()
        width, self.patch = shape.width, shape.patch
        self.source_position = nn.Parameter(0.1 * torch.randn(source_tokens, width))
        self.position = nn.Parameter(0.1 * torch.randn(shape.length // shape.patch, width))
        self.level = nn.Sequential(Dense(32, width), nn.SiLU())
        self.encoder = nn.ModuleList(_Block(shape, False) for _ in range(shape.encoder_blocks))
        self.decoder = nn.ModuleList(_Block(shape, True) for _ in range(shape.decoder_blocks))
        self.synthesis = nn.ModuleList(
            Dense(width, 2 * outputs * shape.patch) for _ in range(shape.decoder_blocks)
        )
        self.remainder = Dense(width, outputs * shape.patch)
        for parameter in (*self.synthesis.parameters(), *self.remainder.parameters()):
            parameter.data *= 0.02

    def embed_level(self, level: Tensor) -> Tensor:
        """Noise levels in [0, 1], (batch,) or (1,), as vectors."""
        angle = level[:, None] * torch.logspace(0, 1.7, 16, device=level.device)
        return self.level(torch.cat([angle.sin(), angle.cos()], 1))

    def encode(self, tokens: Tensor, level: Tensor) -> Tensor:
        tokens = tokens + self.source_position
        for block in self.encoder:
            tokens = block(tokens, level)
        return tokens

    def decode(
        self, tokens: Tensor, level: Tensor, memory: Tensor, skip: Tensor | None = None
    ) -> tuple[Parts, Tensor]:
        """The prediction's parts, and the last block's tokens.

        `skip` is an estimate of the signal, which the first synthesis layers get as well.
        """
        tokens, memory = tokens + self.position, _norm(memory)
        trends, seasons = [], []
        for block, synthesis in zip(self.decoder, self.synthesis, strict=True):
            tokens = block(tokens, level, memory)
            slow, periodic = self._unpatch(synthesis(tokens)).chunk(2, 1)
            trends.append(trend_of(slow if skip is None else slow + skip))
            seasons.append(season_of(periodic if skip is None else periodic + skip - trends[-1]))
            skip = None
        rest = self._unpatch(self.remainder(tokens))
        mean = rest.mean(-1, keepdim=True)
        return Parts(sum(trends, mean), sum(seasons[1:], seasons[0]), rest - mean), tokens

    def _unpatch(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (-1, self.patch)).transpose(1, 2).flatten(2)
