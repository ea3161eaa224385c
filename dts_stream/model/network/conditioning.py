"""What the denoiser is conditioned on: what a span and its prior give in closed form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dts_stream.model.frame import Frame
from dts_stream.model.prior.prior import Prior
from dts_stream.model.prior.ties import find_ties
from dts_stream.model.products import transform
from dts_stream.model.sampling.guidance import PriorGuidance
from dts_stream.model.span import LIVE, PAST
from dts_stream.model.tensors import squash

COVARIATES = 4
TRAITS = 38
_ENOUGH_ROWS = 4096  # the longest history in pretraining: a longer one counts as this
_ALONE = 0.05  # a squared correlation so small makes a channel no neighbour


@dataclass(frozen=True)
class Conditioning:
    """Tensors are (batch, channel, CORE) in the frame's units, unless said."""

    frame: Frame
    mean: Tensor  # the prior's, given the measurements
    deviation: Tensor  # the prior's, likewise
    left_out: Tensor  # (batch, channel, LIVE) its error on each measurement, given the others
    # (COVARIATES, ...) signals that a channel may follow: its seasonal lag, the history's profile,
    # and what the other channels imply by their quick and by their slow changes.
    covariates: Tensor
    climate: Tensor  # the history's level at this time of the week; the line, with no history
    correlation: Tensor  # (batch, channel, other) within the span
    neighbours: Tensor  # (batch, channel, other) weights by the strength of ties, summing below 1
    traits: Tensor  # (batch, channel, TRAITS)


@torch.no_grad()
def condition(
    frame: Frame, prior: Prior, guidance: PriorGuidance, forecast: Tensor, mean: Tensor
) -> Conditioning:
    """`forecast` is the prior's mean given the past, and `mean` that given the core too."""
    batch, channels, _ = mean.shape
    known = torch.cat([frame.line[..., :PAST], mean], -1)
    paced = known / frame.volatility
    ties = find_ties(paced[..., : PAST + LIVE], frame.observed[..., : PAST + LIVE])
    implied = ties.slopes @ paced[..., PAST:].contiguous() * frame.volatility
    profile, anchored = prior.usual(frame.start + PAST), prior.each(prior.anchored, batch)
    covariates = torch.stack([transform(known, prior.lag), profile, *implied])
    strength = ties.correlation.square().maximum(prior.each(prior.correlation, batch).square())
    strength.diagonal(dim1=1, dim2=2).zero_()
    left_out = guidance.left_out_error(mean - forecast)

    def shared(values: Tensor) -> Tensor:
        return values[:, None].expand(batch, channels)

    typical, rows = prior.each(prior.typical, batch)[..., 0], prior.each(prior.rows, batch)
    traits = [
        *_shape(frame, mean),
        *_agreement(frame, mean, covariates),
        *_prior_skill(frame, mean, left_out),
        *(ties.unexplained.log() / 3),
        shared(ties.rows[0].log() / 2 - 2),
        shared(mean.new_full((batch,), channels).log() / 2),
        shared((rows.clamp(max=_ENOUGH_ROWS) / 32).log1p() / 2 - 1),
        squash((frame.volatility[..., 0] / (typical + 1e-12)).log()) * (typical > 0),
        squash(frame.centre * anchored)[..., 0],
        squash(frame.centre * anchored / (4 * frame.spread))[..., 0],
        anchored[..., 0],
    ]
    return Conditioning(
        frame=frame,
        mean=mean,
        deviation=guidance.deviation(),
        left_out=left_out,
        covariates=covariates,
        climate=frame.core.lerp(frame.centre + profile, anchored),
        correlation=ties.correlation,
        neighbours=strength / (strength.sum(2, keepdim=True) + _ALONE),
        traits=torch.stack(traits, -1),
    )


def _shape(frame: Frame, mean: Tensor) -> list[Tensor]:
    """How smooth, bursty, lopsided and complete each channel is."""
    line, volatility = frame.line[..., : PAST + LIVE], frame.volatility[..., 0]
    sizes = [(mean[..., lag:LIVE] - mean[..., : LIVE - lag]).abs_().mean(-1) for lag in (1, 3, 12)]
    logs = (torch.stack(sizes) / volatility + 1e-3).log_()
    changes = line.diff().div_(frame.volatility)
    low, high = line.amin(-1), line.amax(-1)
    extent = high - low + volatility
    return [
        logs[0] / 2,
        *(logs.diff(dim=0) - 0.5),
        (changes.square().mean(-1) + 0.1).log() / 2,
        squash((changes * changes.abs()).mean(-1)),
        (changes.abs() * 100).clamp_(max=1).mean(-1) * 2 - 1,  # the share of steps that move
        (extent / volatility).log() / 2 - 1.5,
        (frame.spread[..., 0] / volatility).log() / 2 - 0.5,
        (2 * line.mean(-1) - low - high) / extent,
        frame.seen[..., :LIVE].mean(-1) * 2 - 1,
        frame.observed[..., :PAST].view(torch.uint8).float().mean(-1) * 2 - 1,
    ]


def _agreement(frame: Frame, mean: Tensor, covariates: Tensor) -> list[Tensor]:
    """The cosine between each covariate's measured changes and the channel's, and their sizes."""
    signals = torch.cat([mean[None], covariates])[..., :LIVE] / frame.volatility
    seen, traits = frame.seen[..., :LIVE], []
    for lag in (1, 6):
        changes = (signals[..., lag:] - signals[..., :-lag]).mul_(
            seen[..., lag:] * seen[..., :-lag]
        )
        norms = torch.linalg.vector_norm(changes, dim=-1) + 1e-3
        size, others = norms[0], norms[1:]
        traits += [*((changes[0] * changes[1:]).sum(-1) / size / others)]
        traits += [*((size - others) / (size + others))]
    return traits


def _prior_skill(frame: Frame, mean: Tensor, left_out: Tensor) -> list[Tensor]:
    """How the prior does against the line, on measurements that each fills from those around."""
    seen, live = frame.seen[..., 1 : LIVE - 1] * frame.seen[..., 2:LIVE], mean[..., :LIVE]
    errors = torch.stack([left_out[..., 1:-1], live.diff(n=2) / -2]).mul_(seen / frame.volatility)
    ours, line = errors.abs().sum(-1) + 0.1
    bend = errors[1] - errors[0]
    norms = torch.linalg.vector_norm(bend, dim=-1) * torch.linalg.vector_norm(errors[1], dim=-1)
    return [squash((ours / line).log() * 2), (bend * errors[1]).sum(-1) / (norms + 1e-3)]
