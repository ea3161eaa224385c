"""What each part of the model is worth: `python -m benchmarks.ablation SCOREBOARD [VARIANT...]`.

SCOREBOARD is the folder that holds `score.py`. Each variant is trained anew on each of its files,
for the same number of steps.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from dts_stream.api import Model
from dts_stream.model import diffusion, guided
from dts_stream.model.denoiser import Denoiser, Prediction
from dts_stream.model.folder import Recipe
from dts_stream.model.training import train
from dts_stream.windows.batch import Series


def no_network() -> AbstractContextManager:
    """The denoiser passes on what it is given. Guidance still learns its volatility."""

    def forward(_: Any, scene: Any, state: Any, level: Any, previous: Any) -> Prediction:
        return Prediction(scene.forecast - scene.frame.core if previous is None else previous, None)

    return patch.object(Denoiser, "forward", forward)


def sampled(count: int) -> AbstractContextManager:
    """The median of noisy runs of the sampler, in place of its noise-free path."""

    def run(model: Any, group: Any, frame: Any, wanted: torch.Tensor) -> tuple[Any, torch.Tensor]:
        draws = []
        for _ in range(count):
            chain = guided.Chain(model, group, frame, torch.ones_like(wanted))
            state = chain.guidance.noise(torch.randn_like(frame.core))
            draws.append(diffusion.sample(chain, state, guided.PATH_LEVELS))
        return chain, torch.stack(draws).median(0).values

    return patch.object(guided.GuidedModel, "run", run)


VARIANTS: dict[str, tuple[Recipe, Callable[[], AbstractContextManager]]] = {
    "default": (Recipe(), nullcontext),
    "no-network": (Recipe(), no_network),
    "no-guidance": (Recipe(eta=0), nullcontext),
    "no-fourier": (Recipe(fourier=0), nullcontext),
    "1-step": (Recipe(steps=1), nullcontext),
    "3-steps": (Recipe(steps=3), nullcontext),
}


class InProcess:
    """The scoreboard's `Method`, through the DataFrame calls."""

    def __init__(self, history: pd.DataFrame, recipe: Recipe, steps: int) -> None:
        step = history.index[1] - history.index[0]
        series = Series("", (history.index[0] - pd.Timestamp(0)) // step, history.to_numpy())
        options = {"budget_s": 3600, "max_steps": steps, "preset": recipe}
        step_ms = step // pd.Timedelta(milliseconds=1)
        self.model = Model(train([series], list(history), step_ms, **options))

    def fill(self, gappy: pd.DataFrame) -> Any:
        return self._estimate(self.model.fill(gappy))

    def forecast(self, histories: list[pd.DataFrame]) -> Any:
        table = pd.concat({f"s{n:03}": one for n, one in enumerate(histories)}, names=["series"])
        return self._estimate(self.model.forecast(table, 12, key="series"))

    def _estimate(self, table: pd.DataFrame) -> Any:
        names = ([name + end for name in self.model.channels] for end in ("", "__lo", "__hi"))
        return sys.modules["methods"].Estimate(*(table[some].to_numpy(float) for some in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scoreboard", type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    sys.path.insert(0, str(options.scoreboard))
    import cases
    import score

    for name in options.variants:
        recipe, change = VARIANTS[name]
        tables: dict[str, dict[str, pd.DataFrame]] = {}
        for path in sorted(score.BENCH.glob("*.csv")):
            data = cases.load(path, seed=0)
            with change():
                method = InProcess(data.train, recipe, options.steps)
                tables.setdefault(name, {})[path.stem] = score.compare(method, data)
            for count in (1, 9) if name == "default" else ():
                with sampled(count):
                    table = score.compare(method, data)
                tables.setdefault(f"{count}-samples", {})[path.stem] = table
        for label, by_file in tables.items():
            table = pd.concat(by_file)
            ahead = np.exp(np.log(table["vs_linear"].xs("forecast", level=1)).mean())
            print(f"{label:12} {score.summarise(table)} forecast={ahead:.3f}", flush=True)


if __name__ == "__main__":
    main()
