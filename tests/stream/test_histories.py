"""Random histories through the real shards, journal and committer, against a plain reference.

Kafka and the shuffle are simulated: slices come late, out of order and twice, the input is deleted
once it is committed, and at any point everything but the commit and the store may be lost.
DTS_HISTORIES says how many are run.
"""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from dts_stream.config import load_config
from dts_stream.formats.decode import Record
from dts_stream.state.memory import MemoryStore
from dts_stream.state.packing import unpack
from dts_stream.stream.committer import Committer
from dts_stream.stream.group import Origin
from dts_stream.stream.roots import Checkpoint, Job, Root
from dts_stream.stream.shard import Shard
from dts_stream.stream.slices import Cover, Slice, Stamp, cut
from dts_stream.windows.readings import Readings, Schema
from tests.windows.support import windower_of

HISTORIES, GROUPS = int(os.environ.get("DTS_HISTORIES", 2000)), 4
STEP_MS, START_MS, DAY_MS = 60_000, 1_800_000_000_000, 86_400_000
WINDOW, LOOKAHEAD, CONTEXT, LATENESS = 16, 4, 12, 100
SLACK_MS = STEP_MS + 60_000
NAN = float("nan")


def device(rng, name):
    """Its messages as (sent_ms, series, time_ms, values, owed). One that is owed must be taken."""
    step, sent = START_MS // STEP_MS + rng.randrange(200), []

    def reading(step, shift_ms=0):
        time_ms = step * STEP_MS + rng.choice([0, 0, rng.randint(-5000, 5000)]) + shift_ms
        values = [rng.choice([NAN, *[rng.random()] * 6]), rng.random()]
        return name, time_ms, values

    for _ in range(rng.randint(1, 5)):
        steps = range(step, step := step + rng.choice([3, 20, 50, 150, 500]))
        kind = rng.choice(["live", "live", "messy", "outage", "clock", "absent", "thin"])
        if kind == "outage":
            # Up to a week long. Its backlog comes in any order, at once or days later.
            steps = [
                *steps,
                *range(step + (hole := rng.choice([0, 500, 9800])), step := step + hole + 9),
            ]
            after_ms = step * STEP_MS + rng.choice([0, 3 * STEP_MS, 5 * DAY_MS])
            order = rng.choice([steps, steps[::-1], rng.sample(steps, len(steps))])
            pace_ms = rng.choice([0, 1000, STEP_MS])
            sent += [(after_ms + n * pace_ms, *reading(at), True) for n, at in enumerate(order)]
        elif kind == "clock":
            shift_ms = rng.choice([-30 * DAY_MS, -3_600_000, 600_000, 23 * 3_600_000])
            sent += [(at * STEP_MS, *reading(at, shift_ms), False) for at in steps]
        elif kind == "absent":
            step += rng.choice([10, 300, 30_000])
        else:
            for at in steps[:: 40 if kind == "thin" else 1]:
                for _ in range(rng.choice([0, 1, 1, 1, 2]) if kind == "messy" else 1):
                    one = reading(at)
                    for _ in range(rng.choice([1, 1, 1, 2]) if kind == "messy" else 1):
                        late = rng.choice([0, 0, 7, LATENESS - 1, 600]) if kind == "messy" else 0
                        sent.append(((at + late) * STEP_MS, *one, late < LATENESS))
    return sent


