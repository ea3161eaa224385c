"""Every interface, timed beside its peer: `python -m benchmarks.speed [PART...]`.

`model` and `scaling` need neither Beam nor Kafka, and use CUDA where there is one.
"""

import argparse
import importlib.util
import json
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import peers
from benchmarks.fleet import MISSING, wide_plant
from dts_stream import plant
from dts_stream.config.windows import WindowConfig
from dts_stream.filling import fill_spans, forecast_spans
from dts_stream.model.devices import pick_device
from dts_stream.model.imputer import Imputer
from dts_stream.model.training import train
from dts_stream.nowcasting import history_steps, nowcast
from dts_stream.windows.batch import Layout, Series, Spans

CHANNELS, MILLION = 7, 1_000_000
WINDOWS = WindowConfig()


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median wall time."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


@cache
def trained(channels: int, preset: str = "default", device: str | None = None) -> Imputer:
    """Briefly, since speed does not depend on the weights."""
    history = [Series("", plant.FIRST_STEP, wide_plant(6000, channels, seed=0))]
    names = [f"c{n}" for n in range(channels)]
    budget_s = 0 if preset == "default" else 60
    return train(
        history, names, plant.STEP_MS, budget_s=budget_s, max_steps=10, preset=preset, device=device
    )


def gappy(rows: int, channels: int = CHANNELS, missing: float = MISSING) -> np.ndarray:
    values = wide_plant(rows, channels, seed=1)
    return np.where(np.random.default_rng(0).random(values.shape) < missing, np.nan, values)


def spans(model: Imputer, rows: int, missing: float = MISSING) -> Spans:
    layout = Layout.of(WINDOWS, model.info.context)
    values = gappy(rows + layout.span, len(model.info.channels), missing)
    start = np.arange(0, rows, layout.window)
    return Spans(layout, plant.FIRST_STEP + start, values[start[:, None] + np.arange(layout.span)])


def fill_rate(model: Imputer, rows: int, missing: float = MISSING, repeats: int = 3) -> float:
    batch = spans(model, rows, missing)

    def work() -> None:
        if reason := next(filter(None, fill_spans(model, batch, WINDOWS.max_gap).fallback), None):
            raise RuntimeError(reason)

    return rows / seconds(work, repeats)


def live_rate(model: Imputer, rows: int = 300) -> float:
    """Live rows a second, in batches of so many, of which every fourth has a forecast."""
    layout, start = Layout(history_steps(model.info.context) - 1, 1, 0), np.arange(rows) * 7
    values = gappy(start[-1] + layout.span, len(model.info.channels))
    batch = Spans(layout, plant.FIRST_STEP + start, values[start[:, None] + np.arange(layout.span)])
    asked = np.arange(rows) % 4 == 0
    return rows / seconds(
        lambda: nowcast(model, batch, WINDOWS.max_gap, WINDOWS.horizon, asked), 21
    )


