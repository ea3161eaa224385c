"""The default model: a few denoising steps, each guided in closed form by the prior."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dts_stream.model import diffusion, prior
from dts_stream.model.cells import describe
from dts_stream.model.denoiser import Denoiser, Prediction
from dts_stream.model.folder import ModelInfo
from dts_stream.model.frame import CORE, PAST, SPAN, Frame
from dts_stream.model.group import Group
from dts_stream.model.guidance import PriorGuidance
from dts_stream.model.masks import FAR, NEAR
from dts_stream.model.network import split
from dts_stream.model.volatility import Volatility

PATH_LEVELS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1)
Noise = Callable[[], Tensor]


@dataclass(frozen=True)
class Result:
    """One call's estimates over the core, (batch, channel, time), in the channels' units."""

    bands: Tensor  # (3, batch, channel, time): value, lo and hi
    strength: Tensor  # (batch,)
    residual: Tensor
    parts: Tensor | None  # (2, batch, channel, time): trend and season


class Chain:
    """One batch of one group on its way through the sampler: denoise, then guide."""

    def __init__(self, model: "GuidedModel", group: Group, frame: Frame, wanted: Tensor) -> None:
        self.denoiser, self.eta, self.frame = model.denoiser, model.recipe.eta, frame
        self.line, self.observed = frame.line[..., PAST:], frame.observed[..., PAST:]
        self.group = group
        forecast = group.forecast(frame.line)
        surprise = ((self.line - forecast).flatten(1) @ group.whiten).view_as(forecast)
        sigma = model.volatility(surprise, self.observed, group.channels)
        # Nobody asks about the steps before a series began, so they stay on the line, unsolved.
        settled = self.observed | (frame.before < 0).all(1, keepdim=True)
        self.guidance = PriorGuidance(group.operators, sigma, settled)
        self.cells = describe(frame, wanted & ~settled, self.guidance.deviation(), group.kin)
        self.scene = self.denoiser.survey(frame, self.cells, forecast, group.channels, group.links)
        self.predictions: list[Prediction] = []
        self.guided: list[Tensor] = []

    def __call__(self, state: Tensor, level: Tensor) -> Tensor:
        prediction = self.denoiser(
            self.scene, state, level, self.guided[-1] if self.guided else None
        )
        clean = prediction.clean
        if self.eta:
            start = self.line.where(self.observed, clean) if self.guided else self.line
            clean = torch.lerp(clean, self.guidance.guide(clean, start), self.eta)
        self.predictions.append(prediction)
        self.guided.append(self.line.where(self.observed, clean))
        return self.guided[-1] - self.line

    def calibrated(self, departure: Tensor) -> Tensor:
        """Value, lo and hi of each cell, as departures from the line: (3, cell)."""
        cells, reach = self.cells, self.predictions[-1].reach
        if reach is None:
            reach = cells.unit[:, None].expand(-1, 2)
        row, raw = cells.index // CORE, departure.take(cells.index)
        # A channel that has not moved in the whole span, such as a stuck sensor, stays put.
        stuck = (self.frame.travel[..., -1].take(row) == 0) & (
            self.frame.after.take(cells.index) < SPAN
        )
        value = raw * self.group.trust[row % self.line.shape[1], cells.gap_class] * ~stuck
        reach = reach * self.group.widen[cells.gap_class, None]
        lo, hi = raw - reach[:, 0], raw + reach[:, 1]
        return torch.stack([value, torch.minimum(lo, value), torch.maximum(hi, value)])

    def effort(self) -> tuple[Tensor, Tensor]:
        """Guidance's mean correction to gaps, and the mean error on measurements before it."""
        steps = list(zip(self.predictions, self.guided, strict=True))
        moved = torch.stack([(after - before.clean).abs() for before, after in steps]).mean(0)
        strength, residual = (
            (moved * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)
            for mask in (~self.observed, self.observed)
        )
        return strength, residual


class GuidedModel(nn.Module):
    """Spans are (batch, channel, SPAN) float64 with NaN for gaps; estimates cover the last CORE."""

    span, length, margin = SPAN, CORE, 16
    horizons = (NEAR, FAR)

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.recipe = info.recipe
        self.denoiser = Denoiser(info.recipe.shape, len(info.columns))
        self.volatility = Volatility(len(info.columns))
        self.groups = nn.ModuleList(Group(info, members) for members in info.groups)
        self.levels = [1 - 0.1 * step / info.recipe.steps for step in range(info.recipe.steps)]

    def each_group(self) -> list[Group]:
        return [group for group in self.groups if isinstance(group, Group)]

    def prepare(self) -> None:
        for group in self.each_group():
            group.prepare()

    def run(self, group: Group, frame: Frame, wanted: Tensor) -> tuple[Chain, Tensor]:
        """Follow the sampler's noise-free path, which training teaches to end at the median."""
        chain = Chain(self, group, frame, wanted)
        return chain, diffusion.sample(chain, torch.zeros_like(chain.line), self.levels)

    def estimate(
        self, values: Tensor, start: Tensor, own: slice, parts: bool, noise: Noise
    ) -> Result:
        batch, channels, _ = values.shape
        result = Result(
            values.new_empty(3, batch, channels, own.stop - own.start),
            values.new_zeros(batch),
            values.new_zeros(batch),
            values.new_empty(2, batch, channels, own.stop - own.start) if parts else None,
        )
        wanted = torch.zeros(CORE, dtype=torch.bool, device=values.device)
        wanted[own] = True
        for group in self.each_group():
            frame = group.framer(values[:, group.channels], start)
            chain, departure = self.run(group, frame, wanted)
            bands = torch.stack([chain.line] * 3)
            bands.view(3, -1).index_add_(1, chain.cells.index, chain.calibrated(departure))
            result.bands[:, :, group.channels] = frame.to_real(bands[..., own])
            for total, part in zip((result.strength, result.residual), chain.effort(), strict=True):
                total += part * len(group.members) / channels
            if result.parts is not None:
                trend, season, _ = split(chain.line + departure)
                pieces = torch.stack([frame.to_real(trend), frame.unit * season])
                result.parts[:, :, group.channels] = pieces[..., own]
        return result

    def draw(self, values: Tensor, start: Tensor, noise: Noise) -> Tensor:
        """One joint sample of each span's core."""
        drawn, white = torch.empty_like(values[..., PAST:]), noise()
        for group in self.each_group():
            frame = group.framer(values[:, group.channels], start)
            chain = Chain(self, group, frame, ~frame.observed[..., PAST:])
            state = chain.guidance.noise(white[:, group.channels])
            departure = diffusion.sample(chain, state, PATH_LEVELS)
            drawn[:, group.channels] = frame.to_real(chain.line + departure)
        return drawn

    def generate(self, count: int, noise: Noise) -> Tensor:
        """Simulate a past from the prior, at a level like those in training, and sample on."""
        first = noise()
        values = first.new_full((count, first.shape[1], SPAN), torch.nan, dtype=torch.float64)
        white = torch.cat([first, noise(), noise(), noise()], -1)
        for group in self.each_group():
            past = prior.simulate(group.taps, white[:, group.channels])[..., FAR - SPAN :]
            level = group.levels @ noise()[:, group.channels, :1]
            past = past - past[..., -CORE:].mean(-1, keepdim=True) + level
            values[:, group.channels, :-FAR] = group.framer.centre + group.framer.scale * past
        start = (noise()[:, 0, 0].abs() * 1e6).long()
        return self.draw(values, start, noise)[..., -FAR:]
