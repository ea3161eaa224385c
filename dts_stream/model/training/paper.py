"""Training the paper's model from scratch, by the paper's recipe."""

import numpy as np
import torch
from torch import Tensor

from dts_stream.model.paper import PaperModel
from dts_stream.model.sampling import diffusion
from dts_stream.model.training.history import History
from dts_stream.model.training.optimiser import Optimiser
from dts_stream.windows.gaps import straight_line

_BATCH, _VALIDATION_BATCH = 32, 256
_RATE = 8e-4


class PaperTraining:
    forgetting, patience, last_validations = 0.005, 30, 0.0

    def __init__(
        self, model: PaperModel, history: History, rng: np.random.Generator, device: torch.device
    ) -> None:
        self.model, self.history = model.to(device), history
        self.validation = self._draw(rng, _VALIDATION_BATCH, held_out=True)

    def optimisers(self) -> list[tuple[Optimiser, float]]:
        """The paper trains with Adam alone."""
        return [(Optimiser(dict(self.model.named_parameters()), (), 0), _RATE)]

    def loss(self, rng: np.random.Generator) -> Tensor:
        return self._loss(*self._draw(rng, _BATCH, held_out=False))

    def validate(self) -> float:
        return float(self._loss(*self.validation))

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
