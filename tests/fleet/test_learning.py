"""Learning while the stream runs, and new versions of a model."""

import json
import shutil
import subprocess
import threading

import numpy as np
import pytest

from dts_stream import plant
from dts_stream.beam.launch import run_pipeline
from dts_stream.config import load_config
from dts_stream.fleet import contest
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.learner import Learner
from dts_stream.model.imputer import Imputer
from dts_stream.model.training import train
from dts_stream.stream.worker import run_worker
from dts_stream.windows.batch import Layout, Series
from dts_stream.windows.readings import Heading, Ready, Schema
from dts_stream.windows.spans import StreamSpans
from tests.fleet.support import numbers, readings
from tests.stream.checks import cli, eventually, given, measurements, messages, succeed

KIND = Catalogue.of(load_config(), []).resume("pump", Schema(plant.STEP_MS, plant.CHANNELS))
ORDER = [plant.CHANNELS.index(name) for name in KIND.schema.channels]


def history(rows, seed=0):
    return plant.simulate(rows, seed)[:, ORDER]


def drifted(rows):
    """The channels trade places, so all that was learned of their ties is wrong."""
    return history(rows, 9)[:, [2, 0, 3, 1]]


def base():
    return Imputer.load().bound(KIND.schema.channels, plant.STEP_MS)


def test_a_candidate_serves_only_if_it_wins_on_hidden_values():
    stretches = [Series("a", 0, history(3000))]
    first = contest.hold_contest(KIND, stretches, base())
    assert first.winner and first.error < 0.6
    little = [Series("b", 0, history(400, 1))]
    assert contest.hold_contest(KIND, little, first.winner).winner is None


def test_drift_brings_a_refit_to_the_newest_readings(monkeypatch):
    monkeypatch.setattr("dts_stream.fleet.learner.DUTY", 1)
    learner, serving, layout, count = Learner(), [base()], Layout(0, 32, 0), [0]

    def feed(values, audited):
        spans = values.reshape(-1, 32, values.shape[1])
        headings = [Heading("a", count[0] + n, 0, 0, 0) for n in range(len(spans))]
        count[0] += len(spans)
        ready = Ready(KIND, StreamSpans(layout, np.zeros(len(spans)), spans, wide=[]), headings)
        learner.note(ready, KIND.id, audited)
        serving.extend(
            files.load("new", "cpu") for files in learner.learn(lambda _: serving[-1]).values()
        )

    feed(history(6400), np.nan)
    feed(history(640, 2), 0.1)
    assert len(serving) == 2, "too little is new, and nothing has drifted"
    trials = contest._trials([Series("a", 0, drifted(4000))], [3000])
    stale = contest._error(serving[-1], trials)
    feed(drifted(2400), stale)
    fresh = contest.fit(KIND, [Series("a", 0, drifted(2400))])
    assert contest._error(serving[-1], trials) < 1.1 * contest._error(fresh, trials) < stale


@pytest.mark.kafka
def test_a_mixed_topic_needs_no_model_and_what_is_learned_is_listed_exported_and_kept(
    topics, running, tmp_path, monkeypatch
):
    monkeypatch.setattr("dts_stream.fleet.learner.DUTY", 1)
    topics, names = topics(2), ["pump-1", "pump-2", "weather-1", "meter-1"]
    sent = [m for name in names for m in readings(name, 1500, lost=0.1, jitter=0.01)]
    topics.send(sorted(sent, key=lambda message: message["time"]))

    def fleet():
        listed = subprocess.run(
            cli("fleet", *topics.options, "--json"), capture_output=True, text=True
        )
        return {row["channels"][0]: row for row in map(json.loads, listed.stdout.splitlines())}

    with running(topics.config(), model=[]):
        eventually(lambda: "learned" in fleet().get("flow", {}).get("model", ""))
    kinds = fleet()
    assert {name: (row["step_ms"], row["series"]) for name, row in kinds.items()} == {
        "flow": (600_000, 2),
        "dew_point": (300_000, 1),
        "current": (900_000, 1),
    }
    assert 0 < kinds["flow"]["error"] < 1
    succeed("fleet", *topics.options, "--export", kinds["flow"]["kind"], "--out", tmp_path / "pump")
    learned = Imputer.load(tmp_path / "pump").info.id
    assert kinds["flow"]["model"] == f"learned {learned}"

    more = readings("pump-1", 100, 1500)
    topics.send(more)
    run_pipeline([], topics.config(), "direct", [], until_end=True)
    windows = topics.windows()
    assert measurements(windows) == numbers(sent + more) and not topics.dead_letters()
    assert [w["model"] for w in windows if w["series"] == "pump-1"][-1] == learned


@pytest.mark.kafka
def test_learning_can_be_turned_off(topics):
    topics = topics()
    topics.send(readings("pump-1", 3000))
    run_worker([], topics.config(fleet={"learn": False}), True, threading.Event())
    assert {window["model"] for window in topics.windows()} == {base().info.id}


@pytest.mark.kafka
def test_a_new_version_serves_without_a_stop_and_a_bad_one_is_refused(
    topics, running, model_dir, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("dts_stream.fleet.models.LOOK_S", 0.2)
    topics, path, sent = topics(), shutil.copytree(model_dir, tmp_path / "model"), []
    other = train([Series("a", 0, plant.simulate(300))], plant.CHANNELS, plant.STEP_MS, budget_s=0)
    first = Imputer.load(model_dir)

    def serving():
        sent.extend(more := messages("a", range(len(sent), len(sent) + 32)))
        topics.send(more)
        return [window["model"] for window in topics.windows()][-1:]

    def refusals():
        return serving() and caplog.text.count("is refused")

    with running(topics.config(), path):
        eventually(lambda: serving() == [first.info.id])
        other.save(path)
        eventually(lambda: serving() == [other.info.id])
        before = refusals()
        (path / "weights.safetensors").write_bytes(b"cut short")
        eventually(lambda: refusals() > before)
        Imputer.load().bound(["x"], 1000).save(path)
        eventually(lambda: serving() and "another step" in caplog.text)
        assert serving() == [other.info.id]
        first.save(path)
        eventually(lambda: serving() == [first.info.id])
        eventually(lambda: measurements(topics.windows()) == given(sent[:-32]))
