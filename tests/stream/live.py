"""Devices that report in real time, and what their live rows must be."""

import json
import time
from contextlib import closing

import pandas as pd
from kafka import KafkaProducer

from dts_stream import plant
from tests.stream.checks import highest

STEP_MS = 250
WINDOWS = {"window": 8, "lookahead": 4, "max_gap": 6, "horizon": 6}
SETTINGS = 'kafka.session_timeout_s = 6\noutput.format = "rows"\n' + "".join(
    f"windows.{key} = {value}\n" for key, value in WINDOWS.items()
)
SERIES = "pump-a", "pump-b", "pump-c"


def report(topics, until):
    """Send readings until the check holds. Every fifth step of each series is lost, or is late."""
    values, sent, late = plant.simulate(4000).tolist(), {}, []
    step, deadline = int(time.time() * 1000) // STEP_MS, time.monotonic() + 240
    with closing(KafkaProducer(bootstrap_servers=topics.address)) as producer:
        while step % 8 or not until():
            assert time.monotonic() < deadline, "it never happened"
            step += 1
            time.sleep(max(step * STEP_MS / 1000 - time.time(), 0))
            now, late = [each for at, each in late if at <= step], [p for p in late if p[0] > step]
            for number, series in enumerate(SERIES):
                cells = dict(zip(plant.CHANNELS, values[(step + 99 * number) % 4000], strict=True))
                if step % 3 == 0:
                    del cells[plant.CHANNELS[number]]
                message = {"series": series, "time": step * STEP_MS} | cells
                if step % 5:
                    now.append(message)
                elif number:
                    late.append((step + 2, message))
            for message in now:
                sent[message["series"], message["time"]] = message
                producer.send(
                    topics.input, json.dumps(message).encode(), message["series"].encode()
                )
    return sent


def live_rows(topics, live):
    records = topics.records(live)
    rows = [json.loads(record.value) for record in records]
    assert [record.key.decode() for record in records] == [row["series"] for row in rows]
    return rows


def has_every_sort(rows):
    """Whether there are rows of complete, partial and missed steps, and of a late reading."""
    counts = [sum(row[f"{name}__flag"] == "measured" for name in plant.CHANNELS) for row in rows]
    whole = len(plant.CHANNELS)
    return {0, whole - 1, whole} <= set(counts) and len(rows) > len(highest(rows)) > 60


def ms(text):
    return pd.Timestamp(text).value // 10**6


def check(live, final, sent):
    """`final` are in the format `rows`, and hold every reading."""
    top, places = highest(final), {(row["series"], ms(row["time"])) for row in live}
    for row in live:
        reading = sent.get((row["series"], ms(row["time"])), {})
        for name in plant.CHANNELS:
            if row[f"{name}__flag"] == "measured":
                assert row[name] == reading[name]
            elif row[name] is not None:
                assert row[f"{name}__flag"] == "imputed"
                assert row[f"{name}__lo"] <= row[name] <= row[f"{name}__hi"]
        if row["offline"]:
            assert row["forecast"] is None
            continue
        assert set(row) - set(top[row["id"]]) == {"offline", "forecast"}
        if not row["forecast"]:  # at the very end of max_gap, where the rows before were too late
            assert (row["series"], ms(row["time"]) - STEP_MS) not in places
            continue
        assert ms(row["time"]) - ms(row["forecast"]["start"]) < 4 * STEP_MS
        assert any(None not in each["lo"] for each in row["forecast"]["channels"].values())
    assert max(row["revision"] for row in live) < min(row["revision"] for row in final)
    table = {(row["series"], ms(row["time"])): row for row in highest([*final, *live]).values()}
    for place, reading in sent.items():
        assert all(
            table[place][name] == reading[name] for name in plant.CHANNELS if name in reading
        )


def is_settled(live, final):
    """Whether every series has gone offline, and each of its rows has a final one."""
    last = {row["series"]: row["offline"] for row in live}
    ids = {row["id"] for row in final}
    return all(map(last.get, SERIES)) and all(row["offline"] or row["id"] in ids for row in live)
