"""The default model's batches and loss, which pretraining and fine-tuning share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dts_stream.model.chain import Chain
from dts_stream.model.frame import Frame
from dts_stream.model.group import Group
from dts_stream.model.network.denoiser import Denoiser
from dts_stream.model.network.head import Quantiles
from dts_stream.model.prior.prior import Prior
from dts_stream.model.sampling import diffusion
from dts_stream.model.span import CORE, PAST
from dts_stream.model.tensors import pick
from dts_stream.model.training.masks import COMMON, LOSS_SHARES, Masks, Pattern

# Weights beside the fill's own loss, which is about 1. They are enough to train their own
# outputs, and too small to take the network's capacity from the fill.
_NOISY, _RECONSTRUCTION = 0.2, 0.03
_LOWEST_LEVEL = 0.05
_RELATIVE = 0.2  # see `_weights`


@dataclass(frozen=True)
class Batch:
    group: Group
    frame: Frame
    truth: Tensor  # (batch, channel, CORE) as a departure from the line; 0 where not `known`
    known: Tensor
    wanted: Tensor
    pattern: Tensor  # (batch, CORE)

    @classmethod
    def of(
        cls, group: Group, values: Tensor, start: Tensor, usable: Tensor, masks: Masks
    ) -> "Batch":
        """`values` is (batch, channel, SPAN), and `usable` (batch, CORE) the steps to score."""
        frame = Frame.of(values.masked_fill(masks.hidden, torch.nan), start, group.prior)
        truth = frame.to_local(values[..., PAST:]) - frame.core
        known = truth.isfinite() & usable[:, None] & (frame.before[..., PAST:] >= 0)
        wanted = known & masks.scored[:, None]
        return cls(group, frame, truth.where(known, 0), known, wanted, masks.pattern)

    def run(self, denoiser: Denoiser) -> tuple[Chain, Tensor, Tensor]:
        """The first step, and each of its cells' truth and pattern."""
        chain = Chain(denoiser, self.group, self.frame, self.wanted)
        index = chain.cells.index
        pattern = self.pattern[index // self.truth[0].numel(), index % CORE]
        return chain, pick(self.truth, index), pattern


class Validation(NamedTuple):
    """A row for each held-out cell. `truth` and `value` are departures from the line.

    All sizes are in the channel's mean change per step.
    """

    truth: Tensor
    value: Tensor
    reach: Tensor  # (cell, 2)
    channel: Tensor
    gap_class: Tensor
    pattern: Tensor
    step: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, denoiser: Denoiser, batch: Batch) -> "Validation":
        chain, truth, pattern = batch.run(denoiser)
        cells, channels = chain.cells, batch.truth.shape[1]
        pace, (median, reach, _) = (
            pick(pace_of(batch.frame, batch.group.prior), cells.row),
            chain.first.quantiles,
        )
        sizes = truth / pace, median * ~cells.stuck / pace, (reach / pace).T
        step = batch.frame.start[cells.row // channels] + cells.index % CORE
        columns = *sizes, cells.row % channels, cells.gap_class, pattern, step
        return cls(*(column.cpu() for column in columns))

    @classmethod
    def joined(cls, parts: Iterable["Validation"]) -> "Validation":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def versus_line(self) -> float:
        """The error over the straight line's, as a geometric mean over the common patterns."""
        both = torch.stack([self.value - self.truth, self.truth]).abs()
        errors = torch.zeros(2, len(Pattern)).index_add_(1, self.pattern, both) + 1e-6
        return float((errors[0] / errors[1])[:COMMON].log().mean().exp())

    def needs(self) -> Tensor:
        """The factor on each cell's interval with which it would just cover the truth."""
        error = self.truth - self.value
        return torch.maximum(-error / self.reach[:, 0], error / self.reach[:, 1])


def loss(denoiser: Denoiser, batch: Batch, generator: torch.Generator, noisy: bool) -> Tensor:
    """The quantile loss from pure noise and, if `noisy`, from random levels; and the paper's."""
    chain, truth, pattern = batch.run(denoiser)
    pace = pick(pace_of(batch.frame, batch.group.prior), chain.cells.row)
    weight = _weights(chain, pace, pattern)
    total = (_quantile_loss(chain.first.quantiles, truth) * weight).sum()
    if noisy:
        like: dict[str, Any] = {"generator": generator, "device": truth.device}
        level = torch.rand(len(batch.truth), **like) * (1 - _LOWEST_LEVEL) + _LOWEST_LEVEL
        own = level[chain.cells.row // batch.truth.shape[1]]
        noise = chain.noise(torch.randn(batch.truth.shape, **like))
        state = diffusion.add_noise((truth - chain.centre) / chain.spread, noise, own)
        cost = _quantile_loss(chain.denoise(state, level), truth)
        total = total + _NOISY * (cost * weight * (1 - diffusion.signal_share(own)).rsqrt()).sum()
    trend, season, residual = chain.first.parts
    # Scoring trend and season without the residual too makes them carry all that they can.
    for clean in trend + season, trend + season + residual:
        error = (clean - batch.frame.core - batch.truth) * batch.known / batch.frame.spread
        cost = diffusion.reconstruction_loss(error.flatten(0, 1)[:, None])
        total = total + _RECONSTRUCTION * cost.log1p().mean()
    return total


def pace_of(frame: Frame, prior: Prior) -> Tensor:
    """Each channel's mean volatility over all the spans of its prior, in each span's own units."""
    real = (frame.unit * frame.volatility).unflatten(0, (len(prior.rows), -1))
    return (real.mean(1, keepdim=True).expand_as(real).flatten(0, 1) / frame.unit).float()


def _weights(chain: Chain, pace: Tensor, pattern: Tensor) -> Tensor:
    """Weights that depend only on the inputs leave each quantile where it is.

    These give each pattern its share and each channel a like say. They lie a little way from plain
    absolute error, which a few wild cells drown, toward relative error, which quiet ones do.
    """
    size = chain.first.quantiles.reach.detach().sum(0) + chain.cells.unit + pace / 10
    size = size + chain.centre.abs() / 2
    weight = (pace / size) ** _RELATIVE / pace
    total = weight.new_zeros(len(Pattern)).index_add_(0, pattern, weight * size)
    return weight * (4 * weight.new_tensor(LOSS_SHARES) / total.clamp(min=1))[pattern]


def _quantile_loss(quantiles: Quantiles, truth: Tensor) -> Tensor:
    """Absolute error of the median, and the pinball loss of the other four about it."""
    median, reach, inner = quantiles
    error = truth - median.detach()
    beyond = torch.stack([-error, error])

    def pinball(edge: Tensor, tail: float) -> Tensor:
        return torch.maximum((1 - tail) * (beyond - edge), tail * (edge - beyond)).sum(0)

    return (median - truth).abs() + pinball(reach, 0.05) + pinball(reach.detach() * inner, 0.25) / 4
