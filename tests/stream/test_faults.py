"""A disorderly stream through workers that are killed, joined and cut off from their broker."""

import json
import multiprocessing
import random
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from dts_stream import plant
from dts_stream.formats.times import format_time
from dts_stream.jvm.java import free_port
from tests.stream.checks import (
    QUICK_STEP_MS,
    Topics,
    call_cli,
    eventually,
    given,
    highest,
    measurements,
    messages,
    scrape,
)

pytestmark = pytest.mark.kafka

ROUNDS, STEPS = 12, 60
SERIES = [f"unit-{n}" for n in range(8)]
SETTINGS = """
[input]
missing = [-9999]
[kafka]
commit_s = 0.3
session_timeout_s = 1.5
[limits]
expire_s = 12
[output]
coalesce_s = 0.1
"""


class Devices:
    """Makes each round's messages, and remembers what must come of them."""

    def __init__(self):
        self.rng, self.valid, self.invalid = random.Random(4), [], []

    def round(self, number):
        rng, timed = self.rng, []
        steps = range(number * STEPS, (number + 1) * STEPS)
        for series in SERIES:
            for step, reading in zip(steps, messages(series, steps, QUICK_STEP_MS), strict=True):
                if rng.random() < 0.9 and not (series == SERIES[0] and number in (3, 4)):
                    delay = rng.choice([0, 0, 0, 5, 45])
                    timed += [(step + delay, message) for message in self._spoil(reading)]
        batch = [message for _, message in sorted(timed, key=lambda pair: pair[0])]
        extra = messages(f"backlog-{number}", range(-900, -750), QUICK_STEP_MS)
        extra += messages(SERIES[1 + number % 7], [5000 + 700 * number], QUICK_STEP_MS)
        extra += messages(f"backlog-{number - 2}", range(-751, -700), QUICK_STEP_MS)[::-1]
        self.valid += extra
        good = messages(SERIES[2], [steps[0]], QUICK_STEP_MS)[0]
        bad = [b"{" + bytes([number]), good | {"time": number}, good | {"time": 5e9 + number}]
        self.invalid += [m if isinstance(m, bytes) else json.dumps(m).encode() for m in bad]
        return batch + extra + bad

    def _spoil(self, reading):
        rng, wire = self.rng, dict(reading)
        if rng.random() < 0.2:
            name = rng.choice(plant.CHANNELS)
            reading[name], wire[name] = None, rng.choice([None, -9999, "broken", float("nan")])
        self.valid.append(reading)
        time_ms = reading["time"] + rng.randint(-20, 20)
        wire["time"] = rng.choice([time_ms, time_ms / 1000, time_ms * 10**6, format_time(time_ms)])
        halves = [wire | {"flow": None, "power": None}, wire | {"pressure": None}]
        return rng.choice([[wire], [wire], [wire], [wire, wire], halves])


@pytest.fixture
def start():
    """Forked from a process that has the imports done, a worker starts in a moment."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(
        ["dts_stream.model.imputer", "dts_stream.stream.worker", "pandas"]
    )

    def launch(*arguments):
        port = free_port()
        started.append(context.Process(target=call_cli, args=(*arguments, "--metrics-port", port)))
        started[-1].start()
        return started[-1], port

    yield launch
    for process in started:
        process.kill()
        process.join()


def test_kills_restarts_and_rebalances_lose_nothing(private_kafka, quick_model, start, tmp_path):
    broker = private_kafka(properties={"group.min.session.timeout.ms": 1000})

    def new_topic(partitions, name):
        with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
            admin.create_topics({name: {"num_partitions": partitions}}, wait_for_metadata=True)
        return name

    topics, devices, rng = Topics(broker.address, new_topic, 5), Devices(), random.Random(1)
    (tmp_path / "dts.toml").write_text(SETTINGS)
    run = ["run", "--model", quick_model, *topics.options, "--config", tmp_path / "dts.toml"]

    def working():
        process, port = start(*run)
        eventually(lambda: scrape(port).get("dts_messages_total") or not process.is_alive())
        return process

    for number in range(ROUNDS):
        batch = devices.round(number)
        topics.send(batch[:300], compression_type="zstd")
        worker = working()
        second = start(*run)[0] if number in (2, 7) else None
        if number == 5:
            broker.stop(kill=True)
            broker.start()
        topics.send(batch[300:])
        time.sleep(rng.uniform(0, 1) + (2 if second or number == 5 else 0))
        if second:
            second.terminate()
            second.join()
            assert second.exitcode == 0
        assert worker.is_alive()
        worker.kill()

    # Everything falls silent and expires, and retention deletes the input. Two devices come back.
    worker, port = start(*run)
    eventually(topics.has_committed_all)
    eventually(lambda: scrape(port).get("dts_series") == 0)
    worker.kill()
    topics.delete_input()
    back = messages(SERIES[0], [ROUNDS * STEPS + 20, ROUNDS * STEPS + 21], QUICK_STEP_MS)
    back += messages(SERIES[4], [ROUNDS * STEPS], QUICK_STEP_MS)
    topics.send(back)
    last = start(*run, "--until-end")[0]
    last.join()
    assert last.exitcode == 0

    windows = topics.windows()
    tops = highest(windows)
    assert measurements(windows) == given(devices.valid + back)
    refused = {value for value, _ in topics.dead_letters()}
    assert refused == set(devices.invalid)
    for window in windows:
        if (top := tops[window["id"]])["revision"] == window["revision"]:
            assert measurements([window]) == measurements([top])