def reference(messages):
    """The promise, directly: each cell has the best of the readings that were taken."""
    best = {}
    for sent_ms, series, time_ms, values, _ in messages:
        step = (time_ms + STEP_MS // 2) // STEP_MS
        offset, delay = time_ms - step * STEP_MS, sent_ms - time_ms
        for channel, value in enumerate(values):
            merit = delay >= -SLACK_MS, -abs(offset), offset, delay <= SLACK_MS, value
            if value == value:
                best[series, step, channel] = max(best.get((series, step, channel), merit), merit)
    return {cell: merit[-1] for cell, merit in best.items()}


class Kafka:
    """What a committer needs of a group."""

    def __init__(self, config):
        self.config, self.commit, self.publisher = config, None, SimpleNamespace(wait=lambda: None)
        self.store = store = MemoryStore()
        put = store.put
        store.put = lambda blobs, cold=False, labels=(): put(blobs)
        store.write_as = store.sweep = lambda *_: None

    def latest(self):
        return self.commit

    def checkpoint(self, ref):
        return unpack(self.store.get(ref), Checkpoint)

    def offsets(self, commit, _):
        return commit

    def origin(self):
        if not self.commit:
            return Origin()
        checkpoint = self.checkpoint(self.commit.checkpoint)
        return Origin(checkpoint.positions, self.commit.checkpoint, checkpoint)


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        windows = {"window": WINDOW, "lookahead": LOOKAHEAD, "max_gap": 8, "lateness": LATENESS}
        limits = {"expire_s": rng.choice([None, 5, 600])}
        self.config, self.keyed = load_config(windows=windows, limits=limits), rng.random() < 0.5
        self.kafka, self.topic = Kafka(self.config), [[] for _ in range(rng.randint(1, 3))]
        self.top, self.refused, self.runs, self.now_ms = {}, set(), 0, START_MS
        self.restart()

    def restart(self):
        origin, count = self.kafka.origin(), self.rng.randint(1, 3)
        self.runs += 1
        self.shards, self.committer, self.shuffle = [], Committer(), []
        for number in range(count):
            windower = windower_of(
                self.config, Schema(STEP_MS, ("x", "y")), CONTEXT, self.kafka.store
            )
            windower.roster.most_bytes = self.rng.choice([1, 1 << 30, 1 << 30])
            root = Root(number, count, Job.of(self.config, windower.catalogue), str(self.runs))
            self.shards.append(Shard.begin(windower, root, origin, self.config))
        self.at = [
            origin.starts[n].offset if n in origin.starts else 0 for n in range(len(self.topic))
        ]
        self.commit(surely=True)  # as every run does before it reads

    def produce(self, message):
        home = ord(message[1]) if self.keyed else self.rng.randrange(6)
        self.topic[home % len(self.topic)].append(message)
        self.now_ms = max(self.now_ms, message[0])

    def read(self, partition, most):
        start, stop = self.at[partition], min(self.at[partition] + most, len(self.topic[partition]))
        self.at[partition], messages = stop, self.topic[partition][start:stop]
        sent_ms, series, time_ms, values, _ = zip(*messages, strict=True) if messages else [()] * 5
        ints = np.array(time_ms, int), np.arange(len(messages)), np.array(sent_ms, int)
        readings = Readings(list(series), ints[0], np.array(values).reshape(-1, 2), *ints[1:])
        records = [Record(b"", None, 0, "in", partition, offset) for offset in range(start, stop)]
        level_ms = self.now_ms if stop == len(self.topic[partition]) else 0
        cover = Cover(partition, "epoch", start, stop, level_ms)
        stamp = Stamp(self.now_ms, False, (cover,), len(self.topic))
        self.shuffle += cut(Slice(stamp, readings, records, {}), len(self.shards))

    def deliver(self, everything=False):
        rng = self.rng
        for _ in range(len(self.shuffle) if everything else rng.randint(0, len(self.shuffle))):
            number, piece = self.shuffle.pop(rng.choice([0, 0, -1]))
            if not everything and rng.random() < 0.1:
                self.shuffle.append((number, piece))
            for letter in self.shards[number].take(piece, self.now_ms):
                headers = dict(letter.headers)
                assert headers["reason"] == b"late"
                self.refused.add((int(headers["partition"]), int(headers["offset"])))

    def send(self, flush=False):
        for shard in self.shards:
            shard.advance(self.now_ms)
            for ready in shard.ready(flush=flush):
                for heading, span in zip(ready.headings, ready.spans.values, strict=True):
                    assert heading.phase_ms == 0
                    own = span[CONTEXT : CONTEXT + WINDOW]
                    if heading.revision >= self.top.get(heading[:2], (0,))[0]:
                        self.top[heading[:2]] = heading.revision, own

    def commit(self, surely=False):
        self.send()
        for shard in self.shards:
            self.committer.offer(shard.save())
        if surely or self.rng.random() < 0.9:  # or the broker does not take it
            assert self.committer.commit(self.kafka, self._accept, True, False)

    def _accept(self, commit):
        self.kafka.commit = commit
        for number, start in self.kafka.origin().starts.items():
            self.topic[number][: start.offset] = [None] * start.offset

    def catch_up(self):
        for partition in range(len(self.topic)):
            self.read(partition, 10**6)
        self.deliver(everything=True)
        self.send()


def check(seed):
    history = History(seed)
    rng, places = history.rng, {}
    messages = [each for name in "abc"[: rng.randint(1, 3)] for each in device(rng, name)]
    messages.sort(key=lambda message: message[0])
    pace = rng.choice([0.02, 0.06])
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        before = [len(records) for records in history.topic]
        history.produce(message)
        partition = next(n for n, records in enumerate(history.topic) if len(records) > before[n])
        places[partition, before[partition]] = message
        if rng.random() > pace:
            continue
        event = rng.choice(
            ["read", "read", "level", "level", "commit", "commit", "crash", "silence"]
        )
        if event == "read":
            history.read(rng.randrange(len(history.topic)), rng.choice([1, 10, 1000]))
            history.deliver()
            history.send()
        elif event == "crash":
            history.restart()
        else:
            history.catch_up()
        if event == "commit":
            history.commit()
        if event == "silence" and following:
            for shard in history.shards:
                shard.windower.roster.clock.silence_ms += max(following[0] - history.now_ms, 0)
            history.send()
    history.catch_up()
    history.send(flush=True)

    assert not any(places[place][-1] for place in history.refused), "a reading was owed"
    got = {
        (series, window * WINDOW + int(step), int(channel)): own[step, channel]
        for (series, window), (_, own) in history.top.items()
        for step, channel in np.argwhere(~np.isnan(own))
    }
    # A reading that was a dead letter before a crash may have been taken after it.
    least = reference([one for place, one in places.items() if place not in history.refused])
    doubtful = {reference([places[place]]).popitem()[0][:2] for place in history.refused}
    assert least.keys() <= got.keys()
    assert all(cell[:2] in doubtful for cell in got if got[cell] != least.get(cell))
    return len(history.refused), history.runs


@pytest.mark.parametrize("group", range(GROUPS))
def test_every_reading_ends_up_measured_or_was_too_late(group):
    totals = np.zeros(2)
    for seed in range(group, HISTORIES, GROUPS):
        try:
            totals += check(seed)
        except AssertionError as error:
            raise AssertionError(f"history {seed}") from error
    assert totals[0] and totals[1] > HISTORIES / GROUPS, "some were too late, and some crashed"
