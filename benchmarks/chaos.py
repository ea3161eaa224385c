"""Kill a job again and again on real Kafka, and check that nothing was lost.

    python -m benchmarks.chaos --kills 100
    python -m benchmarks.chaos --kills 20 --runner flink

Between kills a disorderly fleet sends readings and backlogs, the broker is killed and started, and
retention deletes what is committed. Embedded, workers join and leave. On Flink, every other kill
is of the Python worker alone, from which Flink restores its own checkpoint.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from dts_stream import plant
from dts_stream.jvm.broker import Broker
from dts_stream.jvm.java import free_port
from dts_stream.model.training import train
from dts_stream.windows.batch import Series
from tests.beam.support import WORKER
from tests.stream.checks import QUICK_STEP_MS, cli, eventually, scrape
from tests.stream.devices import BROKER, SETTINGS, Devices, launcher, topics_on


class Embedded:
    def __init__(self, stack: ExitStack, run: list[object], rng: random.Random) -> None:
        self._launch, self._run, self._rng = stack.enter_context(launcher()), run, rng
        self._workers: list = []

    def start(self, events: Counter[str]) -> None:
        wanted = self._rng.choice([1, 1, 2, 3])
        events["joins"] += max(wanted - max(len(self._workers), 1), 0)
        while len(self._workers) < wanted:
            self._workers.append(self._launch(*self._run))
        eventually(lambda: any(scrape(port).get("dts_messages_total") for _, port in self._workers))

    def kill(self) -> None:
        assert all(process.is_alive() for process, _ in self._workers), "a worker ended by itself"
        self._workers.pop(self._rng.randrange(len(self._workers)))[0].kill()


class Flink:
    def __init__(self, stack: ExitStack, run: list[object], rng: random.Random) -> None:
        self._stack, self._pool, self._kills = stack, str(free_port()), 0
        options = "--runner=flink", "--checkpointing_interval=1000", "--metrics-port=0"
        external = "--environment_type=EXTERNAL", f"--environment_config=127.0.0.1:{self._pool}"
        self._command = cli(*run, *options, *external)
        self._job: subprocess.Popen[bytes] | None = None
        self._worker: subprocess.Popen[bytes] | None = None

    def start(self, events: Counter[str]) -> None:
        self._worker = self._start([sys.executable, "-c", WORKER, self._pool])
        assert self._worker.stdout and self._worker.stdout.readline()
        self._job = self._job or self._start(self._command)

    def kill(self) -> None:
        assert self._job and self._worker and self._job.poll() is None, "the job ended by itself"
        self._kills += 1
        if not self._kills % 2:
            self._job.kill()
            self._job = None
        self._worker.kill()
        self._worker.wait()

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._stack.callback(process.kill)
        return process


def chaos(kills: int, runner: str, seed: int, folder: Path) -> dict[str, int]:
    history = [Series("pump", 0, plant.simulate(1500))]
    train(history, plant.CHANNELS, QUICK_STEP_MS, budget_s=0).save(folder / "model")
    (folder / "dts.toml").write_text(SETTINGS)
    rng, devices, events = random.Random(seed), Devices(), Counter[str]()
    with Broker(folder / "kafka", properties=BROKER) as broker:
        topics = topics_on(broker.address, 5)
        run = ["run", "--model", folder / "model", *topics.options, "--config", folder / "dts.toml"]
        with ExitStack() as stack:
            job = (Flink if runner == "flink" else Embedded)(stack, run, rng)
            for number in range(kills):
                batch, keyed = devices.round(number), rng.random() < 0.7
                topics.send(batch[:300], keyed)
                job.start(events)
                if runner == "flink" or rng.random() < 0.3:
                    eventually(topics.has_committed_all, 240)
                if number % 10 == 5:
                    broker.stop(kill=True)
                    broker.start()
                    events["broker_kills"] += 1
                topics.send(batch[300:], keyed)
                time.sleep(rng.uniform(0, 1.5))
                job.kill()
                events["kills"] += 1
                if rng.random() < 0.3 and (committed := topics.committed()):
                    topics.delete_input({n: at.offset for n, at in committed.items()})
                    events["deletions"] += 1
        topics.send(devices.rest())
        subprocess.run(cli(*run, "--metrics-port=0", "--until-end"), check=True)
        windows = devices.check(topics)
    return {**events, "readings": len(devices.valid), "windows": len(windows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--runner", choices=("embedded", "flink"), default="embedded")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dts-chaos-") as folder:
        print(json.dumps(chaos(options.kills, options.runner, options.seed, Path(folder))))


if __name__ == "__main__":
    main()
