"""Teaching the default model: its batches, its loss, and its calibration on held-out rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dts_stream.model import diffusion, masks
from dts_stream.model.calibration import COVER, Marks, trust, widen
from dts_stream.model.cells import pick
from dts_stream.model.frame import CORE, DAY_MS, PAST, Frame
from dts_stream.model.group import Group
from dts_stream.model.guided import Chain, GuidedModel
from dts_stream.model.history import History

_BATCH_ROWS = 128  # spans times channels
_NOISED = 0.12
_RECONSTRUCTION = 0.02
_MISDATED = 0.04
_ENOUGH_DAYS, _ENOUGH_ROWS = 14, 4000


@dataclass(frozen=True)
class _Batch:
    group: Group
    frame: Frame
    truth: Tensor  # (batch, channel, CORE) as a departure from the line; 0 where not `known`
    known: Tensor
    wanted: Tensor
    pattern: Tensor  # (batch,)
    start: Tensor


class GuidedLessons:
    rate, decay, memory, patience = 4e-3, 0.05, 0.999, 8

    def __init__(
        self, model: GuidedModel, history: History, rng: np.random.Generator, effort: float
    ) -> None:
        """`effort`, up to 1, is the share of the usual closed-form work that there is time for."""
        self.model, self.history, self.rng, self.effort = model, history, rng, effort
        self.groups = model.each_group()
        days = history.steps * self.groups[0].framer.step_ms / DAY_MS
        # From 0 to 1: how much of life the history has seen.
        self.experience = min(days / _ENOUGH_DAYS, len(history.rows[False]) / _ENOUGH_ROWS, 1.0)
        self.exams: list[_Batch] = []

    def begin(self, device: torch.device) -> None:
        share = self.effort / len(self.groups) ** 0.5
        for group in self.groups:
            group.fit(self.history, self.rng, max(int(3000 * share), 100))
        self.model.to(device)
        # More spans than about one for each held-out row would only repeat them.
        spans = min(len(self.history.rows[True]) + 64, max(int(1024 * share), 96))
        self.exams = [
            self._draw(self.rng, group, min(spans, 256), held_out=True)
            for group in self.groups
            for _ in range(-(-spans // 256))
        ]

    def matrices(self) -> list[Tensor]:
        """The hidden layers' weights. Those that start near zero are outputs, or gates."""
        layers = (part for part in self.model.modules() if isinstance(part, torch.nn.Linear))
        return [layer.weight for layer in layers if layer.weight.abs().max() > 0.05]

    def loss(self, rng: np.random.Generator) -> Tensor:
        group = self.groups[rng.integers(len(self.groups))]
        batch = self._draw(rng, group, max(_BATCH_ROWS // len(group.members), 12), held_out=False)
        if rng.random() > _NOISED:
            chain, departure = self.model.run(group, batch.frame, batch.wanted)
        else:
            chain, departure = self._denoise(rng, batch)
        index, reach = chain.cells.index, chain.predictions[-1].reach
        value, truth = pick(departure, index), pick(batch.truth, index)
        cost = (value - truth).abs()
        size = chain.cells.unit
        if reach is not None:
            error = truth - value.detach()
            miss = torch.stack([-error, error]) - reach
            tail = (1 - COVER) / 2
            cost = cost + torch.maximum((1 - tail) * miss, -tail * miss).sum(0)
            size = reach.detach().sum(0)
        # Weights that depend only on the inputs leave each quantile where it is. These give each
        # pattern a like say, and keep a few wild cells from drowning the rest.
        pattern = batch.pattern[index // batch.truth[0].numel()]
        size = size + 0.05 * size.mean()
        weight = size.rsqrt()
        total = weight.new_zeros(masks.PATTERNS).index_add_(0, pattern, weight * size)
        share = torch.bincount(batch.pattern, minlength=masks.PATTERNS) / len(batch.pattern)
        loss = (cost * weight * (share / total.clamp(min=1e-9))[pattern]).sum() * 4
        for prediction in chain.predictions:
            error = (prediction.clean - batch.truth) * batch.known
            error = error / batch.frame.spread
            loss = loss + _RECONSTRUCTION * (
                diffusion.reconstruction_loss(error, self.model.recipe.fourier).log1p().mean()
            )
        return loss

    def examine(self) -> float:
        """Held-out error relative to the straight line's, as a geometric mean over patterns."""
        errors = torch.zeros(2, masks.PATTERNS)
        for marks in map(self._mark, self.exams):
            both = torch.stack([marks.value - marks.truth, marks.truth]).abs()
            errors.index_add_(1, marks.pattern, both)
        ratios = (errors[0] + 1e-6) / (errors[1] + 1e-6)
        return float(ratios[: masks.SILENCE].log().mean().exp())

    def finish(self) -> None:
        """Set how far to trust the model over the line, and how wide the intervals must be."""
        for group in self.groups:
            sheets = [self._mark(exam) for exam in self.exams if exam.group is group]
            marks = Marks(*map(torch.cat, zip(*sheets, strict=True)))
            group.trust.copy_(trust(marks, len(group.members), self.experience))
            group.widen.copy_(widen(marks))

    def _draw(self, rng: np.random.Generator, group: Group, count: int, held_out: bool) -> _Batch:
        hidden, scored, pattern = masks.cut(rng, count, len(group.members), held_out)
        # The drawn row lies amid the scored steps, as a short history has few others near it.
        amid = (scored * np.arange(CORE)).sum(1) // scored.sum(1)
        span = range(-PAST, CORE)
        values, start, usable = self.history.draw(rng, count, span, held_out, shift=-amid)
        device = group.links.device
        values = np.ascontiguousarray(values[..., group.members].transpose(0, 2, 1))
        if not held_out:
            values = masks.estrange(rng, values)
            values = masks.roughen(rng, values, 0.03 + 0.3 * (1 - self.experience))
            # Routines change, so the network must learn to check the calendar against the span.
            start += rng.integers(10_000, size=count) * (rng.random(count) < _MISDATED)
        truth, hide, use, score, patterns, first = (
            torch.from_numpy(array).to(device)
            for array in (values, hidden, usable, scored, pattern, start)
        )
        frame = group.framer(truth.masked_fill(hide, torch.nan), first)
        if not held_out:
            # Levels drift, so the network must not lean on their exact values.
            frame.level.add_(0.3 * diffusion.white(rng, frame.level))
        truth = frame.to_local(truth[..., PAST:]) - frame.core
        known = ~truth.isnan() & use[:, None, PAST:] & (frame.before[..., PAST:] >= 0)
        return _Batch(
            group, frame, truth.where(known, 0), known, known & score[:, None], patterns, first
        )

    def _denoise(self, rng: np.random.Generator, batch: _Batch) -> tuple[Chain, Tensor]:
        """The usual diffusion task, which sample paths need: the truth under random noise."""
        chain = Chain(self.model, batch.group, batch.frame, batch.wanted)
        noise = chain.guidance.noise(diffusion.white(rng, batch.truth))
        guess = chain(noise, noise.new_ones(1)).detach()
        level = noise.new_tensor(rng.uniform(0.05, 0.9, len(noise)))
        state = diffusion.add_noise(batch.truth.where(batch.known, guess), noise, level)
        return chain, chain(state, level)

    def _mark(self, exam: _Batch) -> Marks:
        chain, departure = self.model.run(exam.group, exam.frame, exam.wanted)
        index, row, channels = chain.cells.index, chain.cells.row, exam.truth.shape[1]
        columns = (
            exam.truth.take(index),
            departure.take(index),
            chain.reach.T,
            row % channels,
            chain.cells.gap_class,
            exam.pattern[row // channels],
            exam.start[row // channels] + index % CORE,
        )
        return Marks(*(column.cpu() for column in columns))
