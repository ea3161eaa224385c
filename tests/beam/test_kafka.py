"""The Kafka-to-Kafka pipeline on a real broker, run in process."""

import base64
import bz2
import json
import shutil

import apache_beam as beam
import pytest
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2

from dts_stream import DtsError, FillGaps
from dts_stream.beam.kafka_read import ReadFromKafka
from dts_stream.beam.kafka_write import WriteToKafka
from dts_stream.beam.launch import Launch, run_pipeline
from dts_stream.beam.own_steps import MapMessages, MapWindows
from dts_stream.beam.worker import Parking
from dts_stream.jvm.java import free_port
from dts_stream.monitoring import export
from dts_stream.stream.publisher import Publisher
from tests.beam.support import assert_same, gappy, revisions
from tests.services import unavailable
from tests.stream.checks import (
    eventually,
    given,
    measurements,
    messages,
    own_lines,
    scrape,
    succeed,
)

pytestmark = pytest.mark.kafka

SERIES = [f"pump-{n}" for n in range(6)]


@pytest.fixture
def beam_run(model_dir):
    def run(config, model=model_dir, runner="DirectRunner"):
        run_pipeline(str(model), config, runner, [], until_end=True)

    yield run
    export.stop()


def test_twenty_real_series_come_out_as_fill_gives_them(fleet, topics, beam_run):
    topics, port = topics(3), free_port()
    fleet.send(topics)
    beam_run(topics.config(metrics={"port": port}), fleet.model)
    windows, seen = topics.windows(), scrape(port)
    fleet.check(windows)
    assert seen["dts_window_latency_seconds_count"] == seen["dts_windows_total"] == len(windows)
    assert seen["dts_guidance_strength_sum"] > 0 and seen["dts_inference_seconds_count"] > 0
    assert seen["dts_messages_total"] == len(fleet.readings)


def test_disorder_and_junk_give_what_the_embedded_worker_gives(topics, beam_run, until_end):
    sent = gappy(SERIES, range(260))
    late, later = sent.pop(-100), sent.pop(3)
    sent += [late, later, b"\xff{", b"[]", *sent[-5:], late | {"time": "2999-01-01T00:00:00Z"}]
    ours, theirs = topics(2), topics(2)
    for each, run in ((ours, beam_run), (theirs, until_end)):
        each.send(sent)
        run(each.config())
    assert_same(ours.windows(), theirs.windows())
    letters = [{(v, h["reason"]) for v, h in each.dead_letters()} for each in (ours, theirs)]
    assert letters[0] == letters[1] and len(letters[0]) == 3
    origins = {(r.partition, r.offset): r.value for r in ours.records(ours.input)}
    for value, headers in ours.dead_letters():
        assert headers["topic"] == ours.input
        assert origins[int(headers["partition"]), int(headers["offset"])] == value


def test_a_series_spread_over_partitions_loses_nothing(topics, beam_run):
    topics, sent = topics(3), messages("spread", range(900))
    topics.send(sent, keyed=False, partition=lambda index: index % 3)
    beam_run(topics.config())
    assert measurements(topics.windows()) == given(sent) and not topics.dead_letters()


def test_runs_of_a_group_go_on_from_each_other_on_either_runtime(topics, beam_run, until_end):
    parts = [gappy(SERIES, range(first, first + 350)) for first in (0, 350, 700, 1050)]
    whole, topics = topics(), topics()
    for part, run in zip(parts, (beam_run, beam_run, until_end, beam_run), strict=True):
        topics.send([b"junk", *part])
        run(topics.config())
        topics.delete_input()
        whole.send(part)
    until_end(whole.config())
    windows = topics.windows()
    assert_same(windows, whole.windows())
    assert len({(w["id"], w["revision"]) for w in windows}) == len(windows)
    assert len(topics.dead_letters()) == len(parts)
    assert topics.has_committed_all()

    beam_run(topics.config())
    assert len(topics.windows()) == len(windows)


def test_nothing_is_committed_until_the_output_is_out(topics, beam_run, monkeypatch):
    topics, sent = topics(), gappy(SERIES, range(100))
    topics.send(sent)

    def refuse(*_):
        raise DtsError("the broker is full")

    with monkeypatch.context() as patch, pytest.raises(DtsError, match=r"^the broker is full$"):
        patch.setattr(Publisher, "wait", refuse)
        beam_run(topics.config())
    assert not any(at.offset for at in topics.committed().values())


