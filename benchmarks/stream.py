"""The embedded worker, Kafka to Kafka, beside its peers: parts of `benchmarks.speed`.

Each contestant runs in a process of its own on one torch thread, and reads the same topic. Its
CPU time covers all its threads, from after its imports and model load to its last acknowledgement.
For full load and for latency the worker has every core, as it does by default.
"""

import json
import multiprocessing
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing
from datetime import datetime
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.traffic import Rig
from dts_stream.config import Config
from dts_stream.model.folder import read_info
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.source import read_topic

SAITS_WINDOW = 48
LATENCY_S = 20
CORES = os.cpu_count() or 1
_SPAWN = multiprocessing.get_context("spawn")


class Speed(NamedTuple):
    per_cpu_second: float
    per_second: float


class Backlog(NamedTuple):
    topic: str
    format: str
    messages: int


def backlog(
    bench: Rig, series: int, steps: int, format: str = "json", write: Any = None
) -> Backlog:
    """Fill a topic, step by step across all series, with 10% of the values missing.

    `write` encodes a message's fields in another way than JSON.
    """
    config, count = bench.config(format), 0
    with closing(Publisher(config.kafka)) as publisher:
        for step in range(steps):
            batch = [m for unit in range(series) for m in bench.messages(unit, step, format)]
            if write:
                batch = [each._replace(value=write(json.loads(each.value))) for each in batch]
            publisher.send(config.input.topic, batch)
            if (count + len(batch)) // 20_000 > count // 20_000:
                publisher.wait()
            count += len(batch)
        publisher.wait()
    return Backlog(config.input.topic, format, count)


def speed(
    bench: Rig,
    contestant: Callable[..., Callable[[], object]],
    work: Backlog,
    cores: int = 1,
    **sections: Any,
) -> Speed:
    """Time `embedded`, `quix_saits` or `bare_client` on a backlog."""
    config = bench.config(work.format, work.topic, **sections)
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        cpu_s, wall_s = pool.submit(_timed, cores, contestant, bench.model, config, work).result()
    if not _output(config):
        raise RuntimeError(f"{contestant.__name__} wrote nothing")
    return Speed(work.messages / cpu_s, work.messages / wall_s)


def _timed(cores: int, contestant: Callable[..., Any], *arguments: object) -> tuple[float, float]:
    os.environ["OMP_NUM_THREADS"] = str(cores)
    # Quix keeps its state in the working directory.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run = contestant(*arguments)
        cpu, wall = time.process_time(), time.perf_counter()
        run()
        return time.process_time() - cpu, time.perf_counter() - wall


def embedded(model: str | list[str], config: Config, _: Backlog) -> Callable[[], object]:
    """Default settings: context, intervals, forecasts and the self-audit are all paid for."""
    from dts_stream.model.imputer import Imputer
    from dts_stream.stream.worker import run_worker

    Imputer.load(model) if isinstance(model, str) else Imputer.load()
    import_module("dts_stream.fleet.models")
    return lambda: run_worker(model, config, True, threading.Event())


def bare_client(_: str, config: Config, work: Backlog) -> Callable[[], object]:
    """The limit: consume everything, and pass on one message a window, unread."""

    def run() -> None:
        consumer, producer = clients.consumer(config.kafka), clients.producer(config.kafka)
        consumer.assign(list(clients.end_offsets(consumer, work.topic)))
        left = work.messages
        while left:
            for records in consumer.poll(100, 4096).values():
                left -= len(records)
                for record in records[:: config.windows.window]:
                    producer.send(config.output.topic, record.value, record.key)
        producer.close()
        consumer.close()

    return run


