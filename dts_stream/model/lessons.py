"""Teaching the default model: its batches, its loss, and its calibration on held-out rows."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dts_stream.model import diffusion, masks
from dts_stream.model.cells import CLASSES
from dts_stream.model.frame import CORE, PAST, SPAN, Frame
from dts_stream.model.group import Group
from dts_stream.model.guided import Chain, GuidedModel
from dts_stream.model.history import History

COVER = 0.9
_BATCH_ROWS = 192  # spans times channels
_NOISED_EVERY = 6
_RECONSTRUCTION = 0.02
_BETA = 0.5


@dataclass(frozen=True)
class _Batch:
    group: Group
    frame: Frame
    truth: Tensor  # (batch, channel, CORE) as a departure from the line; 0 where not `known`
    known: Tensor
    wanted: Tensor
    pattern: Tensor  # (batch,)


@dataclass(frozen=True)
class _Marks:
    """The held-out cells of one group; `truth` and `value` are departures from the line."""

    truth: Tensor
    value: Tensor
    reach: Tensor
    channel: Tensor
    gap_class: Tensor
    pattern: Tensor


class GuidedLessons:
    rate, decay, memory, patience = 4e-3, 0.05, 0.995, 8

    def __init__(
        self, model: GuidedModel, history: History, rng: np.random.Generator, effort: float
    ) -> None:
        """`effort`, up to 1, is the share of the usual closed-form work that there is time for."""
        self.model, self.history, self.rng, self.effort = model, history, rng, effort
        self.groups = model.each_group()
        self.count, self.exams = 0, list[_Batch]()

    def begin(self, device: torch.device) -> None:
        share = self.effort / len(self.groups) ** 0.5
        for group in self.groups:
            group.fit(self.history, self.rng, max(int(3000 * share), 100))
        self.model.to(device)
        # More spans than about one for each held-out row would only repeat them.
        spans = min(len(self.history.rows[True]) + 64, max(int(1024 * share), 96))
        self.exams = [
            self._draw(group, min(spans, 256), held_out=True)
            for group in self.groups
            for _ in range(-(-spans // 256))
        ]

    def loss(self) -> Tensor:
        self.count += 1
        group = self.groups[self.rng.integers(len(self.groups))]
        batch = self._draw(group, max(_BATCH_ROWS // len(group.members), 16), held_out=False)
        if self.count % _NOISED_EVERY:
            chain, departure = self.model.run(group, batch.frame, batch.wanted)
        else:
            chain, departure = self._denoise(batch)
        index, reach = chain.cells.index, chain.predictions[-1].reach
        value, truth = departure.take(index), batch.truth.take(index)
        cost = (value - truth).abs()
        size = chain.cells.unit
        if reach is not None:
            miss = (truth - value.detach())[:, None] * reach.new_tensor([-1, 1]) - reach
            tail = (1 - COVER) / 2
            cost = cost + torch.maximum((1 - tail) * miss, -tail * miss).sum(1)
            size = reach.detach().sum(1)
        # Weights that depend only on the inputs leave each quantile where it is. These give each
        # pattern a like say, and keep a few wild cells from drowning the rest.
        pattern = batch.pattern[index // batch.truth[0].numel()]
        size = size + 0.05 * size.mean()
        weight = size**-_BETA
        total = weight.new_zeros(masks.PATTERNS).index_add_(0, pattern, weight * size)
        share = torch.bincount(batch.pattern, minlength=masks.PATTERNS) / len(batch.pattern)
        loss = (cost * weight * (share / total.clamp(min=1e-9))[pattern]).sum() * 4
        for prediction in chain.predictions:
            error = (prediction.clean.mean(0) - chain.line - batch.truth) * batch.known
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
            sheets = [vars(self._mark(exam)) for exam in self.exams if exam.group is group]
            marks = _Marks(**{key: torch.cat([one[key] for one in sheets]) for key in sheets[0]})
            group.trust.copy_(_trust(marks, len(group.members)))
            group.widen.copy_(_widen(marks, len(group.members)))

    def _draw(self, group: Group, count: int, held_out: bool) -> _Batch:
        span = range(CORE // 4 - SPAN, CORE // 4)
        values, start, usable = self.history.draw(self.rng, count, span, held_out)
        hidden, scored, pattern = masks.cut(self.rng, count, len(group.members))
        device = group.links.device
        values = np.ascontiguousarray(values[..., group.members].transpose(0, 2, 1))
        truth, start, usable, hidden, scored, pattern = (
            torch.from_numpy(array).to(device)
            for array in (values, start, usable, hidden, scored, pattern)
        )
        frame = group.framer(truth.masked_fill(hidden, torch.nan), start)
        truth = frame.to_local(truth[..., PAST:]) - frame.line[..., PAST:]
        known = ~truth.isnan() & usable[:, None, PAST:] & (frame.before >= 0)
        return _Batch(group, frame, truth.where(known, 0), known, known & scored[:, None], pattern)

    def _denoise(self, batch: _Batch) -> tuple[Chain, Tensor]:
        """The usual diffusion task, which sample paths need: the truth under random noise."""
        chain = Chain(self.model, batch.group, batch.frame, batch.wanted)
        noise = chain.noise(torch.randn_like(batch.truth))
        guess = chain(noise, noise.new_ones(1)).detach()
        level = 0.05 + 0.85 * torch.rand(len(noise), device=noise.device)
        state = diffusion.add_noise(batch.truth.where(batch.known, guess), noise, level)
        return chain, chain(state, level)

    def _mark(self, exam: _Batch) -> _Marks:
        chain, departure = self.model.run(exam.group, exam.frame, exam.wanted)
        index, reach = chain.cells.index, chain.predictions[-1].reach
        row, channels = index // CORE, exam.truth.shape[1]
        columns = (
            exam.truth.take(index),
            departure.take(index),
            chain.cells.unit[:, None].expand(-1, 2) if reach is None else reach,
            row % channels,
            chain.cells.gap_class,
            exam.pattern[row // channels],
        )
        return _Marks(*(column.cpu() for column in columns))


def _trust(marks: _Marks, channels: int) -> Tensor:
    """The share of its departure from the line that did best, by channel and class of gap."""
    shares = torch.linspace(0, 1, 11)
    errors = (marks.value[:, None] * shares - marks.truth[:, None]).abs()
    table = torch.zeros(channels * CLASSES, len(shares))
    table.index_add_(0, marks.channel * CLASSES + marks.gap_class, errors)
    table = table.view(channels, CLASSES, -1)
    # Each class borrows evidence from the channel's others. With none at all, the line wins.
    table = table + 0.3 * table.sum(1, keepdim=True)
    return shares[table.argmin(-1)]


def _widen(marks: _Marks, channels: int) -> Tensor:
    """Factors on the intervals that cover COVER of the held-out cells in each class of gap."""
    error = marks.truth - marks.value
    need = torch.maximum(-error / marks.reach[:, 0], error / marks.reach[:, 1])

    def factor(chosen: Tensor, evidence: int) -> Tensor:
        """Drawn toward 1 where there are few cells."""
        if not chosen.any():
            return torch.ones(())
        count = chosen.sum()
        return need[chosen].quantile(COVER).clamp(0.2, 20) ** (count / (count + evidence))

    overall = factor(need >= 0, 10)
    need = need / overall
    by_class = torch.stack([factor(marks.gap_class == n, 500) for n in range(CLASSES)])
    return (overall * by_class).expand(channels, -1)
