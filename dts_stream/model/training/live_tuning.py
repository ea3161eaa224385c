"""Fitting the nowcaster to one history, once its priors and its denoiser are settled."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dts_stream.model.group import Group
from dts_stream.model.guided import GuidedModel
from dts_stream.model.live.network import Nowcast
from dts_stream.model.span import AHEAD, HISTORY
from dts_stream.model.training import calibration, live
from dts_stream.model.training.history import History
from dts_stream.model.training.live import Examples
from dts_stream.model.training.loop import Budget
from dts_stream.model.training.objective import Validation
from dts_stream.model.training.optimiser import Optimiser, hidden_matrices

_VALIDATION_SPANS, _FEWEST_SPANS = 640, 32  # the groups share the first, down to the second
_CASES_A_BATCH = 256
_SPANS_A_DRAW, _USES = 256, 4  # an example takes as long to make as to learn from so many times
_MOST_DRAWS = 64  # that are kept, of all groups
_CALIBRATED = [0, 2, 10]  # targets: now, and as many forecasts as leave it a like say
_RATE, _ADAPTER_RATE = 4e-4, 5e-3
# Held-out rows lie among the others in time, so a smaller gain on them may not outlast any drift.
CLEAR_GAIN = 0.03


class LiveTuning:
    forgetting, patience, last_validations = 0.01, 3, 1.5

    def __init__(
        self,
        model: GuidedModel,
        groups: Sequence[Group],
        history: History,
        rng: np.random.Generator,
        each: Callable[..., Iterator],
        budget: Budget,
    ) -> None:
        """Of these groups, as many as the budget leaves time to hold examples out for."""
        self.model, self.history, self.each = model, history, each
        spans = max(_VALIDATION_SPANS // len(groups), _FEWEST_SPANS)
        spans = min(len(history.rows[True]) + _FEWEST_SPANS, spans)

        def hold_out(job: tuple[Group, np.random.Generator]) -> Examples | None:
            return None if budget.overdue else self._draw(*job, spans, held_out=True)

        made = each(hold_out, list(zip(groups, rng.spawn(len(groups)), strict=True)))
        self.validation = [
            (group, own)
            for group, own in zip(groups, made, strict=True)
            if own and own.weight.any()
        ]
        # Each stream of batches has its own, so that a seed means the same on any threads.
        self._drawn: dict[np.random.Generator, list[tuple[Group, Examples]]] = {}
        self._credit: dict[np.random.Generator, int] = {}

    def optimisers(self) -> list[tuple[Optimiser, float]]:
        """Each with its rate."""
        shared = dict(self.model.nowcaster.named_parameters())
        own = dict(nn.ModuleList(group.live for group, _ in self.validation).named_parameters())
        return [
            (Optimiser(shared, hidden_matrices(shared), 0), _RATE),
            (Optimiser(own, (), 0), _ADAPTER_RATE),
        ]

    def loss(self, rng: np.random.Generator) -> Tensor:
        drawn = self._drawn.setdefault(rng, [])
        if self._credit.get(rng, 0) <= 0:
            group, _ = self.validation[rng.integers(len(self.validation))]
            drawn.append((group, self._draw(group, rng, _SPANS_A_DRAW, held_out=False)))
            self._credit[rng] = _USES * len(drawn[-1][1].unit)
            del drawn[:-_MOST_DRAWS]
        self._credit[rng] -= _CASES_A_BATCH
        group, examples = drawn[rng.integers(len(drawn))]
        rows = torch.from_numpy(rng.permutation(len(examples.unit))[:_CASES_A_BATCH])
        batch = examples.take(rows.to(examples.unit.device))
        return live.loss(self._run(group, batch), batch.truth, batch.weight)

    @torch.no_grad()
    def validate(self) -> float:
        return sum(
            float(live.loss(self._run(group, own), own.truth, own.weight))
            for group, own in self.validation
        )

    @torch.no_grad()
    def calibrate(self) -> None:
        self.model.nowcaster.round()
        for group, examples in self.validation:
            median, reach = self._run(group, examples)
            case, place = examples.weight[:, _CALIBRATED].nonzero().T
            target = case.new_tensor(_CALIBRATED)[place]
            sizes = examples.truth[case, target], median[case, target], reach[:, case, target].T
            ahead, channels = target.clamp(max=1), len(group.members)
            columns = *sizes, examples.channel[case], ahead, ahead, examples.step[case]
            cells = Validation(*(column.cpu() for column in columns))
            group.live.shrinkage.copy_(calibration.shrinkage(cells, channels)[:, :2])
            group.live.conformal.copy_(calibration.conformal_scale(cells, channels)[:, :2])

    def _run(self, group: Group, examples: Examples) -> Nowcast:
        return self.model.nowcaster(examples.evidence, group.live(examples.waves, examples.channel))

    def _draw(self, group: Group, rng: np.random.Generator, count: int, held_out: bool) -> Examples:
        span, device = range(1 - HISTORY, 1 + AHEAD), group.channels.device
        values, start, usable = self.history.draw(rng, count, span, held_out, group.members)
        arrays = np.ascontiguousarray(values.transpose(0, 2, 1)), start, usable[:, HISTORY - 1 :]
        truth, first, scored = (torch.from_numpy(array).to(device) for array in arrays)
        generator = torch.Generator(device).manual_seed(int(rng.integers(1 << 62)))
        return live.examples(self.model.denoiser.volatility, group, truth, first, generator, scored)
