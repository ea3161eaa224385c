"""Live rows' error against the last value: `python -m benchmarks.live_accuracy FOLDER`.

The folder has a table of one series in each file. docs/method.md names the five public ones.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.accuracy import LEVELS
from benchmarks.sensors import HORIZON, Trial, read
from dts_stream.config.windows import WindowConfig
from dts_stream.model.imputer import Imputer
from dts_stream.nowcasting import history_steps, nowcast
from dts_stream.windows.batch import Layout, Spans

PATTERNS = "10% scattered", "outages", "blackouts"
_FORECAST_EVERY = 4  # steps, as in a stream


def live(model: Imputer, gappy: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each step's bands from the steps up to it, (3, step, channel), and the forecasts' too."""
    length = history_steps(model.info.context)
    values = np.pad(gappy.to_numpy(), ((length - 1, 0), (0, 0)), constant_values=np.nan)
    steps = gappy.index.as_unit("ms").asi8 // model.info.step_ms
    spans = Spans(Layout(length - 1, 1, 0), steps, sliding_window_view(values, length, 0).mT)
    asked = np.arange(len(spans)) % _FORECAST_EVERY == 0
    filled, forecast = nowcast(model, spans, WindowConfig().max_gap, HORIZON, asked)
    return filled.estimate.bands[:, :, 0], forecast.estimate.bands


def figures(bands: np.ndarray, last: np.ndarray, truth: np.ndarray, scale: np.ndarray) -> pd.Series:
    """A value that we leave missing counts as the last one, and as not covered."""
    value, lo, hi = bands
    errors = np.abs(np.stack([np.where(np.isnan(value), last, value), last]) - truth) / scale
    scored = ~np.isnan(errors[1])
    ratio = errors[0][scored].sum() / errors[1][scored].sum()
    return pd.Series({"error": ratio, "cover": ((lo <= truth) & (truth <= hi))[scored].mean()})


def score(model: Imputer, trial: Trial) -> pd.DataFrame:
    """Error and cover for each pattern, and for the forecasts among scattered gaps."""
    scale, rows = trial.history.std().replace(0, np.nan).to_numpy(), {}
    truth = trial.tested.to_numpy()
    for pattern in PATTERNS:
        hidden = trial.hidden[pattern]
        gappy = trial.tested.mask(hidden)
        (now, ahead), last = live(model, gappy), gappy.ffill().to_numpy()
        rows[pattern] = figures(now, last, np.where(hidden, truth, np.nan), scale)
        if pattern == PATTERNS[0]:
            origins = np.arange(0, len(truth) - HORIZON, _FORECAST_EVERY)
            futures = truth[origins[:, None] + 1 + np.arange(HORIZON)]
            last = last[origins, None].repeat(HORIZON, axis=1)
            rows["forecasts"] = figures(ahead[:, origins], last, futures, scale)
    return pd.DataFrame(rows).T.loc[[*PATTERNS, "forecasts"]]


def summary(scores: pd.DataFrame) -> str:
    now, ahead = scores.drop("forecasts", level=1), scores.xs("forecasts", level=1)

    def of(table: pd.DataFrame) -> str:
        error, cover = np.exp(np.log(table["error"]).mean()), table["cover"].groupby(level=0).mean()
        return f"{error:.3f}, files' cover {cover.min():.3f} to {cover.max():.3f}"

    return f"error {of(now)}, worst {now['error'].max():.3f}; forecasts {of(ahead)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--level", action="append", choices=list(LEVELS), help="[default: all]")
    parser.add_argument("--seed", action="append", type=int, help="of the gaps [default: 0 and 1]")
    options = parser.parse_args()
    frames = {path.stem: read(path) for path in sorted(options.folder.iterdir())}
    for level in options.level or LEVELS:
        models = {}
        for name, frame in frames.items():
            model = LEVELS[level](Trial.of(frame, 0).history).imputer
            step_ms = pd.Timedelta(frame.index.freq) // pd.Timedelta(milliseconds=1)
            models[name] = model if model.info.columns else model.bound(list(frame), step_ms)
        for seed in options.seed or (0, 1):
            scores = pd.concat({n: score(models[n], Trial.of(frames[n], seed)) for n in frames})
            print(f"{level}, seed {seed}: {summary(scores)}")
            print(scores.unstack().round(2).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
