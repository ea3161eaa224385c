"""The prior, with the learned sizes of its innovations, given a span's measurements."""

from typing import NamedTuple

from torch import Tensor

from dts_stream.model.frame import Frame
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.prior.prior import Prior
from dts_stream.model.sampling.guidance import PriorGuidance
from dts_stream.model.span import AHEAD


class Posterior(NamedTuple):
    """Tensors are (batch, channel, time) over the core."""

    guidance: PriorGuidance
    forecast: Tensor  # the prior's mean given the past
    mean: Tensor  # that given the core too
    settled: Tensor  # the cells that are not solved for


def posterior(
    frame: Frame, prior: Prior, volatility: Volatility, identity: Tensor, most: int | None = None
) -> Posterior:
    """`identity` is as in `Volatility`, and `most` as in `PriorGuidance`."""
    past, steps = frame.past, frame.core.shape[-1]
    forecast = prior.forecast(frame.line[..., :past], steps)
    sigma = volatility(prior.innovations((frame.core - forecast)[..., :-AHEAD]), frame, identity)
    # Nobody asks about the steps before a series began, so they stay on the line, unsolved.
    unborn = frame.before[..., past:].amax(1, keepdim=True) < 0
    settled = frame.observed[..., past:] | unborn
    guidance = PriorGuidance(prior.operators(steps), sigma, settled[..., :-AHEAD], most)
    return Posterior(guidance, forecast, forecast + guidance.guide(forecast, frame.core), settled)
