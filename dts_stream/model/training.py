"""Training: one loop for both presets, bounded by time and stopped by held-out error."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
import torch

from dts_stream.config.channels import ChannelConfig
from dts_stream.errors import DtsError
from dts_stream.model.folder import PRESETS, ModelInfo, Recipe
from dts_stream.model.frame import LEAD, PAST
from dts_stream.model.guided import GuidedModel
from dts_stream.model.history import History
from dts_stream.model.imputer import Imputer, build, pick_device
from dts_stream.model.lessons import GuidedLessons
from dts_stream.model.optimiser import Optimiser
from dts_stream.model.paper import PaperLessons
from dts_stream.model.threads import cores
from dts_stream.windows.batch import Series

_WARM_UP = 30
_BATCHES_A_STEP = 2  # whatever the number of cores, so that a seed means the same everywhere


def train(
    history: Sequence[Series],
    channels: Sequence[str],
    step_ms: int,
    *,
    budget_s: float = 60.0,
    kinds: Mapping[str, ChannelConfig] | None = None,
    preset: str | Recipe = "default",
    seed: int = 0,
    max_steps: int | None = None,
    progress: Callable[[float], None] | None = None,
    device: str | None = None,
) -> Imputer:
    """Learn from `history`. `progress` is told the share of the budget that is spent."""
    began = time.monotonic()
    if not budget_s > 0:
        raise DtsError(f"the training budget is {budget_s} seconds, but must be above 0")
    recipe = preset if isinstance(preset, Recipe) else PRESETS.get(preset)
    if recipe is None:
        raise DtsError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    data = History(history, channels, kinds or {})
    info = ModelInfo(
        step_ms=step_ms,
        context=PAST + LEAD if recipe.preset == "default" else recipe.shape.length,
        columns=data.columns,
        groups=data.groups(),
        recipe=recipe,
    )

    def spent(steps: int) -> float:
        share = max((time.monotonic() - began) / budget_s, steps / (max_steps or np.inf))
        if progress:
            progress(min(share, 1.0))
        return share

    target = pick_device(device)
    with cores(target) as each:
        model, rng = build(info, seed), np.random.default_rng(seed)
        effort = min(budget_s / 20, (max_steps or np.inf) / 1000, 1.0)
        lessons = (
            GuidedLessons(model, data, rng, effort)
            if isinstance(model, GuidedModel)
            else PaperLessons(model, data, rng, effort)
        )
        lessons.begin(target)
        steps, score = _descend(lessons, spent, budget_s, each)
    if progress:
        progress(1.0)
    info = msgspec.structs.replace(
        info,
        training_steps=steps,
        validation_vs_linear=round(score, 4) if recipe.preset == "default" else None,
    )
    return Imputer(info, model)


def _descend(
    lessons: GuidedLessons | PaperLessons,
    spent: Callable[[int], float],
    budget_s: float,
    each: Callable[..., Iterator],
) -> tuple[int, float]:
    """Leave the best weights in the model; return their step and their held-out score.

    Neither the learning rate nor the steps of the exams depend on the budget, and what is examined
    is a running average of the weights. So a longer run only adds candidates to a shorter one's.
    """
    model = lessons.model
    weights: list[torch.Tensor] = list(model.parameters())
    average = [weight.detach().clone() for weight in weights]
    optimiser = Optimiser(weights, lessons.matrices(), lessons.decay)

    streams = lessons.rng.spawn(_BATCHES_A_STEP)

    def gradient(rng: np.random.Generator) -> torch.Tensor:
        parts = torch.autograd.grad(lessons.loss(rng), weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    @torch.no_grad()
    def examine(candidate: list[torch.Tensor]) -> float:
        live = copy.deepcopy([weight.data for weight in weights])
        torch._foreach_copy_(weights, candidate)
        score = lessons.examine()
        torch._foreach_copy_(weights, live)
        return score

    started = time.monotonic()
    best, best_score, best_step = copy.deepcopy(average), examine(average), 0
    reserve = 2.5 * (time.monotonic() - started) / budget_s  # for the last exam and calibration
    step, exam_at, stalled, over = 0, 100, 0, spent(0) + reserve >= 1
    while not over and stalled < lessons.patience:
        step += 1
        mean = torch.stack(list(each(gradient, streams))).mean(0)
        if (size := mean.norm()).isfinite():
            parts = (mean / size.clamp(min=1)).split([weight.numel() for weight in weights])
            shaped = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
            optimiser.step(shaped, lessons.rate * min(step / _WARM_UP, 1))
        with torch.no_grad():
            torch._foreach_lerp_(average, weights, max(1 - lessons.memory, 8 / (step + 8)))
        over = spent(step) + reserve >= 1
        if step == exam_at or over:
            exam_at += min(exam_at // 2, 600)
            score = examine(average)
            stalled += 1
            if score < best_score:
                best, best_score, best_step, stalled = copy.deepcopy(average), score, step, 0
    with torch.no_grad():
        torch._foreach_copy_(weights, best)
        lessons.finish()
    return best_step, best_score
