"""The default model: a few denoising steps, each guided in closed form by the prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dts_stream.model import diffusion, prior
from dts_stream.model.cells import CLASSES, describe, pick
from dts_stream.model.denoiser import Denoiser, Prediction
from dts_stream.model.folder import ModelInfo
from dts_stream.model.frame import AHEAD, CORE, LIVE, MARGIN, PAST, SPAN, WINDOW, Frame
from dts_stream.model.group import Group
from dts_stream.model.guidance import PriorGuidance
from dts_stream.model.masks import FAR
from dts_stream.model.network import split
from dts_stream.model.volatility import Volatility

PATH_LEVELS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1)
Noise = Callable[[], Tensor]


@dataclass(frozen=True)
class Result:
    """One call's estimates over one place, (batch, channel, time), in the channels' units."""

    bands: Tensor  # (3, batch, channel, time): value, lo and hi
    strength: Tensor  # (batch,)
    residual: Tensor
    parts: Tensor | None  # (2, batch, channel, time): trend and season


def mean_where(mask: Tensor, sizes: Tensor) -> Tensor:
    """Each window's mean size over its marked cells, or zero."""
    return (sizes * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)


class Chain:
    """One batch of one group on its way through the sampler: denoise, then guide.

    All its estimates are departures from the straight line, so measurements are zero.
    """

    def __init__(self, model: "GuidedModel", group: Group, frame: Frame, wanted: Tensor) -> None:
        self.denoiser, self.eta, self.group = model.denoiser, model.recipe.eta, group
        self.gaps = 1 - frame.seen
        forecast = group.forecast(frame.line)
        surprise = group.innovations((frame.core - forecast)[..., :LIVE])
        sigma = model.volatility(surprise, frame, group.channels)
        # Nobody asks about the steps before a series began, so they stay on the line, unsolved.
        unborn = frame.before[..., PAST:].amax(1, keepdim=True) < 0
        settled = frame.observed[..., PAST:] | unborn
        self.guidance = PriorGuidance(group.operators, sigma, settled)
        self.cells = describe(frame, wanted & ~settled, self.guidance.deviation(), group.kin)
        self.scene = self.denoiser.survey(group, frame, self.cells, forecast)
        self.predictions: list[Prediction] = []
        self.guided: list[Tensor] = []

    def __call__(self, state: Tensor, level: Tensor) -> Tensor:
        previous = self.guided[-1] if self.guided else None
        prediction = self.denoiser(self.scene, state, level, previous)
        clean = prediction.clean
        if self.eta:
            start = torch.zeros_like(clean) if previous is None else clean * self.gaps
            clean = clean.add(self.guidance.guide(clean, start), alpha=self.eta)
        self.predictions.append(prediction)
        self.guided.append(clean * self.gaps)
        return self.guided[-1]

    @property
    def reach(self) -> Tensor:
        """From each cell's estimate down to `lo` and up to `hi`, uncalibrated: (2, cell)."""
        reach = self.predictions[-1].reach
        return self.cells.unit.expand(2, -1) if reach is None else reach

    def calibrated(self, departure: Tensor) -> Tensor:
        """Value, lo and hi of each cell: (3, cell)."""
        cells, trust = self.cells, self.group.trust
        raw = pick(departure, cells.index)
        value = raw * pick(trust, cells.row % len(trust) * CLASSES + cells.gap_class) * ~cells.stuck
        down, up = self.reach * pick(self.group.widen, cells.gap_class)
        return torch.stack([value, value.minimum(raw - down), value.maximum(raw + up)])

    def moved(self) -> Tensor:
        """The mean size of guidance's corrections. At a measurement, that is the error before."""
        steps = zip(self.predictions, self.guided, strict=True)
        return torch.stack([after - before.clean for before, after in steps]).abs_().mean(0)


class GuidedModel(nn.Module):
    """Spans are (batch, channel, SPAN) float64 with NaN for gaps; estimates cover the last CORE."""

    span, length, window, margin, ahead = SPAN, CORE, WINDOW, MARGIN, AHEAD
    horizons = (AHEAD, FAR)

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
        return chain, diffusion.sample(chain, torch.zeros_like(frame.core), self.levels)

    @torch.inference_mode()
    def estimate(
        self, values: Tensor, start: Tensor, places: Sequence[slice], parts: bool, noise: Noise
    ) -> list[Result]:
        """One pass, and a result for each of these places in the core. The first has the parts."""
        batch, channels, _ = values.shape
        wanted, results = torch.zeros(CORE, dtype=torch.bool, device=values.device), list[Result]()
        for place in places:
            wanted[place], shape = True, (batch, channels, place.stop - place.start)
            pieces = values.new_empty(2, *shape) if parts and not results else None
            strength, residual = values.new_zeros(2, batch)
            results.append(Result(values.new_empty(3, *shape), strength, residual, pieces))
        for group in self.each_group():
            members = group.channels if len(self.groups) > 1 else slice(None)
            frame = group.framer(values[:, members], start)
            chain, departure = self.run(group, frame, wanted)
            bands, moved = torch.stack([frame.core] * 3), chain.moved() * len(group.members)
            for band, cells in zip(bands, chain.calibrated(departure), strict=True):
                band.view(-1).index_add_(0, chain.cells.index, cells)
            for place, result in zip(places, results, strict=True):
                result.bands[:, :, members] = frame.to_real(bands[..., place])
                strength = mean_where(chain.gaps[..., place], moved[..., place])
                result.strength.add_(strength / channels)
                result.residual.add_(mean_where(frame.seen, moved) / channels)
                if result.parts is not None:
                    trend, season, _ = split((frame.core + departure)[..., : place.stop + MARGIN])
                    pieces = torch.stack([frame.to_real(trend), frame.unit * season])
                    result.parts[:, :, members] = pieces[..., place]
        return results

    def draw(self, values: Tensor, start: Tensor, noise: Noise) -> Tensor:
        """One joint sample of each span's core."""
        drawn, white = torch.empty_like(values[..., PAST:]), noise()
        for group in self.each_group():
            frame = group.framer(values[:, group.channels], start)
            chain = Chain(self, group, frame, ~frame.observed[..., PAST:])
            state = chain.guidance.noise(white[:, group.channels])
            departure = diffusion.sample(chain, state, PATH_LEVELS)
            drawn[:, group.channels] = frame.to_real(frame.core + departure)
        return drawn

    def generate(self, count: int, noise: Noise) -> Tensor:
        """Simulate a past from the prior, at a level like those in training, and sample on."""
        first = noise()
        values = first.new_full((count, first.shape[1], SPAN), torch.nan, dtype=torch.float64)
        white = torch.cat([first, noise(), noise()], -1)
        for group in self.each_group():
            past = prior.simulate(group.taps, white[:, group.channels])[..., FAR - SPAN :]
            level = group.levels @ noise()[:, group.channels, :1]
            past = past - past[..., -CORE:].mean(-1, keepdim=True) + level
            values[:, group.channels, :-FAR] = group.framer.centre + group.framer.scale * past
        start = (noise()[:, 0, 0].abs() * 1e6).long()
        return self.draw(values, start, noise)[..., -FAR:]
