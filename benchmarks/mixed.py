"""A mixed fleet through the real command, with no model and no settings.

    python -m benchmarks.mixed accuracy FILE... [--runner flink] [--kills 5]
    python -m benchmarks.mixed learning FILE
    python -m benchmarks.mixed kinds

The files are those of `benchmarks.accuracy`. Each becomes several devices, whose readings have
jitter and lose 15% of their values.
"""

import argparse
import json
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import dts_stream
from benchmarks import sensors
from benchmarks.fleet import wide_plant
from benchmarks.stream import Backlog, embedded, speed
from benchmarks.traffic import FIRST_MS, Rig, rig
from dts_stream.backtest.patterns import mixed
from dts_stream.config import Config
from dts_stream.formats.encode import Message
from dts_stream.jvm.java import free_port
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.source import read_topic
from tests.stream.checks import as_table, cli, eventually, scrape

DEVICES, STEPS, HIDDEN, JITTER = 3, 1500, 0.15, 0.03


class Device(NamedTuple):
    name: str
    truth: pd.DataFrame
    gappy: pd.DataFrame

    @classmethod
    def of(cls, name: str, truth: pd.DataFrame, rng: np.random.Generator) -> "Device":
        truth = truth.tz_localize("UTC")
        return cls(name, truth, truth.mask(mixed(rng, truth.shape, HIDDEN)))

    def messages(self, rng: np.random.Generator, rows: slice = slice(None)) -> list[Message]:
        step_ms = (self.truth.index[1] - self.truth.index[0]).value / 1e6
        messages = []
        for at, row in self.gappy[rows].dropna(how="all").iterrows():
            time_ms = at.value // 10**6 + round(rng.uniform(-JITTER, JITTER) * step_ms)
            body = {"series": self.name, "time": time_ms} | row.dropna().to_dict()
            messages.append(Message(self.name.encode(), json.dumps(body).encode()))
        return messages

    def score(self, filled: pd.DataFrame, rows: slice = slice(None)) -> dict[str, float]:
        """The error over a straight line's, and the cover, on the values that were hidden."""
        names, filled = list(self.truth), filled.reindex(self.truth.index)
        ours, known = filled[names], self.gappy.notna()
        if not ours.where(known).equals(self.gappy):
            raise RuntimeError(f"a measurement of {self.name} was lost or altered")
        line, scale = self.gappy.interpolate(limit_area="inside"), self.truth.std().replace(0, 1)
        scored = (~known & self.truth.notna() & line.notna() & ours.notna())[rows]
        errors = [
            ((each - self.truth).abs() / scale)[rows][scored].sum(axis=None)
            for each in (ours, line)
        ]
        lo, hi = (filled[[name + end for name in names]].to_numpy() for end in ("__lo", "__hi"))
        inside = ((lo <= self.truth) & (self.truth <= hi))[rows][scored]
        return {
            "vs_linear": errors[0] / errors[1],
            "cover": inside.sum(axis=None) / scored.sum(axis=None),
        }


def _command(config: Config, *options: str, port: int = 0) -> list[str]:
    topics = "--input-topic", config.input.topic, "--output-topic", config.output.topic
    kafka = "--bootstrap-servers", config.kafka.bootstrap_servers, "--group", config.kafka.group
    return cli("run", *kafka, *topics, f"--metrics-port={port}", *options)


def _send(config: Config, messages: list[Message]) -> None:
    with closing(Publisher(config.kafka)) as publisher:
        publisher.send(config.input.topic, messages)
        publisher.wait()


def _windows(config: Config) -> list[dict[str, Any]]:
    return [
        json.loads(r.value)
        for batch in read_topic(config.kafka, config.output.topic)
        for r in batch
    ]


def _filled(windows: list[dict[str, Any]], series: str) -> pd.DataFrame:
    return as_table([window for window in windows if window["series"] == series]).loc[series]


@contextmanager
def _running(config: Config, port: int = 0) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(_command(config, port=port)) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def accuracy(bench: Rig, files: list[Path], runner: str, kills: int, seed: int) -> dict[str, Any]:
    """Over each device's first STEPS steps."""
    rng, config, devices = np.random.default_rng(seed), bench.config(), []
    for path in files:
        frame = sensors.read(path)
        for number, first in enumerate(rng.integers(len(frame) - STEPS, size=DEVICES)):
            devices.append(Device.of(f"{path.stem}-{number}", frame[first : first + STEPS], rng))
    for part in np.array_split(np.arange(STEPS), kills + 1):
        rows = slice(part[0], part[-1] + 1)
        _send(config, [message for device in devices for message in device.messages(rng, rows)])
        if rows.stop < STEPS:
            before = len(_windows(config))
            with _running(config):
                eventually(lambda before=before: len(_windows(config)) > before)
                time.sleep(random.Random(seed + before).uniform(0, 6))
    subprocess.run(_command(config, "--until-end", f"--runner={runner}"), check=True)
    windows = _windows(config)
    table = pd.DataFrame({each.name: each.score(_filled(windows, each.name)) for each in devices}).T
    return {
        "vs_linear": np.exp(np.log(table["vs_linear"]).mean()),
        "worst": table["vs_linear"].max(),
        "cover": [table["cover"].min(), table["cover"].max()],
        "devices": table.round(2).T.to_dict("list"),
    }


