"""Gradient descent for both presets, bounded by time and stopped by held-out error."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.training.optimiser import Optimiser, gradient_of

_WARM_UP = 15
_TO_FINISH = 0.02  # of a budget: for the work in hand, and signing the model
_BATCHES_A_STEP = 2  # whatever the number of cores, so that a seed means the same everywhere
_FIRST_VALIDATION, _LONGEST_WAIT = 60, 600  # steps


class Objective(Protocol):
    forgetting: float  # of the weights' running average, at each step
    last_validations: float  # the time that must be left over at the end, in validations
    patience: int  # validations with no gain, after which to stop

    def optimisers(self) -> list[tuple[Optimiser, float]]: ...

    def loss(self, rng: np.random.Generator) -> Tensor: ...

    def validate(self) -> float: ...


class Budget:
    """Seconds from now, and perhaps a number of steps. `progress` is told the share spent."""

    def __init__(
        self, seconds: float, steps: int | None, progress: Callable[[float], None] | None
    ) -> None:
        self.seconds, self.steps, self.progress = seconds, steps or math.inf, progress
        self.began, self.steps_taken = time.monotonic(), 0

    @property
    def overdue(self) -> bool:
        """Whether even the closed-form work must stop. With no seconds at all, it never must."""
        return 0 < self.seconds * (1 - _TO_FINISH) < time.monotonic() - self.began

    @property
    def cut_short(self) -> bool:
        """Whether the time ran out before a first look at what the steps had learned."""
        return self.seconds > 0 and self.steps_taken < min(_FIRST_VALIDATION, self.steps)

    def rest(self) -> "Budget":
        """The time that is left, and as many steps again, with no word of progress."""
        rest = copy.copy(self)
        rest.progress = None
        return rest

    def spent(self, step: int, reserve_s: float = 0) -> bool:
        taken = time.monotonic() - self.began + reserve_s
        share = max(taken / self.seconds, step / self.steps) if self.seconds else 1
        if self.progress:
            self.progress(min(share, 1))
        return share >= 1


def descend(
    objective: Objective,
    rng: np.random.Generator,
    budget: Budget,
    each: Callable[..., Iterator],
    leave_s: float = 0,
    least_gain: float = 0,
) -> int:
    """Leave in the model the weights that did best on held-out rows, and return their step.

    The weights at the start are a candidate, so the result is never worse there. Neither the rate
    nor the steps of validation depend on the budget, so a longer run only adds candidates.
    `leave_s` of the budget is left for later work. A candidate must beat the start by the share
    `least_gain`.
    """
    if budget.spent(0, leave_s) or budget.overdue:
        return 0
    optimisers = objective.optimisers()
    weights = [weight for optimiser, _ in optimisers for weight in optimiser.weights]
    average = [weight for optimiser, _ in optimisers for weight in optimiser.average]
    streams = rng.spawn(_BATCHES_A_STEP)

    def gradient(stream: np.random.Generator) -> Tensor:
        return gradient_of(objective.loss(stream), weights)

    @torch.no_grad()
    def validate() -> float:
        live = _copy(weights)
        torch._foreach_copy_(weights, average)
        score = objective.validate()
        torch._foreach_copy_(weights, live)
        return score

    began = time.monotonic()
    best, best_score, best_step = _copy(average), (1 - least_gain) * validate(), 0
    reserve = leave_s + (1.2 + objective.last_validations) * (time.monotonic() - began)
    step, due, stalled, over = 0, _FIRST_VALIDATION, 0, budget.spent(0, reserve)
    while not over and stalled < objective.patience:
        budget.steps_taken = step = step + 1
        mean = torch.stack(list(each(gradient, streams))).mean(0)
        parts = mean.split([optimiser.size for optimiser, _ in optimisers])
        for (optimiser, rate), own in zip(optimisers, parts, strict=True):
            forgetting = max(objective.forgetting, 8 / (step + 8))
            optimiser.step(own, rate * min(step / _WARM_UP, 1), forgetting)
        over = budget.spent(step, reserve)
        if step == due or over:
            due += min(due * 3 // 2, _LONGEST_WAIT)
            score, stalled = validate(), stalled + 1
            if score < best_score:
                best, best_score, best_step, stalled = _copy(average), score, step, 0
    with torch.no_grad():
        torch._foreach_copy_(weights, best)
    return best_step


def _copy(weights: list[Tensor]) -> list[Tensor]:
    return [weight.detach().clone() for weight in weights]
