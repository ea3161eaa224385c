"""Memory, state topic use and restart time at default settings: `python -m benchmarks.soak`.

Every series sends 8 channels each second. Each second the oldest few stop for good and as many
new ones begin, and one gateway repeats its first reading throughout. The worker is the real
command. It is killed at the end of each leg, while the devices wait.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import psutil

from benchmarks.traffic import Rig, rig
from dts_stream.config import Config
from dts_stream.jvm.java import free_port
from dts_stream.state.topic import state_topic
from dts_stream.stream import clients
from dts_stream.stream.source import read_topic
from tests.stream.checks import scrape

CHURN = 0.0005  # the share of the series that is replaced each step
FROZEN = -1


def soak(bench: Rig, series: int, steps: int, legs: int, step_s: float) -> dict[str, object]:
    """Memory is the whole process's, less what it held when idle with the model loaded."""
    from confluent_kafka import Producer  # in C, so that the devices take little of the machine

    config, port = bench.config(), free_port()
    command = [
        *(sys.executable, "-m", "dts_stream", "run", "--model", bench.model),
        *("--bootstrap-servers", bench.address, "--group", config.kafka.group),
        *("--input-topic", config.input.topic, "--output-topic", config.output.topic),
        *("--metrics-port", str(port)),
    ]
    producer, (worker, _) = Producer({"bootstrap.servers": bench.address}), _start(command)
    idle_mb = psutil.Process(worker.pid).memory_info().rss / 1e6
    megabytes, lags, restarts, disk_bytes = [], [], [], 0
    try:
        for leg in np.array_split(np.arange(steps), legs):
            process, began = psutil.Process(worker.pid), time.monotonic()
            for done, step in enumerate(leg.tolist(), 1):
                first = int(step * series * CHURN)
                for unit, at in [(FROZEN, 0), *((n, step) for n in range(first, first + series))]:
                    for key, value, *_ in bench.messages(unit, at):
                        producer.produce(config.input.topic, value, key)
                producer.flush()
                time.sleep(max(began + done * step_s - time.monotonic(), 0))
                megabytes.append(process.memory_info().rss / 1e6)
                lags.append(scrape(port)["dts_lag_messages"])
            disk_bytes += process.io_counters().write_bytes
            worker.kill()
            worker.wait()
            began = time.monotonic()
            worker, line = _start(command)
            restarts.append({"after_steps": step + 1, "s": round(time.monotonic() - began, 1)})
            restarts[-1]["log"] = line
    finally:
        worker.terminate()
        worker.wait()
    tenths = [round(float(part.max())) for part in np.array_split(np.array(megabytes), 10)]
    return {
        "series_seen": first + series + 1,
        "idle_mb": round(idle_mb),
        "peak_mb_by_tenth": tenths,
        "kb_per_live_series": round((max(tenths) - idle_mb) * 1000 / series, 1),
        "worst_lag_messages": max(lags),
        "restarts": restarts,
        "worker_disk_bytes": disk_bytes,
        "state_topic": _state_use(config, series * steps),
    }


def _state_use(config: Config, readings: int) -> dict[str, float]:
    """Before compression. What is live is what compaction leaves."""
    topic, written, sizes = state_topic(config), 0, {}
    for records in read_topic(config.kafka, topic):
        for record in records:
            sizes[record.key] = len(record.value or b"")
            written += sizes[record.key]
    with closing(clients.admin(config.kafka)) as admin:
        folders = (folder for broker in admin.describe_log_dirs() for folder in broker["log_dirs"])
        logs = (each for folder in folders for each in folder["topics"] if each["name"] == topic)
        on_disk = sum(part["partition_size"] for each in logs for part in each["partitions"])
    return {
        "uncompacted_bytes_per_reading": round(written / readings),
        "live_mb": round(sum(sizes.values()) / 1e6),
        "on_broker_mb": round(on_disk / 1e6),
    }


def _start(command: list[str]) -> tuple[subprocess.Popen[str], str]:
    """Returns once the worker has its partitions and has restored its state."""
    worker = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for line in worker.stderr or ():
        if "restored" in line:
            return worker, line.strip()
        print(line, end="", file=sys.stderr)
    raise RuntimeError("the worker did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=720)
    parser.add_argument("--legs", type=int, default=2)
    parser.add_argument("--step-ms", type=int, default=1000)
    parser.add_argument("--bootstrap-servers", help="by default a broker is started")
    options = parser.parse_args()
    with rig(8, options.step_ms, address=options.bootstrap_servers, budget_s=0) as bench:
        figures = soak(bench, options.series, options.steps, options.legs, options.step_ms / 1000)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
