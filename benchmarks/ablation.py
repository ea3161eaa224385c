"""What each part of the model is worth: `python -m benchmarks.ablation FILE...`.

The models are those of `--budget 0`, and the files and gaps those of `benchmarks.accuracy`.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import dts_stream
from benchmarks.accuracy import score, summary
from benchmarks.sensors import Trial, read
from dts_stream import Model
from dts_stream.config.windows import WindowConfig
from dts_stream.model.estimate import Z90
from dts_stream.model.network.head import Quantiles, ResidualHead
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.sampling.guidance import PriorGuidance
from dts_stream.windows.batch import Layout

_PATHS, _MEDIAN_OF = 19, 9  # the lowest and highest of 19 are their 5% and 95% quantiles


def no_network() -> AbstractContextManager:
    """The prior's own mean and deviation, with innovations of one size throughout."""

    def passed_on(_: Any, cells: Any, mean: torch.Tensor, *unused: Any) -> Quantiles:
        reach = Z90 * cells.unit.expand(2, -1)
        return Quantiles(mean, reach, reach)

    def level(_: Any, innovations: Any, frame: Any, identity: Any) -> torch.Tensor:
        return torch.ones_like(frame.core)

    stack = ExitStack()
    stack.enter_context(patch.object(ResidualHead, "forward", passed_on))
    stack.enter_context(patch.object(Volatility, "forward", level))
    return stack


def no_guidance() -> AbstractContextManager:
    """The gaps stay on the line, or on the prior's forecast after the last measurement."""

    def guide(self: PriorGuidance, prediction: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        return self._run_on(self._rows(start - prediction))

    return patch.object(PriorGuidance, "guide", guide)


VARIANTS: dict[str, Callable[[], AbstractContextManager]] = {
    "default": nullcontext,
    "no network": no_network,
    "no guidance": no_guidance,
}


def samples(model: Model, trial: Trial) -> list[tuple[float, float]]:
    """For each pattern: the samples' cover, and their median's error over the default's.

    The cover is that of their central 90%, exactly as they are drawn.
    """
    imputer, figures = model.imputer, []
    layout = Layout.of(WindowConfig(), imputer.info.context)
    first = np.arange(0, len(trial.tested) - layout.span, layout.window)
    rows = first[:, None] + np.arange(layout.span)
    start = (trial.tested.index[0] - pd.Timestamp(0)) // model.step + first + layout.context
    for hidden in trial.hidden.values():
        gappy = trial.tested.mask(hidden).to_numpy()[rows]
        truth = trial.tested.where(hidden).to_numpy()[rows[:, layout.own]]
        drawn = imputer.paths(gappy, start, layout.own, _PATHS).swapaxes(0, 1)
        filled, scored = imputer.impute(gappy, start, layout.own).value, ~np.isnan(truth)
        lo, hi = np.quantile(drawn, [0.05, 0.95], axis=0, method="weibull")
        errors = np.abs(np.stack([np.median(drawn[:_MEDIAN_OF], axis=0), filled]) - truth)
        median, default = (errors / trial.history.std().to_numpy())[:, scored].sum(axis=1)
        figures.append((((lo <= truth) & (truth <= hi))[scored].mean(), median / default))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    trials = {path.stem: Trial.of(read(path), seed=0) for path in parser.parse_args().files}
    models = {name: dts_stream.train(trial.history, budget=0) for name, trial in trials.items()}
    for variant, change in VARIANTS.items():
        with change():
            scores = {name: score(models[name], trial) for name, trial in trials.items()}
        print(f"{variant:12} {summary(scores)}", flush=True)
    figures = {
        name: np.mean(samples(models[name], trial), axis=0) for name, trial in trials.items()
    }
    print(pd.DataFrame(figures, ["samples' cover", f"median of {_MEDIAN_OF}"]).round(3).to_string())


if __name__ == "__main__":
    main()
