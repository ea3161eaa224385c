"""Kafka to Kafka on a local Flink, beside the embedded worker: part of `benchmarks.speed`.

Both run as `dts-stream run` with default settings, Flink's checkpoints included, on one torch
thread. After a warm-up, each is sent the same messages as fast as they can be produced. The CPU
time is that of the command and its JVM, until the last message is committed as dealt with.
"""

import os
import time
from contextlib import closing
from typing import Any

import psutil

from benchmarks.traffic import Rig
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher

WARM_STEPS = 96


def steady(bench: Rig, series: int, steps: int, *options: str) -> dict[str, float]:
    config = bench.config()
    run = psutil.Popen(bench.command(config, *options), env=os.environ | {"OMP_NUM_THREADS": "1"})
    publisher = Publisher(config.kafka)
    consumer = clients.consumer(config.kafka, group_id=config.kafka.group)

    def feed(stretch: range) -> None:
        for step in stretch:
            batch = [m for unit in range(series) for m in bench.messages(unit, step)]
            publisher.send(config.input.topic, batch)
            publisher.wait()
        for key, end in clients.end_offsets(consumer, config.input.topic).items():
            while (consumer.committed(key) or 0) < end:
                if run.poll() is not None:
                    raise RuntimeError(f"the run ended with status {run.returncode}")
                time.sleep(0.1)

    def used() -> tuple[float, float]:
        return sum(run.cpu_times()[:2]), sum(sum(c.cpu_times()[:2]) for c in run.children(True))

    with closing(publisher), closing(consumer):
        try:
            feed(range(WARM_STEPS))
            before, began = used(), time.perf_counter()
            feed(range(WARM_STEPS, WARM_STEPS + steps))
            wall_s, after = time.perf_counter() - began, used()
            memory = sum(each.memory_info().rss for each in (run, *run.children(True)))
            time.sleep(10)
            idle_s = sum(used()) - sum(after)
        finally:
            run.terminate()
            run.wait()
    python_s, java_s = after[0] - before[0], after[1] - before[1]
    return {
        "per_cpu_second": series * steps / (python_s + java_s),
        "per_second": series * steps / wall_s,
        "java_share_of_cpu": java_s / (python_s + java_s),
        "idle_cores": idle_s / 10,
        "memory_mb": memory / 1e6,
    }


def headline(bench: Rig, series: int = 1000, steps: int = 576) -> dict[str, Any]:
    embedded, flink = (steady(bench, series, steps, *o) for o in ((), ("--runner", "flink")))
    ratio = flink["per_cpu_second"] / embedded["per_cpu_second"]
    return {"embedded": embedded, "flink": flink, "flink_vs_embedded": ratio}
