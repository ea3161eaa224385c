"""From a history to a model."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from dts_stream.config.channels import ChannelConfig
from dts_stream.config.model import BUDGET_S
from dts_stream.errors import DtsError
from dts_stream.model.devices import cores, pick_device, seeded
from dts_stream.model.folder import BASE, PAPER, ModelInfo, Recipe
from dts_stream.model.guided import GuidedModel
from dts_stream.model.imputer import Imputer
from dts_stream.model.paper import PaperModel
from dts_stream.model.training.fine_tuning import FineTuning
from dts_stream.model.training.history import MIN_ROWS, History
from dts_stream.model.training.live_tuning import CLEAR_GAIN, LiveTuning
from dts_stream.model.training.loop import Budget, descend
from dts_stream.model.training.paper import PaperTraining
from dts_stream.windows.batch import Series

log = logging.getLogger(__name__)

_LIVE_SHARE = 0.2  # of a budget, kept for the nowcaster
_WEAK = 0.97  # of the line's held-out error: a smaller gain is within the noise of measuring it


def train(
    history: Sequence[Series],
    channels: Sequence[str],
    step_ms: int,
    *,
    budget_s: float = BUDGET_S,
    kinds: Mapping[str, ChannelConfig] | None = None,
    preset: str | Recipe = "default",
    base: str | Path = BASE,
    seed: int = 0,
    max_steps: int | None = None,
    progress: Callable[[float], None] | None = None,
    device: str | None = None,
) -> Imputer:
    """Learn from `history`. `progress` is told the share of the budget that is spent.

    The default preset starts from the network in the folder `base`. With no budget it takes no
    gradient step, and fits all that has a closed form. Any other budget bounds that fit too.
    """
    budget, target = Budget(budget_s, max_steps, progress), pick_device(device)
    paper = {"default": None, "paper": PAPER}.get(preset) if isinstance(preset, str) else preset
    if paper is None and preset != "default":
        raise DtsError(f"there is no preset {preset!r}; choose from default, paper")
    if not (budget_s > 0 if paper else budget_s >= 0):
        least = "above 0 for the paper preset, which is not pretrained" if paper else "0 or more"
        raise DtsError(f"the training budget is {budget_s} seconds, but must be {least}")
    start = None if paper else Imputer.load(base, device=device)
    rows = sum(int((~np.isnan(series.values)).any(axis=1).sum()) for series in history)
    if start and 0 < rows < MIN_ROWS:
        log.warning("%d rows are too few to learn from, so the model is the pretrained one", rows)
        return start.bound(channels, step_ms, kinds)
    data = History(history, channels, kinds or {}, step_ms)
    if start:
        return _from_base(data, start, budget, seed, target)
    return _from_scratch(data, paper or PAPER, budget, seed, target)


def _from_base(
    data: History, base: Imputer, budget: Budget, seed: int, device: torch.device
) -> Imputer:
    if not isinstance(base.model, GuidedModel):
        raise DtsError("the base is a model of the paper preset, which cannot be fine-tuned")
    info, rng = _info(data, base.info.recipe, base.info.context), np.random.default_rng(seed)
    with cores(device) as each:
        model = GuidedModel(info, copy.deepcopy(base.model.networks)).requires_grad_()
        tuning = FineTuning(model, data, rng, device, each, budget)
        steps = descend(tuning, rng, budget, each, _LIVE_SHARE * budget.seconds)
        score = round(tuning.calibrate(), 4)
        rng = np.random.default_rng([seed, 1])  # the same, however long the denoiser took
        live = LiveTuning(model, tuning.groups, data, rng, each, budget)
        if live.validation:
            descend(live, rng, budget.rest(), each, least_gain=CLEAR_GAIN)
            live.calibrate()
    fitted, channels = sum(len(group.members) for group in tuning.groups), len(data.columns)
    if tuning.calibrated < channels:
        log.warning(
            "the model is weak: of %d channels, the budget of %g s was enough to fit %d and to "
            "calibrate %d; give a larger --budget, or 0 to fit them all however long it takes",
            *(channels, budget.seconds, fitted, tuning.calibrated),
        )
    elif budget.cut_short:
        log.warning(
            "the budget of %g s left time for %d steps of fine-tuning, so the model is hardly "
            "better than with --budget 0",
            *(budget.seconds, budget.steps_taken),
        )
    if score > _WEAK:
        log.warning("on held-out rows the model has %.2f of a straight line's error", score)
    return Imputer(replace(info, training_steps=steps, validation_vs_linear=score), model)


def _from_scratch(
    data: History, recipe: Recipe, budget: Budget, seed: int, device: torch.device
) -> Imputer:
    info, rng = _info(data, recipe, recipe.shape.length), np.random.default_rng(seed)
    with cores(device) as each, seeded(seed):
        model = PaperModel(info)
        steps = descend(PaperTraining(model, data, rng, device), rng, budget, each)
    if not steps:
        raise DtsError("the budget ended before the model had learned anything; give a larger one")
    return Imputer(replace(info, training_steps=steps), model)


def _info(data: History, recipe: Recipe, context: int) -> ModelInfo:
    return ModelInfo(
        step_ms=data.step_ms,
        context=context,
        columns=data.columns,
        groups=data.groups(),
        recipe=recipe,
    )