def saits_rate(rows: int, channels: int = CHANNELS) -> float:
    impute, values = peers.saits(channels, str(pick_device())), gappy(rows + peers.LENGTH, channels)
    windows = values[np.arange(0, rows, peers.STRIDE)[:, None] + np.arange(peers.LENGTH)]
    # In pieces, since one call slows as its results pile up.
    pieces = np.array_split(windows, -(-len(windows) // 2048))
    return rows / seconds(lambda: [impute(piece) for piece in pieces])


def model_alone() -> dict[str, Any]:
    """Rows a second, and how near that is to the machine's rate at plain matrix products."""
    model, device = trained(CHANNELS), pick_device()
    rows = MILLION if device.type == "cuda" else 256_000
    ours, paper = fill_rate(model, rows), fill_rate(trained(CHANNELS, "paper"), 1024, repeats=1)
    # On the CPU, in a batch that stays on this thread and with the library that the counter sees.
    counted = trained(CHANNELS, device="cpu")
    with FlopCounterMode(display=False) as counter:
        fill_spans(counted, spans(model, 480), WINDOWS.max_gap)
    square = torch.randn(2048, 2048, device=device)
    peak = 2 * 2048**3 / seconds(lambda: float((square @ square)[0, 0]), 9)
    figures = {"device": str(device), "rows_per_s": ours, "paper": paper, "vs_paper": ours / paper}
    figures["flop_per_row"], figures["peak_gflops"] = counter.get_total_flops() / 480, peak / 1e9
    figures["half_missing_rows_per_s"] = fill_rate(model, rows // 4, missing=0.5)
    if importlib.util.find_spec("pypots"):
        figures["saits"] = saits_rate(rows // 2)
    return figures


def scaling() -> dict[str, Any]:
    """The model's cost by channels, share missing and batch size."""
    model = trained(CHANNELS)
    many, one = spans(model, 64_000), spans(model, WINDOWS.window)
    figures: dict[str, Any] = {
        f"cells_per_s_{count}_channels_{missing:.0%}": count
        * fill_rate(trained(count), 448_000 // count // 32 * 32, missing)
        for count in (1, 7, 30, 100)
        for missing in (0.1, 0.5)
    }
    figures["one_window_ms"] = 1e3 * seconds(lambda: fill_spans(model, one, WINDOWS.max_gap), 51)
    ahead = seconds(lambda: forecast_spans(model, many, WINDOWS.horizon, WINDOWS.max_gap))
    figures["forecasts_per_s"] = len(many) / ahead
    figures["live_rows_per_s"] = live_rate(model)
    figures["generated_per_s"] = 2000 / seconds(lambda: model.generate(2000))
    return figures


def files() -> dict[str, Any]:
    """The commands, start-up included unless said, and the DataFrame calls."""
    import pandas as pd

    from benchmarks.large_file import run, write
    from dts_stream.api import Model

    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        small, large, half, fleet, out = (Path(scratch, f"{name}.parquet") for name in "slhfo")
        text, folder = Path(scratch, "l.csv"), Path(scratch, "model")
        write(small, WINDOWS.window, 1)
        write(large, MILLION, 1)
        write(half, MILLION, 1, missing=0.5)
        write(fleet, MILLION, 100_000)
        frame = pd.read_parquet(large)
        frame.to_csv(text, index=False)
        figures["train_budget_10_s"] = run("train", large, "--out", folder, "--budget", 10).wall_s
        with_model = "--model", folder, "--out", out

        def command(*arguments: object, repeats: int = 1) -> float:
            return seconds(lambda: run(*arguments), repeats)

        figures["help_s"] = command("--help")
        figures["fill_one_window_s"] = start_up = command("fill", small, *with_model, repeats=3)
        rate = MILLION / (command("fill", large, *with_model, repeats=3) - start_up)
        figures["parquet_rows_per_s"], figures["saits_rows_per_s"] = rate, saits_rate(MILLION)
        figures["vs_saits"] = rate / figures["saits_rows_per_s"]
        rate = MILLION / (command("fill", half, *with_model, repeats=3) - start_up)
        figures["half_missing_rows_per_s"] = rate
        figures["half_missing_vs_saits"] = rate / figures["saits_rows_per_s"]
        took = command("fill", text, "--model", folder, "--out", out.with_suffix(".csv"))
        figures["csv_rows_per_s"] = MILLION / (took - start_up)
        figures["fill_100000_series_s"] = command("fill", fleet, *with_model)
        for name, source in (("one_window", small), ("million", large), ("100000_series", fleet)):
            figures[f"forecast_{name}_s"] = command("forecast", source, "--horizon=12", *with_model)
        figures["generate_1000_s"] = command("generate", "--count=1000", *with_model)
        report = "--model", folder, "--report", out.with_suffix(".html")
        figures["evaluate_million_s"] = command("evaluate", large, *report)
        model, window = Model.load(folder), frame[: WINDOWS.window]
        figures["frame_fill_one_window_ms"] = 1e3 * seconds(lambda: model.fill(window), 11)
        figures["frame_forecast_ms"] = 1e3 * seconds(lambda: model.forecast(window, 12), 11)
        figures["frame_fill_rows_per_s"] = MILLION / seconds(lambda: model.fill(frame), 1)
    return figures


def on_kafka(module: str, function: str) -> Callable[[], Any]:
    def part() -> Any:
        from benchmarks.traffic import rig

        with rig(budget_s=5) as bench:
            return getattr(importlib.import_module(f"benchmarks.{module}"), function)(bench)

    return part


PARTS = {
    "model": model_alone,
    "scaling": scaling,
    "files": files,
    "stream": on_kafka("stream", "headline"),
    "latency": on_kafka("stream", "latency"),
    "formats": on_kafka("formats", "by_format"),
    "series": on_kafka("stream", "by_series"),
    "flink": on_kafka("flink", "headline"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    for name in parser.parse_args().parts or PARTS:
        figures = json.loads(json.dumps(PARTS[name]()), parse_float=lambda x: round(float(x), 2))
        print(json.dumps({name: figures}, indent=1), flush=True)


if __name__ == "__main__":
    main()
