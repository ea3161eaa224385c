"""The pretraining loop. It is bounded by time, and goes on from its checkpoint."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from dts_stream.errors import DtsError
from dts_stream.model.devices import cores, seeded
from dts_stream.model.folder import ModelInfo, Recipe, Shape
from dts_stream.model.group import MOST_CHANNELS
from dts_stream.model.guided import GuidedModel
from dts_stream.model.imputer import Imputer
from dts_stream.model.network.denoiser import Denoiser
from dts_stream.model.pretraining import tasks
from dts_stream.model.pretraining.feed import Bundle, Feed
from dts_stream.model.pretraining.nowcaster import pretrain_nowcaster
from dts_stream.model.pretraining.tasks import Table
from dts_stream.model.span import LEAD, PAST
from dts_stream.model.training import objective
from dts_stream.model.training.objective import Batch, Validation
from dts_stream.model.training.optimiser import Optimiser, gradient_of, hidden_matrices

log = logging.getLogger(__name__)


class _Pace(NamedTuple):
    batches: int  # in a step, side by side on a CPU's cores
    tasks: int  # in a batch
    rate: float  # a larger batch bears a higher one
    noisy: float  # the share of batches that also learn at random noise levels


_PACES = {"cpu": _Pace(2, 4, 2.5e-3, 0.3), "cuda": _Pace(1, 64, 5e-3, 0.5)}
_ROWS_A_TASK = 128  # spans times channels, in one batch
_DECAY, _WARM_UP, _FORGETTING = 0.02, 100, 0.005
_COOLING = 0.6  # the last share of the time, over which the rate falls to nothing
_SAVE_S = 60.0
_NOWCASTER, _LONGEST_NOWCASTER_S = 0.25, 1200.0  # its time, as a share of the denoiser's
_HISTORIES = {"no history": 0, "256 rows": 256, "all rows": 1 << 30}
_VALIDATION_ROWS = 1024


def pretrain(
    corpus: list[Table],
    held_out: Sequence[Table],
    checkpoint: Path,
    budget_s: float,
    device: torch.device,
    seed: int = 0,
    stop_s: float = np.inf,
) -> Imputer:
    """Train until `budget_s` is spent, over this call and earlier ones, or for `stop_s` now.

    That is the denoiser's time. The nowcaster is then trained anew, and has no checkpoint.
    """
    shape, pace = Shape(), _PACES[device.type]
    info = ModelInfo(step_ms=0, context=PAST + LEAD, columns=(), groups=(), recipe=Recipe())
    with seeded(seed):
        denoiser, average = Denoiser(shape).to(device), GuidedModel(info).to(device)
    weights = dict(denoiser.named_parameters())
    optimiser = Optimiser(weights, hidden_matrices(weights), _DECAY)
    step, spent = _restore(optimiser, checkpoint) if checkpoint.exists() else (0, 0.0)
    for weight, averaged in zip(average.denoiser.parameters(), optimiser.average, strict=True):
        weight.data = averaged

    def gradient(job: tuple[Bundle, int, bool]) -> tuple[Tensor, Tensor]:
        bundle, number, noisy = job
        generator = torch.Generator(device).manual_seed(number)
        batch = bundle.batch(generator, _ROWS_A_TASK)
        loss = objective.loss(denoiser, batch, generator, noisy)
        return gradient_of(loss, optimiser.weights), loss.detach()

    feed = Feed(corpus, shape, device, pace.tasks, [seed, step])
    with closing(feed), cores(device) as each:
        checks = {name: _checks(held_out, rows, shape, device) for name, rows in _HISTORIES.items()}
        began, until = time.monotonic() - spent, min(budget_s, spent + stop_s)
        while spent < until:
            losses, save_at = list[Tensor](), min(spent + _SAVE_S, until)
            while spent < save_at:
                step += 1
                jobs = [
                    (feed.bundle(), int(feed.rng.integers(1 << 62)), feed.rng.random() < pace.noisy)
                    for _ in range(pace.batches)
                ]
                gradients, found = zip(*each(gradient, jobs), strict=True)
                share = min(step / _WARM_UP, 1, (1 - spent / budget_s) / _COOLING)
                forgetting = max(_FORGETTING, 8 / (step + 8))
                optimiser.step(torch.stack(gradients).mean(0), pace.rate * share, forgetting)
                losses += found
                spent = time.monotonic() - began
            _save(optimiser, checkpoint, step, spent)
            scores = (f"{name} {_score(average, some)}" for name, some in checks.items() if some)
            figures = "; ".join([f"loss {torch.stack(losses).nanmedian():.3f}", *scores])
            log.info("step %d, %.0f s: %s", step, spent, figures)
    pretrain_nowcaster(average, corpus, min(_NOWCASTER * spent, _LONGEST_NOWCASTER_S), feed.rng)
    return Imputer(msgspec.structs.replace(info, training_steps=step), average)


def _checks(
    tables: Sequence[Table], history: int, shape: Shape, device: torch.device
) -> list[Batch]:
    """The same batch from each held-out table, whatever the seed."""
    rng, generator = np.random.default_rng(0), torch.Generator(device).manual_seed(0)
    narrow = (table._replace(values=table.values[:, :MOST_CHANNELS]) for table in tables)
    bundles = (Bundle([tasks.split(rng, table, history, False)], shape, device) for table in narrow)
    return [bundle.batch(generator, _VALIDATION_ROWS, validation=True) for bundle in bundles]


def _score(model: GuidedModel, batches: list[Batch]) -> str:
    results = [Validation.of(model.denoiser, batch) for batch in batches]
    error = np.exp(np.mean([np.log(result.versus_line()) for result in results]))
    cover = np.mean([(result.needs() <= 1).float().mean() for result in results])
    return f"{error:.3f} of the line's error, cover {cover:.3f}"


def _save(optimiser: Optimiser, path: Path, step: int, spent: float) -> None:
    """Written aside and moved in, so that a kill leaves the last checkpoint whole."""
    scratch, progress = path.with_name(f"{path.name}.partial"), json.dumps([step, spent])
    safetensors.torch.save_file(optimiser.state(), scratch, {"progress": progress})
    scratch.replace(path)


def _restore(optimiser: Optimiser, path: Path) -> tuple[int, float]:
    try:
        with safetensors.safe_open(path, "pt") as saved:
            for name, tensor in optimiser.state().items():
                tensor.copy_(saved.get_tensor(name).view_as(tensor))
            step, spent = json.loads(saved.metadata()["progress"])
    except (safetensors.SafetensorError, RuntimeError, KeyError, TypeError) as error:
        raise DtsError(
            f"{path} is no checkpoint of this version ({error}); name another path"
        ) from None
    log.info("going on from step %d, after %.0f s", step, spent)
    return step, spent
