"""Learning while the stream runs, and new versions of a model."""

import json
import shutil
import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest

from dts_stream import plant
from dts_stream.beam.launch import run_pipeline
from dts_stream.config import load_config
from dts_stream.fleet import contest
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.learner import Learner
from dts_stream.fleet.models import Models
from dts_stream.fleet.recent import MOST_ROWS, Recent, Window, stretches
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


def windows(values, series="a"):
    parts = values[: len(values) // 32 * 32].reshape(-1, 32, values.shape[1])
    return [Window(series, number, part) for number, part in enumerate(parts)]


def ready(parts):
    spans = np.stack([part.values for part in parts])
    headings = [Heading(part.series, part.number, 0, 0, 0) for part in parts]
    return Ready(
        KIND, StreamSpans(Layout(0, 32, 0), np.zeros(len(spans)), spans, wide=[]), headings
    )


def test_a_candidate_serves_only_if_it_wins_on_hidden_values():
    first = contest.hold_contest(KIND, windows(history(3000)), base())
    assert first.winner and first.error < 0.6
    assert contest.hold_contest(KIND, windows(history(512, 1)), first.winner).winner is None


def test_a_model_of_little_data_must_win_clearly_and_a_broken_one_never_does():
    little, much = (contest.fit(KIND, [Series("a", 0, history(rows))]) for rows in (300, 900))
    steady, lucky = np.ones(16), np.r_[16.0, np.zeros(15)]

    def beats(model, gains, rival):
        return contest.Entry(model, gains, 100).beats(contest.Entry(rival, 0 * gains, 100))

    assert beats(much, lucky, little) and beats(little, steady, much)
    assert not beats(little, lucky, much) and not beats(little, steady[:4], much)
    assert not contest.Entry(much, 0 * steady, 0).beats(contest.Entry(little, -steady, 100))


def test_a_new_series_is_learned_from_once_those_before_it_are_gone():
    recent, part = Recent(32, 4), history(32)
    for number in range(40):
        recent.add(ready([Window(f"old-{n:02}", number, part) for n in range(20)]))
    assert {each.series for each in recent.take()} == {f"old-{n:02}" for n in range(8)}
    recent.add(ready([Window("new", number, part) for number in range(1000)]))
    (stretch,) = stretches(recent.take())
    assert (stretch.key, len(stretch.values)) == ("new", MOST_ROWS)


def test_an_unforeseen_error_ends_neither_learning_nor_swaps(model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("dts_stream.fleet.models.LOOK_S", 0.05)
    path, calls = str(shutil.copytree(model_dir, tmp_path / "model")), []
    config = load_config(fleet={"pin": [{"match": "valve-*", "step": "1s"}]})
    (kind,) = Catalogue.of(config, [path]).given

    def fail(*_):
        calls.append(None)
        raise KeyError("unforeseen")

    monkeypatch.setattr(Learner, "learn", fail)
    with closing(Models(config, [path])) as models:
        eventually(lambda: len(calls) > 1)
        other = Imputer.load().bound(plant.CHANNELS, plant.STEP_MS)
        other.save(path)
        eventually(lambda: models.serving(kind).info.id == other.info.id)


def test_drift_brings_a_refit_to_the_newest_readings(monkeypatch):
    monkeypatch.setattr("dts_stream.fleet.learner.DUTY", 1)
    learner, serving = Learner(), [base()]
    parts = windows(np.concatenate([history(3840), drifted(1280)]))

    def feed(first, stop, audited):
        learner.note(ready(parts[first // 32 : stop // 32]), KIND.id, audited)
        serving.extend(
            files.load("new", "cpu") for files in learner.learn(lambda _: serving[-1]).values()
        )

    feed(0, 3200, np.nan)
    feed(3200, 3840, 0.1)
    assert len(serving) == 2, "too little is new, and nothing has drifted"
    later = windows(drifted(3000))
    trials = contest.Trials(later, later[60:])
    stale = trials.enter(serving[-1]).error
    feed(3840, 5120, stale)
    fresh = contest.fit(KIND, [Series("a", 0, drifted(1280))])
    assert trials.enter(serving[-1]).error < 1.1 * trials.enter(fresh).error < stale


@pytest.mark.kafka
def test_a_mixed_topic_needs_no_model_and_what_is_learned_is_listed_exported_and_kept(
    topics, running, tmp_path, monkeypatch
):
    monkeypatch.setattr("dts_stream.fleet.learner.DUTY", 1)
    monkeypatch.setattr("dts_stream.monitoring.audit.BATCH_WAIT_S", 0)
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
    out = topics.windows()
    assert measurements(out) == numbers(sent + more) and not topics.dead_letters()
    assert [w["model"] for w in out if w["series"] == "pump-1"][-1] == learned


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
