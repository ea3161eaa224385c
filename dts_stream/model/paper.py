"""The paper's model: unconditional, on all channels at once, and filled by gradient guidance."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dts_stream.model.chain import Noise
from dts_stream.model.estimate import line_estimate
from dts_stream.model.folder import ModelInfo
from dts_stream.model.guided import Result, mean_where
from dts_stream.model.network.synthesis import Parts
from dts_stream.model.network.transformer import Transformer
from dts_stream.model.sampling import diffusion
from dts_stream.model.sampling.guidance import GradientGuidance

# The paper maps the training range to [-1, 1]; so many deviations do alike, and ignore outliers.
_DEVIATIONS = 3


class PaperModel(nn.Module):
    """Spans are (batch, channel, length) float64 with NaN for gaps."""

    centre: Tensor
    unit: Tensor

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.recipe, shape, channels = info.recipe, info.recipe.shape, len(info.columns)
        self.span = self.length = shape.length
        self.margin, self.ahead, self.horizons = shape.length // 6, 0, (shape.length // 3,)
        self.window = shape.length - 2 * self.margin
        self.embed = nn.Conv1d(channels, shape.width, 3, padding=1)
        self.network = Transformer(shape, channels, shape.length)
        scalers = [(column.centre, _DEVIATIONS * column.scale) for column in info.columns]
        centre, unit = torch.tensor(scalers, dtype=torch.float64).T[..., None]
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("unit", unit, persistent=False)

    def prepare(self) -> None:
        """Nothing is derived from the weights."""

    def scaled(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.unit).float()

    def parts(self, state: Tensor, level: Tensor) -> Parts:
        tokens, vector = self.embed(state).mT, self.network.embed_level(level)
        return self.network.decode(tokens, vector, self.network.encode(tokens, vector))[0]

    def denoise(self, state: Tensor, level: Tensor) -> Tensor:
        return self.parts(state, level).total()

    def estimate(
        self, values: Tensor, start: Tensor, places: Sequence[slice], parts: bool, noise: Noise
    ) -> list[Result]:
        """One sample. It has no spread of its own, so it borrows the straight line's interval."""
        (own,) = places
        observed, measured = ~values.isnan(), self.scaled(values).nan_to_num(0)
        guidance = GradientGuidance(
            self.denoise, measured, observed, noise, self.recipe.eta, self.recipe.gamma
        )
        last = self._sample(noise, self.recipe.steps, guidance)
        value = values.where(observed, self.centre + self.unit * last.total())[..., own]
        line = line_estimate(values.mT.cpu().numpy(), own)
        reach = torch.from_numpy(line.hi - line.value).to(values.device).mT
        strength = mean_where(~observed[..., own], guidance.moved[..., own].abs())
        residual = mean_where(observed, (last.total() - measured).abs())
        pieces = torch.stack([self.centre + self.unit * last.trend, self.unit * last.season])
        bands = torch.stack([value, value - reach, value + reach])
        return [Result(bands, strength, residual, pieces[..., own] if parts else None)]

    def draw(self, values: Tensor, start: Tensor, place: slice, noises: Sequence[Noise]) -> Tensor:
        samples = (self.estimate(values, start, [place], False, noise) for noise in noises)
        return torch.stack([result.bands[0] for (result,) in samples])

    def generate(self, count: int, noise: Noise) -> Tensor:
        return self.centre + self.unit * self._sample(noise, self.recipe.steps, None).total()

    def _sample(self, noise: Noise, steps: int, guidance: GradientGuidance | None) -> Parts:
        latest: list[Parts] = []

        def predict(state: Tensor, level: Tensor) -> Tensor:
            latest[:] = [self.parts(state, level)]
            return latest[0].total()

        levels = np.linspace(1, 1 / diffusion.STEPS, steps).tolist()
        diffusion.sample(predict, noise(), levels, noise, guidance)
        return latest[0]
