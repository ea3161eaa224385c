"""The paper's model: unconditional, on all channels at once, and filled by gradient guidance."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dts_stream.model import diffusion
from dts_stream.model.estimate import line_estimate
from dts_stream.model.folder import ModelInfo
from dts_stream.model.guidance import GradientGuidance
from dts_stream.model.guided import Noise, Result, mean_where
from dts_stream.model.history import History
from dts_stream.model.network import Network, Parts
from dts_stream.windows.gaps import straight_line

# The paper maps the training range to [-1, 1]; so many deviations do alike, and ignore outliers.
_DEVIATIONS = 3
_BATCH = 32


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
        self.network = Network(shape, channels, shape.length)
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

    def draw(self, values: Tensor, start: Tensor, noise: Noise) -> Tensor:
        return self.estimate(values, start, [slice(0, self.length)], False, noise)[0].bands[0]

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


class PaperLessons:
    rate, decay, memory, patience = 8e-4, 0.0, 0.995, 30

    def __init__(
        self, model: PaperModel, history: History, rng: np.random.Generator, effort: float
    ) -> None:
        self.model, self.history, self.rng = model, history, rng

    def begin(self, device: torch.device) -> None:
        self.model.to(device)
        self.exam = self._draw(self.rng, 256, held_out=True)

    def matrices(self) -> list[Tensor]:
        """None: the paper trains with Adam alone."""
        return []

    def loss(self, rng: np.random.Generator) -> Tensor:
        return self._loss(*self._draw(rng, _BATCH, held_out=False))

    def examine(self) -> float:
        return float(self._loss(*self.exam))

    def finish(self) -> None:
        """The paper calibrates nothing."""

    def _draw(self, rng: np.random.Generator, count: int, held_out: bool) -> tuple[Tensor, ...]:
        """Gaps are bridged by a line in the input, and left out of the loss."""
        length = self.model.length
        values, _, usable = self.history.draw(rng, count, range(length), held_out, whole=True)
        clean, known = (
            torch.from_numpy(array).to(self.model.unit.device).mT
            for array in (straight_line(values), ~np.isnan(values) & usable[..., None])
        )
        clean = self.model.scaled(clean).nan_to_num(0)
        level = clean.new_tensor(rng.integers(1, diffusion.STEPS + 1, count))
        return clean, known, diffusion.white(rng, clean), level / diffusion.STEPS

    def _loss(self, clean: Tensor, known: Tensor, noise: Tensor, level: Tensor) -> Tensor:
        error = self.model.denoise(diffusion.add_noise(clean, noise, level), level) - clean
        loss = diffusion.reconstruction_loss(error * known, self.model.recipe.fourier)
        return (loss * diffusion.step_weight(level)).mean()
