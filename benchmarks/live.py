"""Live rows: the wait for each, and their cost. `python -m benchmarks.live [PART ...]`.

Devices report in step, once a second, to `dts-stream run` at default settings. A tenth of the
values are missing. Each series first sends history, so that its context is full.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import numpy as np
import psutil
from confluent_kafka import Producer  # in C, so that the devices take little of the machine

from benchmarks.traffic import Rig, rig
from dts_stream.config import Config
from dts_stream.stream.source import read_topic

HISTORY, WARM_STEPS, STEPS = 128, 16, 96
LOST = 0.02  # of the messages


@contextmanager
def job(bench: Rig, live: str, *options: str) -> Iterator[tuple[Config, psutil.Popen]]:
    config = bench.config()
    run = psutil.Popen(bench.command(config, *options, *(("--live-topic", live) if live else ())))
    try:
        yield config, run
    finally:
        run.terminate()
        run.wait()


def drive(
    bench: Rig, config: Config, run: psutil.Popen, series: int, lost: float, backlog: int = 0
):
    """Gives when each message was sent, by series and step, and the job's CPU time for them."""
    producer, rng = (
        Producer({"bootstrap.servers": bench.address, "linger.ms": 2}),
        np.random.default_rng(0),
    )
    bench.first_step, sent_ms = 0, {}

    def send(batch: list[Any]) -> None:
        for key, value, *_ in batch:
            producer.produce(config.input.topic, value, key)
        producer.flush()

    for step in range(int(time.time()) - HISTORY, int(time.time())):
        send([bench.messages(unit, step)[0] for unit in range(series)])
    while not any(read_topic(config.kafka, config.output.topic, 1)):
        time.sleep(1)
    first, began_s = int(time.time()) + WARM_STEPS, 0.0
    old = [bench.messages(-1, first - 2 * backlog + n)[0] for n in range(backlog)]
    for step in range(first - WARM_STEPS + 1, first + STEPS):
        units = np.flatnonzero(rng.random(series) >= lost).tolist()
        batch = [bench.messages(unit, step)[0] for unit in units]
        if step == first:
            began_s = sum(run.cpu_times()[:2])
        if step == first + STEPS // 2 and old:
            time.sleep(max(step - 0.3 - time.time(), 0))
            send(old)
        time.sleep(max(step - time.time(), 0))
        if step >= first:
            sent_ms |= dict.fromkeys(((f"unit-{u}", step) for u in units), time.time() * 1000)
        send(batch)
    time.sleep(0.99 - time.time() % 1)
    cpu_s = sum(run.cpu_times()[:2]) - began_s
    time.sleep(6)
    return sent_ms, cpu_s


def waits(bench: Rig, series: int, *options: str, backlog: int = 0) -> dict[str, float]:
    """To the broker's taking a step's first row: from its reading, or from a missed step's time."""
    live = bench.config().output.topic
    with job(bench, live, *options) as (config, run):
        sent_ms, _ = drive(bench, config, run, series, LOST, backlog)
    taken_ms: dict[tuple[str, int], float] = {}
    measured_ms, rows = dict(taken_ms), 0
    for record in (each for batch in read_topic(config.kafka, live) for each in batch):
        row = json.loads(record.value)
        place = row["series"], int(datetime.fromisoformat(row["time"]).timestamp())
        taken_ms.setdefault(place, record.timestamp)
        if "measured" in row.values():
            measured_ms.setdefault(place, record.timestamp)
        rows += place in sent_ms
    places = [(f"unit-{u}", step) for step in {step for _, step in sent_ms} for u in range(series)]
    # A row that never came counts as an endless wait.
    read = [measured_ms.get(place, np.inf) - at for place, at in sent_ms.items()]
    missed = [taken_ms.get(p, np.inf) - p[1] * 1000 for p in places if p not in sent_ms]
    return {
        f"{name}_p{rank}_ms": round(float(np.percentile(each, rank, method="higher")), 0)
        for name, each in (("reading", read), ("missed", missed))
        for rank in (50, 99, 100)
    } | {"rows_a_reading": round(rows / len(sent_ms), 3)}


def cost(bench: Rig, series: int = 1000) -> dict[str, float]:
    """Messages per CPU-second, in real time, since a backlog would give no live rows."""
    rates = {}
    for name, live in (("without", ""), ("with", bench.config().output.topic)):
        with job(bench, live) as (config, run):
            sent_ms, cpu_s = drive(bench, config, run, series, 0)
        rates[name] = round(len(sent_ms) / cpu_s)
    return rates | {"ratio": round(rates["with"] / rates["without"], 3)}


def main(parts: list[str]) -> None:
    with rig(step_ms=1000) as bench:
        runs = {
            "300": lambda: waits(bench, 300),
            "1000": lambda: waits(bench, 1000),
            "backlog": lambda: waits(bench, 300, backlog=10_000),
            "flink": lambda: waits(bench, 300, "--runner", "flink"),
            "flink-1000": lambda: waits(bench, 1000, "--runner", "flink"),
            "cost": lambda: cost(bench),
        }
        for name in parts or runs:
            print(name, json.dumps(runs[name]()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
