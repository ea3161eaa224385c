"""The embedded worker beside that of release 0.1.0: `python -m benchmarks.release`.

They take turns on one topic of 1,000 series, each on one torch thread, with a model that the
release trained. The CPU time runs from after the imports to the last commit. For latency each has
both cores. It gets half of the release's rate, and then whole steps, two and one a second.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.stream import backlog, latency_ms
from benchmarks.traffic import rig
from tests.stream.released import extract

TURNS, LATENCY_TURNS = 5, 3

_TRAIN = """
import sys
import numpy as np
from dts_stream import plant
from dts_stream.model.training import train
from dts_stream.windows.batch import Series

values = np.hstack([plant.simulate(8000, seed) for seed in (0, 1)])[:, :7]
names = [f"c{n}" for n in range(7)]
train([Series("unit", 0, values)], names, plant.STEP_MS, budget_s=5).save(sys.argv[1])
"""
_RUN = """
import gc, json, sys, threading, time
from dts_stream.config import load_config
from dts_stream.model.imputer import Imputer
from dts_stream.stream.worker import run_worker

gc.set_threshold(20_000)  # as the command does
Imputer.load(sys.argv[1])
began = time.process_time()
run_worker(sys.argv[1], load_config(**json.loads(sys.argv[2])), True, threading.Event())
print(time.process_time() - began)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        extract(Path(folder))
        model, rates = f"{folder}/model", []

        def python(tree: str, *arguments: str) -> bytes:
            settings = os.environ | {"PYTHONPATH": tree, "OMP_NUM_THREADS": "1"}
            return subprocess.check_output(
                [sys.executable, "-c", *arguments], cwd=tree, env=settings
            )

        python(folder, _TRAIN, model)
        with rig(model=model) as bench:
            work = backlog(bench, 1000, 384)
            trees = folder, str(Path(__file__).parents[1])
            for tree in trees * TURNS:
                config = bench.config(source=work.topic)
                settings = {
                    "kafka": {"bootstrap_servers": bench.address, "group": config.kafka.group},
                    "input": {"topic": work.topic},
                    "output": {"topic": config.output.topic},
                    "metrics": {"port": 0},
                }
                rates.append(work.messages / float(python(tree, _RUN, model, json.dumps(settings))))
            loads = {
                "half load": (np.median(rates[::2]) / 2, 50),
                "two steps a second": (2000, 1000),
                "one step a second": (1000, 1000),
            }
            for load, (rate, at_once) in loads.items():
                waits = [
                    latency_ms(bench, 1000, rate, tree=each, at_once=at_once)
                    for each in trees * LATENCY_TURNS
                ]
                for name, turns in (("released", waits[::2]), ("ours", waits[1::2])):
                    figures = {key: [round(each[key]) for each in turns] for key in turns[0]}
                    print(f"{load}, {name}:", json.dumps(figures), flush=True)
    pairs = np.array(rates).reshape(-1, 2)
    released, ours = np.median(pairs, axis=0).round()
    ratios = sorted((pairs[:, 1] / pairs[:, 0]).round(3).tolist())
    print(
        json.dumps({"released": released, "ours": ours, "ratio": ours / released, "turns": ratios})
    )


if __name__ == "__main__":
    main()
