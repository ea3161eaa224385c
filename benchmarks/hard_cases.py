"""Wild readings and long gaps: `python -m benchmarks.hard_cases FILE...`, of docs/method.md."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import LEVELS
from benchmarks.sensors import Trial, read
from dts_stream import Model
from dts_stream.backtest import patterns

_WILD_SHARE, _WILD_DEVIATIONS = 1 / 500, (20, 10_000)
_DRAWS, _BLACKOUT_SHARE, _OUTAGE_SHARE = 8, 0.4, 0.1


def tried(model: Model, trial: Trial, table: pd.DataFrame, hidden: np.ndarray) -> np.ndarray:
    """Our summed error, the line's, the values that our intervals hold, and all that are scored."""
    gappy, names = table.mask(hidden), list(table)
    filled = model.fill(gappy, max_gap=len(table), habitual="fill")
    value, lo, hi = (filled[[n + end for n in names]].to_numpy() for end in ("", "__lo", "__hi"))
    truth, line = trial.tested.to_numpy(), gappy.interpolate(limit_area="inside").to_numpy()
    errors = np.abs(np.stack([value, line]) - truth) / trial.history.std().to_numpy()
    scored = hidden & np.isfinite(errors[1])
    covered = ((lo <= truth) & (truth <= hi))[scored]
    return np.r_[errors[:, scored].sum(axis=1), covered.sum(), len(covered)]


def score(model: Model, trial: Trial, rng: np.random.Generator) -> dict[str, float]:
    clean, shape = trial.tested, trial.tested.shape
    sizes = np.exp(rng.uniform(*np.log(_WILD_DEVIATIONS), shape)) * rng.choice([-1, 1], shape)
    spiked = clean + sizes * trial.history.std().to_numpy() * (rng.random(shape) < _WILD_SHARE)
    hidden = trial.hidden["10% scattered"] | trial.hidden["outages"]
    row = {"wild": tried(model, trial, spiked, hidden)[0] / tried(model, trial, clean, hidden)[0]}
    for cut, share in ((patterns.outages, _OUTAGE_SHARE), (patterns.blackouts, _BLACKOUT_SHARE)):
        masks = (cut(rng, shape, share, patterns.LONG_STEPS) for _ in range(_DRAWS))
        ours, line, held, count = np.sum([tried(model, trial, clean, m) for m in masks], axis=0)
        row |= {cut.__name__: ours / line, f"{cut.__name__} cover": held / count}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    frames = {path.stem: read(path) for path in parser.parse_args().files}
    for level in ("nothing", "budget-0"):
        rows = {}
        for name, frame in frames.items():
            trial = Trial.of(frame, 0)
            model = LEVELS[level](trial.history)
            suspect = model.fill(frame).filter(like="__suspect").sum().sum() / frame.count().sum()
            rows[name] = score(model, trial, np.random.default_rng(0)) | {
                "suspect %": 100 * suspect
            }
        print(level, pd.DataFrame(rows).T.round(3).to_string(), sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
