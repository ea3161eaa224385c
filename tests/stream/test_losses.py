"""Operations on Kafka and on the job that must cost no measurement."""

import json
import random
import subprocess
import time
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.structs import OffsetAndMetadata

from dts_stream import plant
from dts_stream.errors import DtsError
from dts_stream.formats.times import format_time
from dts_stream.jvm.java import free_port
from dts_stream.model.training import train
from dts_stream.state.topic import state_topic
from dts_stream.stream.source import read_topic
from dts_stream.windows.batch import Series
from tests.stream.checks import (
    FIRST_MS,
    cli,
    eventually,
    given,
    highest,
    measurements,
    messages,
    scrape,
    succeed,
)

pytestmark = pytest.mark.kafka

QUICK = {"kafka": {"commit_s": 0.2}}


def fleet(steps, count=6):
    return [m for step in steps for n in range(count) for m in messages(f"unit-{n}", [step])]


def has(topics, sent):
    return given(sent).items() <= measurements(topics.windows()).items()


def test_a_backlog_newest_first_in_one_array_fills_its_outage_after_restarts(topics, until_end):
    topics, sent = topics(), messages("a", range(1500))
    for batch in (sent[:300], sent[900:], [json.dumps(sent[300:900][::-1]).encode()]):
        topics.send(batch)
        until_end(topics.config())
        topics.delete_input()
    assert measurements(topics.windows()) == given(sent) and topics.dead_letters() == []


def test_readings_years_ahead_with_the_same_kafka_time_are_refused_alone(topics, until_end):
    topics, sent = topics(), messages("a", range(200))
    topics.remake(topics.input, **{"message.timestamp.after.max.ms": str(2**62)})
    topics.send(sent[:100])
    with closing(KafkaProducer(bootstrap_servers=topics.address)) as producer:
        for wrong in messages("a", [10**6, 10**6 + 1]):
            producer.send(
                topics.input, json.dumps(wrong).encode(), timestamp_ms=wrong["time"]
            ).get()
    topics.send(sent[100:])
    until_end(topics.config())
    assert measurements(topics.windows()) == given(sent)
    assert [headers["reason"] for _, headers in topics.dead_letters()] == ["future"] * 2


def test_unread_input_that_kafka_deleted_is_logged_and_counted(topics, until_end, running, caplog):
    topics, sent, port = topics(), messages("a", range(300)), free_port()
    topics.send(sent[:100])
    until_end(topics.config())
    topics.send(sent[100:])
    topics.delete_input({0: 170})
    with running(topics.config(metrics={"port": port})):
        eventually(lambda: has(topics, [*sent[:100], *sent[170:250]]))
        assert scrape(port)["dts_lost_messages_total"] == 70
    assert [r.levelname for r in caplog.records if "70 messages are lost" in r.message] == ["ERROR"]


@pytest.mark.parametrize(("stopped", "pause_s"), [(False, 0), (False, 12), (True, 0)])
def test_an_input_topic_made_anew_costs_nothing_that_was_read(topics, running, stopped, pause_s):
    topics, sent = topics(2), fleet(range(260))
    with running(topics.config()):
        topics.send(sent[:600])
        eventually(lambda: has(topics, sent[:380]))
        if not stopped:
            topics.remake(topics.input, 3, pause_s)
            topics.send(sent[600:])
            eventually(lambda: has(topics, sent[:1300]))
    if stopped:
        topics.remake(topics.input, 1)
        topics.send(sent[600:])
        with running(topics.config()):
            eventually(lambda: has(topics, sent[:1300]))


def test_a_group_whose_commits_kafka_forgot_finds_its_state(topics, until_end):
    topics, sent = topics(), messages("a", range(200))
    topics.send(sent[:110])
    until_end(topics.config())
    topics.delete_input({0: 105})
    with topics.admin() as admin:
        admin.delete_groups([topics.group])
    topics.send(sent[110:])
    until_end(topics.config())
    assert measurements(topics.windows()) == given(sent)


def test_a_group_that_is_sent_back_does_it_all_again(topics, until_end):
    topics, sent = topics(), messages("a", range(500))
    topics.send(sent)
    until_end(topics.config())
    before = len(topics.windows())
    with closing(KafkaConsumer(bootstrap_servers=topics.address, group_id=topics.group)) as tool:
        tool.commit({TopicPartition(topics.input, 0): OffsetAndMetadata(0, "", -1)})
    until_end(topics.config())
    assert measurements(topics.windows()[before:]) == given(sent)