def learning(bench: Rig, file: Path, seed: int, pace: float) -> dict[str, Any]:
    """One device, at `pace` steps a second. Halfway, its channels trade places and signs.

    Each stretch's error is set beside that of `train` at its defaults, on all the rows before the
    stretch that are of the same behaviour, and beside the pretrained model's.
    """
    rng, config, frame = np.random.default_rng(seed), bench.config(), sensors.read(file)[:18_000]
    drift = len(frame) // 2
    scaled = ((frame - frame.mean()) / frame.std())[drift:].to_numpy()
    scaled = np.roll(scaled, 1, axis=1) * np.where(np.arange(frame.shape[1]) % 2, -1, 1)
    frame.iloc[drift:] = scaled * frame.std().to_numpy() + frame.mean().to_numpy()
    device = Device.of(file.stem, frame, rng)
    with _running(config, port := free_port()):
        for first in range(0, len(frame), 250):
            _send(config, device.messages(rng, slice(first, first + 250)))
            eventually(lambda first=first: first or _windows(config))
            time.sleep(250 / pace)
        contests = scrape(port)["dts_refits_total"]
    subprocess.run(_command(config, "--until-end"), check=True)
    windows = _windows(config)
    ours, pretrained = _filled(windows, device.name), dts_stream.load().fill(device.gappy)
    stretches = {
        "first": (slice(0, 0), slice(0, 500)),
        "before_the_drift": (slice(0, drift - 2000), slice(drift - 2000, drift - 50)),
        "just_after": (slice(0, 0), slice(drift, drift + 500)),
        "last": (slice(drift, -2000), slice(-2000, None)),
    }
    swaps = len({window["model"] for window in windows}) - 1
    figures: dict[str, Any] = {"contests": contests, "won": swaps}
    for name, (history, rows) in stretches.items():
        fills = {"stream": ours, "pretrained": pretrained}
        if len(device.gappy[history]):
            fills["trained"] = dts_stream.train(device.gappy[history]).fill(device.gappy)
        figures[name] = {how: device.score(fill, rows)["vs_linear"] for how, fill in fills.items()}
    return figures


def kinds(bench: Rig, series: int = 10_000, steps: int = 96) -> dict[str, float]:
    """Messages per CPU-second, learning included, for a fleet of one kind and for one of 50."""
    values, figures = wide_plant(4096, 7, seed=1).tolist(), {}
    hidden = (np.random.default_rng(0).random((4096, 7)) < 0.1).tolist()
    for count in (1, 50):
        config = bench.config()
        for step in range(steps):
            batch = []
            for unit in range(series):
                row, key = (unit * 131 + step) % 4096, f"unit-{unit}"
                cells = zip(values[row], hidden[row], strict=True)
                body = {
                    f"k{unit % count}c{n}": value
                    for n, (value, lost) in enumerate(cells)
                    if not lost
                }
                body |= {
                    "series": key,
                    "time": FIRST_MS // 60_000 // 96 * 96 * 60_000 + step * 60_000,
                }
                batch.append(Message(key.encode(), json.dumps(body).encode()))
            _send(config, batch)
        work = Backlog(config.input.topic, "json", series * steps)
        figures[f"{count}_kinds"] = speed(bench, discovering, work).per_cpu_second
    return figures | {"ratio": figures["50_kinds"] / figures["1_kinds"]}


def discovering(_: str, config: Config, work: Backlog) -> Any:
    return embedded([], config, work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("accuracy", "learning", "kinds"))
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--runner", default="embedded")
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pace", type=float, default=30, help="steps a second, for learning")
    parser.add_argument("--bootstrap-servers", help="by default a broker is started")
    options = parser.parse_args()
    with rig(address=options.bootstrap_servers, budget_s=0) as bench:
        if options.part == "accuracy":
            figures = accuracy(bench, options.files, options.runner, options.kills, options.seed)
        elif options.part == "learning":
            figures = learning(bench, options.files[0], options.seed, options.pace)
        else:
            figures = kinds(bench)
    print(json.dumps(json.loads(json.dumps(figures), parse_float=lambda x: round(float(x), 3))))


if __name__ == "__main__":
    main()
