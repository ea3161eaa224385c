"""A disorderly stream through workers that are killed, joined and cut off from their broker."""

import random
import time

import pytest

from tests.stream.checks import QUICK_STEP_MS, eventually, given, measurements, messages, scrape
from tests.stream.devices import BROKER, SERIES, SETTINGS, STEPS, Devices, launcher, topics_on

pytestmark = pytest.mark.kafka

ROUNDS = 12


@pytest.fixture
def start():
    with launcher() as launch:
        yield launch


def test_kills_restarts_and_rebalances_lose_nothing(private_kafka, quick_model, start, tmp_path):
    broker = private_kafka(properties=BROKER)
    topics, devices, rng = topics_on(broker.address, 5), Devices(), random.Random(1)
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
    topics.send(devices.rest() + back)
    last = start(*run, "--until-end")[0]
    last.join()
    assert last.exitcode == 0

    devices.check(topics, back)


def test_a_worker_waits_for_a_broker_that_is_away_for_long(private_kafka, running, monkeypatch):
    monkeypatch.setattr("dts_stream.stream.clients.CONNECT_MS", 1000)
    broker = private_kafka(properties=BROKER)
    topics, sent = topics_on(broker.address, 2), messages("a", range(200))
    topics.send(sent[:100])
    with running(topics.config(kafka={"commit_s": 0.3, "session_timeout_s": 2})) as worker:
        eventually(topics.has_committed_all)
        broker.stop(kill=True)
        time.sleep(12)
        broker.start()
        topics.send(sent[100:])
        eventually(lambda: worker.done() or topics.has_committed_all())
    assert measurements(topics.windows()) == given(sent[:160])
