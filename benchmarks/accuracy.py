"""Error against a straight line: `python -m benchmarks.accuracy FILE... [--level NAME]...`.

docs/method.md says where the five public files come from. Any other table of one series will do.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import dts_stream
from benchmarks.sensors import HORIZON, Trial, read
from dts_stream import Model

LEVELS: dict[str, Callable[[pd.DataFrame], Model]] = {
    "nothing": lambda history: dts_stream.load(),
    "256-rows": lambda history: dts_stream.train(history[-256:], budget=0),
    "budget-0": lambda history: dts_stream.train(history, budget=0),
    "default": dts_stream.train,
}


def cases(model: Model, trial: Trial) -> Iterator[tuple[str, pd.DataFrame, np.ndarray, np.ndarray]]:
    """Each pattern's name, our result, the line's, and the truth, which is NaN where unscored."""
    for pattern, hidden in trial.hidden.items():
        gappy = trial.tested.mask(hidden)
        line = gappy.interpolate(limit_direction="both").to_numpy()
        filled = model.fill(gappy.dropna(how="all")).reindex(gappy.index)
        yield pattern, filled, line, trial.tested.where(hidden).to_numpy()
    last = trial.pasts.groupby("origin").last().to_numpy().repeat(HORIZON, axis=0)
    yield "forecasts", model.forecast(trial.pasts, HORIZON, key="origin"), last, trial.futures


def score(model: Model, trial: Trial) -> pd.DataFrame:
    """For each pattern: our mean absolute error over the line's, and each channel's cover.

    Errors are in the history's deviations. A value that we leave missing counts as the line's, and
    as not covered.
    """
    names, rows = list(trial.tested), {}
    scale = trial.history.std().replace(0, np.nan).to_numpy()
    for pattern, ours, line, truth in cases(model, trial):
        value, lo, hi = (ours[[n + end for n in names]].to_numpy() for end in ("", "__lo", "__hi"))
        errors = np.abs(np.stack([np.where(np.isnan(value), line, value), line]) - truth) / scale
        scored = ~np.isnan(errors[1])
        covered = pd.DataFrame((lo <= truth) & (truth <= hi), columns=names).where(scored)
        ratio = errors[0][scored].sum() / errors[1][scored].sum()
        rows[pattern] = {"error": ratio, "cover": covered.mean(axis=None), **covered.mean()}
    return pd.DataFrame(rows, dtype=float).T


def summary(scores: dict[str, pd.DataFrame]) -> str:
    errors = pd.DataFrame({name: table["error"] for name, table in scores.items()})
    covers = [table["cover"].mean() for table in scores.values()]
    channel = min(table.iloc[:, 2:].mean().min() for table in scores.values())
    return (
        f"error {np.exp(np.log(errors).mean(axis=None)):.3f}, worst {errors.max(axis=None):.3f}, "
        f"forecasts {np.exp(np.log(errors.loc['forecasts']).mean()):.3f}; "
        f"files' cover {min(covers):.3f} to {max(covers):.3f}, lowest channel's {channel:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--level", action="append", choices=list(LEVELS), help="[default: all]")
    parser.add_argument("--seed", action="append", type=int, help="of the gaps [default: 0 and 1]")
    options = parser.parse_args()
    frames = {path.stem: read(path) for path in options.files}
    for level in options.level or LEVELS:
        models = {name: LEVELS[level](Trial.of(frame, 0).history) for name, frame in frames.items()}
        for seed in options.seed or (0, 1):
            scores = {name: score(models[name], Trial.of(frames[name], seed)) for name in frames}
            print(f"{level}, seed {seed}: {summary(scores)}")
            errors = pd.DataFrame({name: table["error"] for name, table in scores.items()})
            print(errors.T.round(2).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
