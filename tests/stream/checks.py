"""What the tests of the embedded worker and of the Beam pipeline share."""

import json
import os
import subprocess
import sys
import time
import urllib.request
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from dts_stream import plant
from dts_stream.backtest.patterns import mixed
from dts_stream.cli.main import main
from dts_stream.config import load_config
from dts_stream.stream.clients import end_offsets, retried
from dts_stream.stream.group import Group

BENCH_FILE = Path(__file__).resolve().parents[3] / "shared/data/bench/transformer.csv"
PATIENCE_S = float(os.environ.get("DTS_TEST_PATIENCE_S", 90))
QUICK_STEP_MS = 50
FIRST_MS = plant.FIRST_STEP // 32 * 32 * plant.STEP_MS  # a default window starts here


def messages(series, steps, step_ms=plant.STEP_MS):
    """The plant's readings at these steps after FIRST_MS."""
    values = plant.simulate(2000, zlib.crc32(series.encode())).tolist()
    return [
        {"series": series, "time": FIRST_MS + step * step_ms}
        | dict(zip(plant.CHANNELS, values[step % len(values)], strict=True))
        for step in steps
    ]


def measurements(windows):
    """What the highest revisions flag as measured, by series, time in ms and channel."""
    found = {}
    for window in highest(windows).values():
        start_ms = pd.Timestamp(window["start"]).value // 10**6
        for name, cells in window["channels"].items():
            for step, (value, flag) in enumerate(zip(cells["values"], cells["flags"], strict=True)):
                if flag == "measured":
                    found[window["series"], start_ms + step * window["step_ms"], name] = value
    return found


def given(sent):
    """The same for input messages."""
    return {
        (message["series"], message["time"], name): message[name]
        for message in sent
        for name in plant.CHANNELS
        if message.get(name) is not None
    }


def call_cli(*arguments):
    """The command's entry point, for a forked process."""
    sys.argv = ["dts-stream", *map(str, arguments)]
    main()


def cli(*arguments):
    return [sys.executable, "-m", "dts_stream", *map(str, arguments)]


