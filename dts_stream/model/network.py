"""The Diffusion-TS network: an encoder-decoder Transformer that gives trend, season and residual.

It works on tokens. A token stands for `patch` time steps of `outputs` values each.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dts_stream.model.folder import Shape


class Parts(NamedTuple):
    """Each (batch, output, time)."""

    trend: Tensor
    season: Tensor
    residual: Tensor

    def total(self) -> Tensor:
        return self.trend + self.season + self.residual


def trend_of(signal: Tensor) -> Tensor:
    """The cubic polynomial nearest to `signal` along its last axis."""
    basis = _cubics(signal.shape[-1], signal.device)
    return signal @ basis @ basis.T


def season_of(signal: Tensor) -> Tensor:
    """The k strongest Fourier components along the last axis, k = ln(number of frequencies)."""
    length = signal.shape[-1]
    waves = _waves(length, signal.device)
    spectrum = (signal @ waves).unflatten(-1, (2, -1))
    with torch.no_grad():
        power = spectrum.square().sum(-2, keepdim=True)
        rival = power.topk(int(math.log(power.shape[-1])) + 1).values[..., -1:]
        # A steep ramp in place of a hard cut, so that rounding cannot swap two components.
        keep = (4 * (power / (rival + 1e-12) - 1)).clamp(0, 1)
    return (spectrum * keep).flatten(-2) @ waves.T


def split(signal: Tensor) -> Parts:
    """Any signal in the network's terms. Each pass refits one part to what the other leaves."""
    season = torch.zeros_like(signal)
    for _ in range(12):
        trend = trend_of(signal - season)
        season = season_of(signal - trend)
    return Parts(trend, season, signal - trend - season)


@lru_cache
@torch.inference_mode(False)
def _cubics(length: int, device: torch.device) -> Tensor:
    """An orthonormal basis, (time, 4)."""
    powers = torch.linspace(-1, 1, length)[:, None] ** torch.arange(4)
    return torch.linalg.qr(powers).Q.to(device)


@lru_cache
@torch.inference_mode(False)
def _waves(length: int, device: torch.device) -> Tensor:
    """Orthonormal cosines, then sines. At these lengths a product is quicker than an FFT."""
    angle = torch.outer(torch.arange(length), torch.arange(1, (length + 1) // 2)) / length
    angle = 2 * math.pi * angle
    return (torch.cat([angle.cos(), angle.sin()], 1) * math.sqrt(2 / length)).to(device)


def _norm(tokens: Tensor) -> Tensor:
    return tokens * (tokens.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        # With one head, `query` and `out` can stand for these too.
        self.key_value = nn.Linear(width, 2 * width) if heads > 1 else None

    def forward(self, tokens: Tensor, source: Tensor) -> Tensor:
        if self.key_value is None:
            return self.out(_attend(self.query(tokens), source, source))
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(tokens), *self.key_value(source).chunk(2, -1))
        )
        return self.out(_attend(query, key, value).transpose(1, 2).flatten(2))


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # Softmax written out: torch's own is ten times slower on rows this short.
    weights = (query @ key.mT * query.shape[-1] ** -0.5).clamp(-30, 30).exp()
    return weights / weights.sum(-1, keepdim=True) @ value


class _Block(nn.Module):
    """Self-attention, attention to a memory if there is one, and an MLP."""

    def __init__(self, shape: Shape, decoder: bool) -> None:
        super().__init__()
        width, hidden = shape.width, shape.width * shape.expand
        self.adapt = nn.Linear(width, 2 * width)
        nn.init.zeros_(self.adapt.weight)
        nn.init.zeros_(self.adapt.bias)
        self.attend = _Attention(width, shape.heads)
        self.recall = _Attention(width, shape.heads) if decoder else None
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor, level: Tensor, memory: Tensor | None = None) -> Tensor:
        gain, shift = self.adapt(level)[:, None].chunk(2, -1)  # adaptive layer norm
        normed = torch.addcmul(shift, _norm(tokens), 1 + gain)
        tokens = tokens + self.attend(normed, normed)
        if self.recall is not None:
            tokens = tokens + self.recall(_norm(tokens), memory)
        return tokens + self.mlp(_norm(tokens))


class Network(nn.Module):
    def __init__(self, shape: Shape, outputs: int, source_tokens: int) -> None:
        super().__init__()
        width, self.patch = shape.width, shape.patch
        self.source_position = nn.Parameter(0.1 * torch.randn(source_tokens, width))
        self.position = nn.Parameter(0.1 * torch.randn(shape.length // shape.patch, width))
        self.level = nn.Sequential(nn.Linear(32, width), nn.SiLU())
        self.encoder = nn.ModuleList(_Block(shape, False) for _ in range(shape.encoder_blocks))
        self.decoder = nn.ModuleList(_Block(shape, True) for _ in range(shape.decoder_blocks))
        self.synthesis = nn.ModuleList(
            nn.Linear(width, 2 * outputs * shape.patch) for _ in range(shape.decoder_blocks)
        )
        self.remainder = nn.Linear(width, outputs * shape.patch)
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
        return _norm(tokens)

    def decode(self, tokens: Tensor, level: Tensor, memory: Tensor) -> tuple[Parts, Tensor]:
        """The prediction's parts, and the last block's tokens."""
        tokens = tokens + self.position
        trends, seasons = [], []
        for block, synthesis in zip(self.decoder, self.synthesis, strict=True):
            tokens = block(tokens, level, memory)
            slow, periodic = self._unpatch(synthesis(tokens)).chunk(2, 1)
            trends.append(trend_of(slow))
            seasons.append(season_of(periodic))
        rest = self._unpatch(self.remainder(tokens))
        mean = rest.mean(-1, keepdim=True)
        return Parts(sum(trends, mean), sum(seasons[1:], seasons[0]), rest - mean), tokens

    def _unpatch(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (-1, self.patch)).transpose(1, 2).flatten(2)