def quix_saits(model: str, config: Config, work: Backlog) -> Callable[[], object]:
    """Tumbling windows of 48 steps, which SAITS fills in batches, at its most efficient."""
    from quixstreams import Application
    from quixstreams.sinks import BatchingSink
    from quixstreams.utils.json import dumps

    from benchmarks.peers import saits

    info = read_info(model)
    impute, left = saits(len(info.channels)), work.messages
    app = Application(
        config.kafka.bootstrap_servers,
        consumer_group=config.kafka.group,
        auto_offset_reset="earliest",
        loglevel="ERROR",
    )
    producer = app.get_producer()

    class Fill(BatchingSink):
        def write(self, batch: Any) -> None:
            windows = list(batch)
            values = np.full((len(windows), SAITS_WINDOW, len(info.channels)), np.nan, np.float32)
            for grid, window in zip(values, windows, strict=True):
                steps, rows = zip(*window.value["value"], strict=True)
                grid[np.array(steps) % SAITS_WINDOW] = np.array(rows, np.float32)
            for window, filled in zip(windows, impute(values).tolist(), strict=True):
                message = {"start": window.value["start"], "values": filled}
                producer.produce(config.output.topic, dumps(message), window.key)
            producer.flush()

    def time_ms(value: dict[str, Any], *_: object) -> int:
        return int(datetime.fromisoformat(value["time"]).timestamp() * 1000)

    def row(value: dict[str, Any], _key: object, at_ms: int, _headers: object) -> list[Any]:
        nonlocal left
        if not (left := left - 1):
            app.stop()
        return [at_ms // info.step_ms, [value.get(name) for name in info.channels]]

    readings = app.dataframe(app.topic(work.topic, timestamp_extractor=time_ms))
    windows = readings.apply(row, metadata=True).tumbling_window(SAITS_WINDOW * info.step_ms)
    windows.collect().final().sink(Fill())
    return app.run


def latency_ms(
    bench: Rig,
    series: int,
    rate: float,
    staggered: bool = False,
    tree: str = ".",
    at_once: int = 50,
) -> dict[str, float]:
    """From sending the reading that closes a window to the broker's taking that window.

    Windows are aligned to the epoch, so devices that keep time all close theirs in the same step.
    `staggered` spreads their clocks over a window instead, which evens out the model's load.
    Each series' first window warms the worker up, and is not counted. The worker's source is in
    `tree`. Messages are sent so many `at_once`.
    """
    from confluent_kafka import Producer  # in C, so that the devices take little of the machine

    config = bench.config()
    size, lookahead = config.windows.window, config.windows.lookahead
    steps = max(int(LATENCY_S * rate / series), 4 * size + lookahead)
    ahead = [unit % size * staggered for unit in range(series)]
    plan = [(unit, step + ahead[unit]) for step in range(steps) for unit in range(series)]
    batch = [bench.messages(unit, step)[0] for unit, step in plan]
    sent_ms = np.zeros(len(plan))
    producer = Producer({"bootstrap.servers": bench.address, "linger.ms": 5})
    worker = subprocess.Popen(bench.command(config), cwd=tree)

    def wait_for(windows: int) -> None:
        producer.flush()
        time.sleep(1)
        while len(_output(config)) < windows:
            if worker.poll() is not None:
                raise RuntimeError(f"the worker ended with status {worker.returncode}")
            time.sleep(1)

    try:
        for step in range(2 * size):
            for key, value, *_ in bench.messages(-1, step):
                producer.produce(config.input.topic, value, key)
        wait_for(1)
        began = time.perf_counter()
        for first in range(0, len(batch), at_once):
            time.sleep(max(began + first / rate - time.perf_counter(), 0))
            sent_ms[first : first + at_once] = time.time() * 1000
            for key, value, *_ in batch[first : first + at_once]:
                producer.produce(config.input.topic, value, key)
            producer.poll(0)
        offered = len(batch) / (time.perf_counter() - began)
        wait_for(1 + sum((steps - 1 + lead - lookahead) // size for lead in ahead))
    finally:
        worker.terminate()
        worker.wait()
    delays = []
    for record in _output(config):
        window = json.loads(record.value)
        start_ms = int(datetime.fromisoformat(window["start"]).timestamp() * 1000)
        if start := start_ms // bench.info.step_ms - bench.first_step:
            unit, closing_step = int(window["series"].split("-")[-1]), start + size + lookahead
            delays.append(record.timestamp - sent_ms[(closing_step - ahead[unit]) * series + unit])
    p50, p99 = np.percentile(delays, [50, 99]).tolist()
    return {"p50_ms": p50, "p99_ms": p99, "messages_per_second": offered}


def _output(config: Config) -> list[Any]:
    return [record for batch in read_topic(config.kafka, config.output.topic) for record in batch]


def headline(bench: Rig, steps: int = 384) -> dict[str, float]:
    """1,000 series: messages per CPU-second beside the peers, as the median of three turns each.

    Quix has no flush and so leaves each series' last window unfilled, which favours it a little.
    """
    work, contestants = backlog(bench, 1000, steps), (embedded, quix_saits, bare_client)
    turns = [[speed(bench, one, work).per_cpu_second for one in contestants] for _ in range(3)]
    figures = dict(zip((one.__name__ for one in contestants), np.median(turns, 0), strict=True))
    return figures | {"vs_quix": figures["embedded"] / figures["quix_saits"]}


def latency(bench: Rig, steps: int = 384) -> dict[str, Any]:
    """At half of full load, which is the rate at which the worker clears a backlog."""
    full = speed(bench, embedded, backlog(bench, 1000, steps), CORES).per_second
    figures = {f"{n}_in_step": latency_ms(bench, n, full / 2) for n in (1000, 500, 100)}
    return figures | {"1000_staggered": latency_ms(bench, 1000, full / 2, staggered=True)}


def by_series(bench: Rig, counts: tuple[int, ...] = (10, 100_000)) -> dict[int, float]:
    """Messages per CPU-second. Each series sends at least one whole window."""
    return {
        count: speed(bench, embedded, backlog(bench, count, max(320_000 // count, 32)))[0]
        for count in counts
    }