def succeed(*arguments):
    done = subprocess.run(cli(*arguments), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def own_lines(log):
    """Without what the Kafka client says by chance, as it closes or when the machine is busy."""
    return [line for line in log.splitlines() if "Kafka client: " not in line]


def eventually(check, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def scrape(port):
    """Each metric's name, with the sum of its samples. Empty until the port answers."""
    from prometheus_client.parser import text_string_to_metric_families

    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            text = page.read().decode()
    except OSError:
        return {}
    totals = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


class Topics:
    """A pipeline's three topics and its group, under names of their own."""

    def __init__(self, address, new_topic, partitions=1):
        self.address = address
        self.input = new_topic(partitions, "in")
        self.output, self.dead = new_topic(1, "out"), new_topic(1, "dead")
        self.group = f"group-{self.input}"

    @property
    def options(self):
        return [
            *("--bootstrap-servers", self.address, "--group", self.group),
            *("--input-topic", self.input, "--output-topic", self.output),
            *("--dead-letter-topic", self.dead),
        ]

    def config(self, **sections):
        ours = {
            "kafka": {"bootstrap_servers": self.address, "group": self.group},
            "input": {"topic": self.input},
            "output": {"topic": self.output, "dead_letter_topic": self.dead},
            "metrics": {"port": 0},
        }
        return load_config(**{n: ours.get(n, {}) | sections.get(n, {}) for n in ours | sections})

    def send(self, batch, keyed=True, partition=None, **options):
        """Send dicts as JSON, or bytes. `partition` is a function of a message's index."""
        with closing(KafkaProducer(bootstrap_servers=self.address, **options)) as producer:
            futures = []
            for index, message in enumerate(batch):
                plain = isinstance(message, bytes)
                key = message["series"].encode() if keyed and not plain else None
                value = message if plain else json.dumps(message).encode()
                place = partition and partition(index)
                futures.append(producer.send(self.input, value, key, partition=place))
            return [future.get(120) for future in futures]

    def admin(self):
        return closing(KafkaAdminClient(bootstrap_servers=self.address))

    def committed(self):
        """Each partition's offset and metadata."""
        with self.admin() as admin:
            offsets = retried(lambda: admin.list_group_offsets(self.group))[self.group]
        return {key.partition: at for key, at in offsets.items() if key.topic == self.input}

    def ends(self):
        with closing(KafkaConsumer(bootstrap_servers=self.address)) as consumer:
            return {key.partition: end for key, end in end_offsets(consumer, self.input).items()}

    def has_committed_all(self):
        return {number: at.offset for number, at in self.committed().items()} == self.ends()

    def checkpoint(self):
        with closing(Group(self.config())) as group:
            return (commit := group.latest()) and group.checkpoint(commit.checkpoint)

    def delete_input(self, offsets=None):
        """As retention does: up to these offsets, or all of it."""
        offsets = {TopicPartition(self.input, n): at for n, at in (offsets or self.ends()).items()}
        with self.admin() as admin:
            admin.delete_records(offsets)

    def remake(self, name, partitions=1, pause_s=0, **configs):
        with self.admin() as admin:
            admin.delete_topics([name])
            eventually(lambda: name not in admin.list_topics())
            time.sleep(pause_s)
            layout = {"num_partitions": partitions, "configs": configs}
            admin.create_topics({name: layout}, wait_for_metadata=True)

    def members(self):
        with self.admin() as admin:
            group = admin.describe_groups([self.group])[self.group]
        return group["group_state"] == "Stable" and len(group["members"])

    def records(self, topic):
        options = {"bootstrap_servers": self.address, "auto_offset_reset": "earliest"}
        with closing(KafkaConsumer(fetch_max_wait_ms=10, **options)) as consumer:
            ends, records = end_offsets(consumer, topic), []
            consumer.assign(list(ends))
            while any(consumer.position(key) < end for key, end in ends.items()):
                records += [record for batch in consumer.poll(100).values() for record in batch]
            return records

    def windows(self, key="series"):
        """Every output message, parsed as strict JSON."""
        windows = []
        for record in self.records(self.output):
            windows.append(json.loads(record.value, parse_constant=_refuse))
            assert record.key.decode() == windows[-1][key]
        return windows

    def dead_letters(self):
        """Each as its value and its headers."""
        return [
            (record.value, {name: text.decode() for name, text in record.headers})
            for record in self.records(self.dead)
        ]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def highest(windows):
    """What a consumer keeps."""
    top = {}
    for window in windows:
        if window["id"] not in top or window["revision"] >= top[window["id"]]["revision"]:
            top[window["id"]] = window
    return top


def as_table(windows):
    """The highest revisions in the columns of the output table, indexed by series and time."""
    frames = []
    for window in highest(windows).values():
        suffixes = {"values": "", "flags": "__flag", "lo": "__lo", "hi": "__hi"}
        frame = pd.DataFrame(
            {
                name + suffix: np.array(cells[field], object if field == "flags" else float)
                for name, cells in window["channels"].items()
                for field, suffix in suffixes.items()
            }
        )
        step = pd.Timedelta(milliseconds=window["step_ms"])
        frame["time"] = pd.date_range(window["start"], periods=len(frame), freq=step)
        frames.append(frame.assign(series=window["series"]))
    return pd.concat(frames).set_index(["series", "time"]).sort_index()


class Fleet:
    """Real data as 20 series with gaps cut in, a model of it, and what `fill` makes of it.

    Where the bench files are absent, the simulated plant stands in.
    """

    def __init__(self, folder, plant_model, rows=200):
        self.model, self.file = plant_model, folder / "fleet.csv"
        if BENCH_FILE.exists():
            self.model = folder / "model"
            source = pd.read_csv(BENCH_FILE, index_col=0, parse_dates=True)
            source.iloc[-3000:].to_csv(folder / "history.csv")
            succeed("train", folder / "history.csv", "--out", self.model, "--budget", 5)
        else:
            steps = plant.FIRST_STEP + np.arange(20 * rows)
            times = pd.to_datetime(steps * plant.STEP_MS, unit="ms")
            source = pd.DataFrame(plant.simulate(len(steps), 1), times, plant.CHANNELS)
        self.channels, rng = list(source), np.random.default_rng(0)
        parts = [source.iloc[n * rows : (n + 1) * rows] for n in range(20)]
        parts = [part.mask(mixed(rng, part.shape, 0.15)).dropna(how="all") for part in parts]
        keys = [f"unit-{n}" for n in range(20)]
        self.readings = pd.concat(
            [part.tz_localize("UTC") for part in parts], keys=keys, names=["series", "time"]
        )
        self.readings.to_csv(self.file)
        succeed("fill", self.file, "--model", self.model, "--out", folder / "filled.parquet")
        self.filled = pd.read_parquet(folder / "filled.parquet").set_index(["series", "time"])

    def send(self, topics):
        succeed("replay", self.file, "--bootstrap-servers", topics.address, "--topic", topics.input)

    def check(self, windows):
        """Measurements are exact, gaps imputed with intervals, and all of it equal to `fill`."""
        table = as_table(windows)
        measured, filled = table.loc[self.readings.index], table.loc[self.filled.index]
        for name in self.channels:
            known = self.readings[name].notna().to_numpy()
            assert (measured[name].to_numpy() == self.readings[name].to_numpy())[known].all()
            assert ((measured[f"{name}__flag"] == "measured").to_numpy() == known).all()
            assert list(filled[f"{name}__flag"]) == list(self.filled[f"{name}__flag"])
            assert "fallback" not in set(table[f"{name}__flag"])
            gaps = table[table[f"{name}__flag"] == "imputed"]
            assert len(gaps) and gaps[name].between(gaps[f"{name}__lo"], gaps[f"{name}__hi"]).all()
            for column in (name, f"{name}__lo", f"{name}__hi"):
                rounding = 1e-3 * self.readings[name].std()
                np.testing.assert_allclose(filled[column], self.filled[column], atol=rounding)
        for window in highest(windows).values():
            assert set(window["forecast"]["channels"]) == set(self.channels)
            assert any(None not in c["values"] for c in window["forecast"]["channels"].values())
        assert any(window["guidance"]["strength"] > 0 for window in windows)
