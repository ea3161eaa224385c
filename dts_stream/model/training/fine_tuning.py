"""Fitting the default model to one history: its priors, its batches and its calibration."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor, nn

from dts_stream.model.group import Group
from dts_stream.model.guided import GuidedModel
from dts_stream.model.prior import statistics
from dts_stream.model.prior.prior import Prior
from dts_stream.model.span import CORE, PAST
from dts_stream.model.training import augment, calibration, masks, objective
from dts_stream.model.training.history import History
from dts_stream.model.training.loop import Budget
from dts_stream.model.training.objective import Batch, Validation
from dts_stream.model.training.optimiser import Optimiser, hidden_matrices

_BATCH_ROWS = 128  # spans times channels: in a given time, twice or half as many learn no more
_NOISY_BATCHES = 0.15  # enough to keep the samples true
_MISDATED = 0.04
# The groups share these, down to a floor each, so that a wide table takes little longer.
_FITTED_ROWS, _FEWEST_FITTED = 12_000, 1000
_VALIDATION_SPANS, _FEWEST_SPANS = 640, 32
_SPANS_A_BATCH = 160  # of validation: enough batches for several cores
_MOST_VALIDATED = 12  # batches, while training goes on
_AT_ONCE = 4  # batches of calibration between two looks at the clock
# A higher rate undoes the pretraining. The adapters start from nothing, so they learn faster.
_RATE, _ADAPTER_RATE = 6e-4, 2e-2


class FineTuning:
    forgetting, patience = 0.01, 3

    def __init__(
        self,
        model: GuidedModel,
        history: History,
        rng: np.random.Generator,
        device: torch.device,
        each: Callable[..., Iterator],
        budget: Budget,
    ) -> None:
        """Fits each group's prior in closed form. `each` is a `map` over the cores.

        Those that the budget leaves no time for stay as in the pretrained model.
        """
        self.model, self.history, self.device, self.each = model, history, device, each
        self.budget, every = budget, model.each_group()
        rows = max(_FITTED_ROWS // len(every), _FEWEST_FITTED)

        def fit(group: Group) -> bool:
            if budget.overdue and group is not every[0]:
                return False
            fitted = statistics.fit(*history.record(group.members), history.step_ms, rows)
            group.prior = Prior([fitted])
            group.keep(history.variograms(group.members))
            group.to(device).prior.prepare()
            return True

        self.groups = list(compress(every, list(each(fit, every))))
        blank: dict[int, Prior] = {}  # one of each size, since preparing is half of a fit's time
        for group in (group for group in every if group not in self.groups):
            group.prior = blank.setdefault(len(group.members), group.to(device).prior)
        for prior in blank.values():
            prior.prepare()
        # More spans than about one for each held-out row would only repeat them.
        spans = max(_VALIDATION_SPANS // len(self.groups), _FEWEST_SPANS)
        spans = min(len(history.rows[True]) + _FEWEST_SPANS, spans)
        count = -(-spans // _SPANS_A_BATCH)
        self.validation = [
            self._draw(rng, group, spans // count, held_out=True)
            for group in self.groups
            for _ in range(count)
        ]
        self.calibrated = 0  # channels
        self.last_validations = max(1.6 * len(self.validation) / _MOST_VALIDATED, 1.2)

    def optimisers(self) -> list[tuple[Optimiser, float]]:
        """Each with its rate."""
        shared = dict(self.model.denoiser.named_parameters())
        own = dict(nn.ModuleList(group.adapter for group in self.groups).named_parameters())
        return [
            (Optimiser(shared, hidden_matrices(shared), 0), _RATE),
            (Optimiser(own, (), 0), _ADAPTER_RATE),
        ]

    def loss(self, rng: np.random.Generator) -> Tensor:
        group = self.groups[rng.integers(len(self.groups))]
        batch = self._draw(rng, group, max(_BATCH_ROWS // len(group.members), 12), held_out=False)
        noisy = rng.random() < _NOISY_BATCHES
        return objective.loss(self.model.denoiser, batch, self._generator(rng), noisy)

    def validate(self) -> float:
        """Held-out error relative to the straight line's."""
        return Validation.joined(self._run(self.validation[:_MOST_VALIDATED])).versus_line()

    def calibrate(self) -> float:
        """The first group, and as many more as there is time for. Returns what `validate` would."""
        count = len(self.validation) // len(self.groups)
        at_once, results = -(-_AT_ONCE // count) * count, list[Validation]()
        for first in range(0, len(self.validation), at_once):
            if first and self.budget.overdue:
                break
            results += self._run(self.validation[first : first + at_once])
        for first, group in zip(range(0, len(results), count), self.groups, strict=False):
            cells = Validation.joined(results[first : first + count])
            group.shrinkage.copy_(calibration.shrinkage(cells, len(group.members)))
            group.conformal.copy_(calibration.conformal_scale(cells, len(group.members)))
            self.calibrated += len(group.members)
        return Validation.joined(results[:_MOST_VALIDATED]).versus_line()

    def _run(self, batches: list[Batch]) -> list[Validation]:
        return list(self.each(partial(Validation.of, self.model.denoiser), batches))

    def _generator(self, rng: np.random.Generator) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(int(rng.integers(1 << 62)))

    def _draw(self, rng: np.random.Generator, group: Group, count: int, held_out: bool) -> Batch:
        gaps = masks.cut(self._generator(rng), count, len(group.members), held_out)
        # The drawn row lies amid the scored steps, as a short history has few others near it.
        scored = gaps.scored.cpu().numpy()
        amid = (scored * np.arange(CORE)).sum(1) // scored.sum(1)
        span, members = range(-PAST, CORE), group.members
        values, start, usable = self.history.draw(rng, count, span, held_out, members, shift=-amid)
        values = np.ascontiguousarray(values.transpose(0, 2, 1))
        if not held_out:
            values = augment.swap_channels(rng, values)
            values = augment.add_noise(rng, values, 0.03 + 0.3 * (1 - self.history.experience))
            # Routines change, so the network must go on checking the profile against the span.
            start += rng.integers(10_000, size=count) * (rng.random(count) < _MISDATED)
        truth, first, own = (torch.from_numpy(a).to(self.device) for a in (values, start, usable))
        return Batch.of(group, truth, first, own[:, PAST:], gaps)
