"""Memory under key churn, and the time that a restart takes: `python -m benchmarks.soak`.

Every series sends 8 channels each second. Each second the oldest few stop for good and as many
new ones begin. The worker is the real command, with `limits.expire_s` cut so that series expire.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks.traffic import Rig, rig
from dts_stream.jvm.java import free_port
from dts_stream.stream import clients
from tests.stream.checks import scrape

EXPIRE_S = 30
CHURN = 0.001  # the share of the series that is replaced each step


def soak(bench: Rig, series: int, steps: int, step_s: float = 1.0) -> dict[str, object]:
    """Memory is the whole process's, less what it held when idle with the model loaded."""
    config, port = bench.config(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder) / "dts.toml"
        settings.write_text(f"[limits]\nexpire_s = {EXPIRE_S * step_s}\n")
        command = [
            *(sys.executable, "-m", "dts_stream", "run", "--model", bench.model),
            *("--bootstrap-servers", bench.address, "--group", config.kafka.group),
            *("--input-topic", config.input.topic, "--output-topic", config.output.topic),
            *("--config", str(settings), "--metrics-port", str(port)),
        ]
        worker, _ = _start(command)
        try:
            process, megabytes, lags = psutil.Process(worker.pid), [], []
            idle_mb = process.memory_info().rss / 1e6
            with closing(clients.Publisher(config.kafka)) as publisher:
                began = time.monotonic()
                for step in range(steps):
                    first = int(step * series * CHURN)
                    for unit in range(first, first + series):
                        publisher.send(config.input.topic, bench.messages(unit, step))
                    publisher.wait()
                    time.sleep(max(began + (step + 1) * step_s - time.monotonic(), 0))
                    megabytes.append(process.memory_info().rss / 1e6)
                    lags.append(scrape(port)["dts_lag_messages"])
            held, seconds = scrape(port)["dts_series"], time.monotonic() - began
        finally:
            worker.kill()
            worker.wait()
        began = time.monotonic()
        worker, line = _start(command)
        restart_s = time.monotonic() - began
        worker.terminate()
        worker.wait()
    tenths = [round(float(part.max())) for part in np.array_split(np.array(megabytes), 10)]
    return {
        "seconds": round(seconds),
        "series_seen": first + series,
        "series_held": held,
        "idle_mb": round(idle_mb),
        "peak_mb_by_tenth": tenths,
        "kb_per_series": round((max(tenths) - idle_mb) * 1000 / held, 1),
        "worst_lag_messages": max(lags),
        "restart_after_kill_s": round(restart_s, 1),
        "restart": line,
    }


def _start(command: list[str]) -> tuple[subprocess.Popen[str], str]:
    """Returns once the worker has its partitions and has rebuilt its state."""
    worker = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for line in worker.stderr or ():
        if "rebuilt" in line:
            return worker, line.strip()
        print(line, end="", file=sys.stderr)
    raise RuntimeError("the worker did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--step-ms", type=int, default=1000)
    parser.add_argument("--bootstrap-servers", help="by default a broker is started")
    options = parser.parse_args()
    with rig(8, options.step_ms, address=options.bootstrap_servers, budget_s=10) as bench:
        figures = soak(bench, options.series, options.steps, options.step_ms / 1000)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
