"""Pretraining the nowcaster. Its evidence has no weights of its own, so examples are made once."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.devices import cores
from dts_stream.model.folder import Shape
from dts_stream.model.group import Group
from dts_stream.model.guided import GuidedModel
from dts_stream.model.live.evidence import Evidence
from dts_stream.model.live.network import WIDTH, Nowcaster
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.pretraining import tasks
from dts_stream.model.pretraining.feed import CHANNELS
from dts_stream.model.pretraining.tasks import Table
from dts_stream.model.prior.prior import Prior
from dts_stream.model.span import SHORT_CORE
from dts_stream.model.training import live
from dts_stream.model.training.optimiser import Optimiser, gradient_of, hidden_matrices

_SPANS_A_TASK = 240  # making its examples then takes a little longer than fitting its prior
_DRAWING, _MOST_TASKS = 0.4, 8000  # a share of the time; so many tasks take 4 GB
_BATCH, _RATE, _DECAY, _WARM_UP = 2048, 3e-3, 0.1, 50
_COOLING = 0.7  # the last share of the time, over which the rate falls to nothing


def draw_examples(
    rng: np.random.Generator, corpus: Sequence[Table], volatility: Volatility
) -> list[Tensor]:
    """The evidence, truth and weights of one task, in half precision."""
    channels = int(rng.choice(CHANNELS))
    task = tasks.draw(rng, corpus, channels)
    group = Group(Shape(), range(channels), Prior([task.prior]))
    group.prior.prepare(SHORT_CORE)
    first = torch.from_numpy(rng.integers(task.rows - live.LENGTH + 1, size=_SPANS_A_TASK))
    spans = torch.from_numpy(task.values).unfold(-1, live.LENGTH, 1).transpose(0, 1)[first]
    generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
    made = live.examples(volatility, group, spans.contiguous(), task.start + first, generator)
    size = made.unit[:, 1:2]  # in units of which half precision has range enough
    sizes = made.anchors / size, made.unit / size, made.truth / size, made.weight * size
    return [field.nan_to_num().clamp(-1e4, 1e4).half() for field in (*made[:2], *sizes)]


def fit(
    nowcaster: Nowcaster,
    examples: Sequence[Tensor],
    seconds: float,
    rng: np.random.Generator,
    each: Callable[..., Iterator],
) -> int:
    """Descend on what `draw_examples` gave, end to end. Returns the number of steps."""
    weights: dict[str, Tensor] = dict(nowcaster.named_parameters())
    # Half of each batch is upside down, which doubles the examples. The network is told which, so
    # that it still learns that most sensors leap up rather than down.
    weights["mirror"] = torch.zeros(WIDTH, requires_grad=True)
    optimiser = Optimiser(weights, hidden_matrices(weights), _DECAY)
    # Where the processor has such numbers, they more than halve a step's time.
    quick = hasattr(torch.cpu, "get_capabilities") and bool(
        torch.cpu.get_capabilities().get("avx512_bf16")
    )

    def gradient(job: tuple[np.ndarray, bool]) -> Tensor:
        index, context = torch.from_numpy(job[0]), weights["mirror"] if job[1] else None
        *fields, truth, weight = (field.index_select(0, index).float() for field in examples)
        evidence = Evidence(*fields)
        if context is not None:
            evidence, truth = evidence.mirrored(), -truth
            context = context.bfloat16() if quick else context
        with torch.autocast("cpu", enabled=quick):
            made = nowcaster(evidence, context)
        return gradient_of(live.loss(made, truth, weight), optimiser.weights)

    began, step = time.monotonic(), 0
    while (left := 1 - (time.monotonic() - began) / seconds) > 0:
        step += 1
        batches = [(rng.integers(len(examples[0]), size=_BATCH // 2), way) for way in (False, True)]
        mean = torch.stack(list(each(gradient, batches))).mean(0)
        with torch.autocast("cpu", enabled=quick):
            optimiser.step(mean, _RATE * min(step / _WARM_UP, left / _COOLING, 1), 1)
    return step


def pretrain_nowcaster(
    model: GuidedModel, corpus: Sequence[Table], seconds: float, rng: np.random.Generator
) -> None:
    """On the CPU, after the denoiser, whose sizes of innovations it reads."""
    began, volatility = time.monotonic(), copy.deepcopy(model.denoiser.volatility).cpu()
    device, drawn = next(model.parameters()).device, list[list[Tensor]]()
    with cores("cpu") as each:
        while not drawn or (
            time.monotonic() - began < _DRAWING * seconds and len(drawn) < _MOST_TASKS
        ):
            drawn += each(lambda own: draw_examples(own, corpus, volatility), rng.spawn(2))
        examples = [torch.cat(field) for field in zip(*drawn, strict=True)]
        drawn.clear()
        fit(model.nowcaster.cpu(), examples, (1 - _DRAWING) * seconds, rng, each)
    model.to(device).nowcaster.round()
