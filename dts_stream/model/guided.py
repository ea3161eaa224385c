"""The default model: one denoiser for all groups of channels, guided in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dts_stream.errors import DtsError
from dts_stream.model.chain import Capacity, Chain, Noise
from dts_stream.model.folder import ModelInfo
from dts_stream.model.frame import Frame
from dts_stream.model.group import Group
from dts_stream.model.live.cases import Cases
from dts_stream.model.live.evidence import TARGETS
from dts_stream.model.live.network import Nowcaster
from dts_stream.model.network.denoiser import Denoiser
from dts_stream.model.prior import autoregression, statistics
from dts_stream.model.prior.prior import Prior
from dts_stream.model.products import padding
from dts_stream.model.span import AHEAD, CORE, FAR, MARGIN, SHORT_CORE, SPAN, WINDOW


@dataclass(frozen=True)
class Result:
    """One call's estimates over one place, (batch, channel, time), in the channels' units."""

    bands: Tensor  # (3, batch, channel, time): value, lo and hi
    strength: Tensor  # (batch,)
    residual: Tensor
    parts: Tensor | None  # (2, batch, channel, time): trend and season

    def first(self, count: int) -> "Result":
        """A copy of so many spans' results."""
        parts = None if self.parts is None else self.parts[:, :count].clone()
        figures = self.strength[:count].clone(), self.residual[:count].clone()
        return Result(self.bands[:, :count].clone(), *figures, parts)


def mean_where(mask: Tensor, sizes: Tensor) -> Tensor:
    """Each window's mean size over its marked cells, or zero."""
    return (sizes * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)