def test_two_workers_share_unkeyed_input_and_added_partitions(topics, running):
    topics, sent = topics(2), fleet(range(400))
    config = topics.config(**QUICK)
    with running(config), running(config):
        eventually(lambda: topics.members() == 2)
        topics.send(sent[:600], keyed=False, partition=lambda index: index // 7 % 2)
        eventually(topics.has_committed_all)
        topics.send(sent[600:1200])
        with topics.admin() as admin:
            admin.create_partitions({topics.input: 5})
        eventually(lambda: len(topics.ends()) == 5)
        topics.send(sent[1200:])
        eventually(lambda: has(topics, sent[: 6 * 352]) and topics.has_committed_all())
        eventually(lambda: topics.members() == 2 and len(topics.checkpoint().roots) == 5)
    assert topics.dead_letters() == []


def test_two_workers_run_to_the_end_together(topics, model_dir):
    topics, sent = topics(4), fleet(range(200))
    topics.send(sent)
    run = cli("run", "--model", model_dir, *topics.options, "--metrics-port", 0, "--until-end")
    workers = [subprocess.Popen(run) for _ in range(2)]
    assert [worker.wait(120) for worker in workers] == [0, 0]
    assert measurements(topics.windows()) == given(sent) and topics.has_committed_all()


def test_a_compacted_output_is_refused_unless_it_is_keyed_by_id(topics, until_end):
    topics, sent = topics(), fleet(range(100))
    topics.remake(topics.output, 3, **{"cleanup.policy": "compact"})
    topics.send(sent)
    with pytest.raises(DtsError, match=r'compacted.*output\.key = "id"'):
        until_end(topics.config())
    until_end(topics.config(output={"key": "id"}))
    assert measurements(topics.windows(key="id")) == given(sent)
    homes = {(json.loads(r.value)["series"], r.partition) for r in topics.records(topics.output)}
    assert len(homes) == 6 and len({partition for _, partition in homes}) > 1


def test_a_state_topic_that_deletes_is_refused(topics, until_end, new_topic):
    with pytest.raises(DtsError, match=r"set its cleanup\.policy to compact"):
        until_end(topics().config(kafka={"state_topic": new_topic()}))


@pytest.mark.parametrize("change", [{"output": {"topic": "elsewhere"}}, {"windows": {"window": 8}}])
def test_a_second_job_in_the_group_is_refused_and_the_first_goes_on(
    topics, running, until_end, change
):
    topics, sent = topics(2), fleet(range(100))
    with running(topics.config(**QUICK)):
        eventually(topics.committed)
        with pytest.raises(DtsError, match="give each job a --group of its own"):
            until_end(topics.config(**change))
        topics.send(sent)
        eventually(lambda: has(topics, sent[: 6 * 64]))


def test_state_is_restored_by_channel_name(topics, until_end, tmp_path):
    topics, sent = topics(), messages("a", range(200))
    history = [Series("pump", plant.FIRST_STEP, plant.simulate(300)[:, ::-1].copy())]
    train(history, plant.CHANNELS[::-1], plant.STEP_MS, budget_s=0).save(tmp_path / "model")
    topics.send(sent[:110])
    until_end(topics.config())
    topics.send(sent[110:])
    succeed(
        "run", "--model", tmp_path / "model", *topics.options, "--metrics-port=0", "--until-end"
    )
    assert measurements(topics.windows()) == given(sent)


def test_a_window_too_large_for_the_topic_goes_out_in_parts(topics, until_end):
    topics, sent = topics(), fleet(range(100), 2)
    topics.remake(topics.output, **{"max.message.bytes": "5000"})
    topics.send(sent)
    until_end(topics.config())
    windows = topics.windows()
    assert measurements(windows) == given(sent)
    assert any("#" in window["id"] for window in windows)
    assert all(
        window["channels"].keys() == window["forecast"]["channels"].keys() for window in windows
    )


def test_a_backlog_of_large_messages_is_read_a_few_megabytes_at_a_time(topics):
    topics = topics(2)
    body = b" " * 900_000
    topics.send([body] * 200, partition=lambda index: index % 2, compression_type="lz4")
    tracemalloc.start()
    count = sum(len(records) for records in read_topic(topics.config().kafka, topics.input))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < 60e6


def test_a_window_that_fell_back_is_filled_when_the_model_works_again(
    topics, running, imputer, monkeypatch
):
    def exhausted(*_):
        raise MemoryError("out of memory")

    topics = topics()
    monkeypatch.setattr("dts_stream.windows.windower.RETRY_MS", 500)
    topics.send(messages("a", [step for step in range(60) if step != 9]))
    with monkeypatch.context() as broken:
        broken.setattr(type(imputer), "impute", exhausted)
        with running(topics.config()):
            eventually(topics.windows)
    with running(topics.config()):
        eventually(lambda: "fallback" not in topics.windows()[-1])
    first, *_, last = topics.windows()
    assert first["id"] == last["id"] and first["revision"] < last["revision"]
    assert last["channels"]["flow"]["flags"][9] == "imputed"


@pytest.mark.parametrize("format", ["window", "rows"])
def test_refill_adds_what_came_too_late_and_keeps_what_retention_deleted(
    topics, until_end, model_dir, tmp_path, format
):
    topics, rng = topics(), random.Random(0)
    sent = [m | {"time": m["time"] + plant.STEP_MS // 2} for m in messages("a", range(400))]
    late = [sent.pop(at) for at in (350, 130, 110)]
    topics.send([m | {"time": m["time"] + rng.randint(-900, 900)} for m in sent])
    until_end(topics.config(output={"format": format}))
    topics.delete_input({0: 120})
    topics.send(late)
    (tmp_path / "dts.toml").write_text(f"output.format = {format!r}")
    times = [format_time(FIRST_MS + step * plant.STEP_MS) for step in (100, 200)]
    options = [each for each in topics.options if each not in ("--group", topics.group)]
    options += ["--config", tmp_path / "dts.toml", "--from", times[0], "--to", times[1]]
    assert "sent 4 windows" in succeed("refill", "--model", model_dir, *options)
    if format == "window":
        assert measurements(topics.windows()) == given(sent + late[1:])
    else:
        rows = highest(topics.windows()).values()
        flows = {row["flow"] for row in rows if row["flow__flag"] == "measured"}
        assert flows == {message["flow"] for message in sent + late[1:]}


def test_the_state_topic_holds_only_what_the_last_commit_needs(topics, until_end, running):
    topics = topics(2)
    for first in range(0, 1200, 400):
        topics.send(fleet(range(first, first + 400), 2))
        with running(topics.config(**QUICK)):
            eventually(topics.has_committed_all)
            time.sleep(0.5)
    until_end(topics.config())
    live = {}
    for record in topics.records(state_topic(topics.config())):
        live[record.key] = record.value
    pages, journals = 2 * 7, sum(len(root.journal.entries) for root in topics.checkpoint().roots)
    assert np.count_nonzero([value is not None for value in live.values()]) <= pages + journals + 3
