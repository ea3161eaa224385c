"""A disorderly fleet, and workers that can be killed: for the fault test and the chaos run."""

import json
import multiprocessing
import random
from contextlib import closing, contextmanager

from kafka import KafkaAdminClient

from dts_stream import plant
from dts_stream.formats.times import format_time
from dts_stream.jvm.java import free_port
from tests.stream.checks import (
    QUICK_STEP_MS,
    Topics,
    call_cli,
    given,
    highest,
    measurements,
    messages,
)

STEPS = 60  # in a round
SERIES = [f"unit-{n}" for n in range(8)]
BROKER = {"group.min.session.timeout.ms": 1000}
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
        self._backlogs = {}  # by the round that they come in

    def round(self, number):
        rng, timed = self.rng, []
        steps = range(number * STEPS, (number + 1) * STEPS)
        offline = SERIES[number // 3 % len(SERIES)]
        backlog = self._backlogs.setdefault(number + rng.randint(1, 8), [])
        for series in SERIES:
            for step, reading in zip(steps, messages(series, steps, QUICK_STEP_MS), strict=True):
                if series == offline:
                    backlog += self._spoil(reading)
                elif rng.random() < 0.9:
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
        backlog = self._backlogs.pop(number, [])
        return batch + rng.sample(backlog, len(backlog)) + extra + bad

    def rest(self):
        return [message for backlog in self._backlogs.values() for message in backlog]

    def check(self, topics, more=()):
        windows = topics.windows()
        assert measurements(windows) == given([*self.valid, *more])
        assert {value for value, _ in topics.dead_letters()} == set(self.invalid)
        tops = highest(windows)
        for window in windows:
            if window is not (top := tops[window["id"]]) and top["revision"] == window["revision"]:
                assert measurements([window]) == measurements([top])
        return windows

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


def topics_on(address, partitions):
    def new_topic(partitions, name):
        with closing(KafkaAdminClient(bootstrap_servers=address)) as admin:
            admin.create_topics({name: {"num_partitions": partitions}}, wait_for_metadata=True)
        return name

    return Topics(address, new_topic, partitions)


@contextmanager
def launcher():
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

    try:
        yield launch
    finally:
        for process in started:
            process.kill()
            process.join()