class GuidedModel(nn.Module):
    """Spans are (batch, channel, SPAN) float64 with NaN for gaps; estimates cover the last CORE."""

    span, length, window, margin, ahead = SPAN, CORE, WINDOW, MARGIN, AHEAD
    horizons = (AHEAD, FAR)

    def __init__(self, info: ModelInfo, networks: tuple[Denoiser, Nowcaster] | None = None) -> None:
        """A model that knows nothing of its channels, until their priors are fitted or loaded."""
        super().__init__()
        shape, steps = info.recipe.shape, info.recipe.steps
        self.denoiser, self.nowcaster = networks or (Denoiser(shape), Nowcaster())
        self.groups = nn.ModuleList(
            Group(shape, members, Prior([statistics.blank(len(members), info.step_ms)]))
            for members in info.groups
        )
        self.levels = tuple(1 - step / steps for step in range(steps))

    @property
    def networks(self) -> tuple[Denoiser, Nowcaster]:
        """All that serves any channels."""
        return self.denoiser, self.nowcaster

    def each_group(self) -> list[Group]:
        return [group for group in self.groups if isinstance(group, Group)]

    def prepare(self) -> None:
        for group in self.each_group():
            group.prior.prepare()

    @torch.inference_mode()
    def estimate(
        self,
        values: Tensor,
        start: Tensor,
        places: Sequence[slice],
        parts: bool,
        noise: Noise | None = None,
        capacity: Capacity | None = None,
    ) -> list[Result]:
        """One pass, and a result for each of these places in the core. The first has the parts.

        It draws no noise. A `capacity` that holds for every group fixes every shape.
        """
        count, channels, _ = values.shape
        if spare := padding(values):  # spans of zeros, which have no gap
            values, start = pad(values, (0, 0, 0, 0, 0, spare)), pad(start, (0, spare))
        batch = len(values)
        wanted, results = torch.zeros(CORE, dtype=torch.bool, device=values.device), list[Result]()
        for place in places:
            wanted[place].fill_(True)
            shape = batch, channels, place.stop - place.start
            pieces = values.new_empty(2, *shape) if parts and not results else None
            strength, residual = values.new_zeros(2, batch)
            results.append(Result(values.new_empty(3, *shape), strength, residual, pieces))
        for group in self.each_group():
            members = group.channels if len(self.groups) > 1 else slice(None)
            frame = Frame.of(values[:, members], start, group.prior)
            chain = Chain(self.denoiser, group, frame, wanted, capacity)
            (trend, season, _), correction, quantiles = chain.first
            calibrated = group.calibrated(chain.cells, quantiles, frame.volatility)
            departures = chain.cells.scatter(calibrated, frame.core)
            moved = correction.abs() * (len(group.members) / channels)
            # A residual that is no number sends its window to the fallback.
            residual = mean_where(frame.seen, moved)
            residual.masked_fill_(chain.guidance.unknowns.failed, torch.nan)
            for place, result in zip(places, results, strict=True):
                bands = frame.core[..., place] + departures[..., place]
                result.bands[:, :, members] = frame.to_real(bands)
                result.strength.add_(mean_where(1 - frame.seen[..., place], moved[..., place]))
                result.residual.add_(residual)
                if result.parts is not None:
                    pieces = torch.stack([frame.to_real(trend), frame.unit * season])
                    result.parts[:, :, members] = pieces[..., place]
        return [result.first(count) for result in results] if spare else results

    @torch.inference_mode()
    def nowcast(self, values: Tensor, start: Tensor, wanted: Tensor) -> Tensor:
        """Bands (3, batch, channel, TARGETS) from the newest step, NaN where not `wanted`.

        Each span has HISTORY steps up to that one, and AHEAD empty ones after it.
        """
        bands = values.new_full((3, wanted.numel(), TARGETS), torch.nan)
        for group in self.each_group():
            members = group.channels if len(self.groups) > 1 else slice(None)
            # Of a wide series, often only a few groups have a gap.
            rows = wanted[:, members].any(1).nonzero()[:, 0]
            if not len(rows):
                continue
            own = values[:, members]
            own = own if len(rows) == len(own) else own.index_select(0, rows)
            frame = Frame.of(own, start[rows], group.prior, SHORT_CORE)
            index = wanted[rows][:, members].flatten().nonzero()[:, 0]
            evidence, waves, channel, failed = Cases.of(
                frame, group, self.denoiser.volatility, index
            )
            made = group.live.calibrated(
                self.nowcaster(evidence, group.live(waves, channel)), channel
            )
            last = (
                frame.to_real(frame.line[..., -1:]).flatten()[index].masked_fill_(failed, torch.nan)
            )
            place = rows[index // len(group.members)] * wanted.shape[1] + group.channels[channel]
            made = torch.addcmul(last[:, None], made.double(), frame.unit.flatten()[index, None])
            bands.index_copy_(1, place, made)
        return bands.unflatten(1, wanted.shape)

    def draw(self, values: Tensor, start: Tensor, place: slice, noises: Sequence[Noise]) -> Tensor:
        """For each noise, a joint sample of this place: (noise, batch, channel, time)."""
        drawn = values.new_empty(len(noises), *values.shape[:2], place.stop - place.start)
        wanted = torch.zeros(CORE, dtype=torch.bool, device=values.device)
        wanted[place] = True
        for group in self.each_group():
            members = group.channels
            frame = Frame.of(values[:, members], start, group.prior)
            chain = Chain(self.denoiser, group, frame, wanted)
            for sample, noise in zip(drawn, noises, strict=True):
                cells = chain.sample(self.levels, noise)
                core = frame.core + chain.cells.scatter(cells * ~chain.cells.stuck, frame.core)
                sample[:, members] = frame.to_real(core[..., place])
        return drawn

    def generate(self, count: int, noise: Noise) -> Tensor:
        """Simulate a past from the prior, at a level like those in the history, and sample on."""
        if not any(group.prior.rows for group in self.each_group()):
            raise DtsError("the pretrained model knows no channels to generate; train one first")
        first = noise()
        values = first.new_full((count, first.shape[1], SPAN), torch.nan, dtype=torch.float64)
        white = torch.cat([first, noise(), noise()], -1)
        for group in self.each_group():
            prior = group.prior
            past = autoregression.simulate(prior.taps[0], white[:, group.channels])[
                ..., FAR - SPAN :
            ]
            level = prior.levels @ noise()[:, group.channels, :1]
            past = past - past[..., -CORE:].mean(-1, keepdim=True) + level
            values[:, group.channels, :-FAR] = prior.centre + prior.scale * past
        start = (noise()[:, 0, 0].abs() * 1e6).long()
        return self.draw(values, start, slice(CORE - FAR, CORE), [noise])[0]