def test_a_reader_that_moves_between_workers_reads_each_record_once(topics, beam_run, monkeypatch):
    topics, sent = topics(2), gappy(SERIES, range(100))
    topics.send([*sent, b"junk"])
    monkeypatch.setattr("dts_stream.stream.source.BATCH_RECORDS", 150)
    monkeypatch.setattr("dts_stream.beam.reader.GATHER_S", 0)
    monkeypatch.setattr(Parking, "take", lambda *_: None)
    port = free_port()
    beam_run(topics.config(metrics={"port": port}))
    assert scrape(port)["dts_messages_total"] == len(sent) + 1
    assert measurements(topics.windows()) == given(sent)


def test_other_window_settings_send_their_own_windows(topics, beam_run):
    topics, sent = topics(), gappy(SERIES, range(60))
    topics.send(sent)
    beam_run(topics.config())
    before = len(topics.windows())
    beam_run(topics.config(windows={"window": 20}))
    assert measurements(topics.windows()[before:]) == given(sent)


def test_an_empty_topic_ends_at_once(topics, beam_run):
    topics = topics(2)
    beam_run(topics.config())
    assert topics.windows() == [] and topics.has_committed_all()


def test_windows_can_be_changed_on_their_way_to_kafka(topics, model_dir):
    topics = topics()
    topics.send(gappy(SERIES, range(40)))
    with beam.Pipeline() as pipeline:
        windows = pipeline | ReadFromKafka(topics.config(), until_end=True) | FillGaps(model_dir)
        windows | beam.Filter(lambda w: w["series"] == "pump-1") | WriteToKafka(topics.config())
    assert {name.split("/")[0] for name in revisions(topics.windows())} == {"pump-1"}


def test_own_steps_shuffles_and_duplicates_keep_commits_and_dead_letters(topics, model_dir):
    topics, sent = topics(2), gappy(SERIES, range(100))
    topics.send([*({"series": "all", "body": message} for message in sent), b"junk"])
    config = topics.config()

    def unwrap(key, value):
        return json.loads(value)["body"] if key else value

    with Launch("direct", endless=False).pipeline() as pipeline:
        (
            pipeline
            | ReadFromKafka(config, until_end=True)
            | MapMessages(unwrap)
            | "Twice" >> beam.FlatMap(lambda batch: [batch, batch])
            | FillGaps(model_dir, config).for_kafka()
            | MapWindows(lambda w: None if w["series"] == "pump-0" else w | {"site": "north"})
            | "Again" >> beam.FlatMap(lambda output: [output, output])
            | beam.Reshuffle()
            | WriteToKafka(config)
        )
    windows = topics.windows()
    assert measurements(windows) == given([m for m in sent if m["series"] != "pump-0"])
    assert {window["site"] for window in windows} == {"north"}
    assert {value for value, _ in topics.dead_letters()} == {b"junk"}
    assert topics.has_committed_all()


def test_a_job_is_refused_beside_a_running_worker(topics, beam_run, running):
    topics = topics()
    config = topics.config(kafka={"commit_s": 0.2})
    with running(config), pytest.raises(DtsError, match="in use by a running job"):
        eventually(topics.committed)
        beam_run(config)


def test_the_command_runs_the_pipeline_without_noise(topics, model_dir):
    topics, sent = topics(), gappy(SERIES, range(40))
    topics.send(sent)
    options = "--runner", "DirectRunner", "--until-end", "--metrics-port", free_port()
    assert own_lines(succeed("run", "--model", model_dir, *topics.options, *options)) == []
    assert measurements(topics.windows()) == given(sent)


def test_no_secret_is_in_the_job_graph(topics, model_dir, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", "correct-horse")
    login = {"username": "dts", "password": {"env": "KAFKA_PASSWORD"}}
    config = topics().config(kafka={"security_protocol": "SASL_SSL", **login})
    pipeline = beam.Pipeline("FnApiRunner")
    (
        pipeline
        | ReadFromKafka(config)
        | FillGaps(model_dir, config).for_kafka()
        | WriteToKafka(config)
    )
    graph = pipeline.to_runner_api()
    opened = [graph.SerializeToString()]
    for transform in graph.components.transforms.values():
        if transform.spec.urn == common_urns.primitives.PAR_DO.urn:
            payload = beam_runner_api_pb2.ParDoPayload.FromString(
                transform.spec.payload
            ).do_fn.payload
            opened.append(bz2.decompress(base64.b64decode(payload)))
    assert b"KAFKA_PASSWORD" in b"".join(opened) and b"correct-horse" not in b"".join(opened)


def test_prism_runs_the_pipeline(topics, beam_run):
    if not shutil.which("prism"):
        unavailable("prism is not on the PATH")
    topics, sent = topics(2), gappy(SERIES, range(100))
    topics.send(sent)
    beam_run(topics.config(), runner="prism")
    assert measurements(topics.windows()) == given(sent)
