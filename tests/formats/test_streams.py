"""From Confluent's serializers to its deserializer, through a real broker."""

import signal

import apache_beam as beam
import pytest

from dts_stream import plant
from dts_stream.beam.fill_gaps import FillGaps
from dts_stream.beam.kafka_write import WriteToKafka
from dts_stream.beam.own_steps import MapWindows
from dts_stream.formats.encode import read_output
from dts_stream.formats.times import format_time
from dts_stream.stream.refill import refill
from tests.beam.test_flink import stack, start
from tests.formats.registry import record
from tests.stream.checks import eventually, given, highest, measurements, messages

__all__ = ["stack", "start"]

pytestmark = pytest.mark.kafka

READING = record(
    series="string",
    time={"type": "long", "logicalType": "timestamp-millis"},
    **{name: ["null", "double"] for name in plant.CHANNELS},
)


def gappy(series, steps):
    return [m | {"flow": None} if n % 7 == 3 else m for n, m in enumerate(messages(series, steps))]


def send(registry, topics, sent, schema=READING):
    topics.send(list(map(registry.avro_writer(schema, topics.input), sent)))


def avro(registry, topics, **output):
    output = {"encoding": "avro", **output}
    return topics.config(input={"format": "avro"}, output=output, registry={"url": registry.url})


def published(registry, topics):
    payloads = [record.value for record in topics.records(topics.output)]
    return registry.read_avro(topics.output, payloads)


def is_waiting(registry, call):
    """Whether it has made this call several times."""
    return sum(call in path for path in registry.calls) > 2


def test_a_registry_that_is_away_pauses_the_worker_and_loses_nothing(
    registry, topics, running, until_end, caplog
):
    topics, sent = topics(2), gappy("a", range(100)) + gappy("b", range(100))
    send(registry, topics, sent)
    topics.send([b"\0\0\0\0\x63"])
    config = avro(registry, topics)
    registry.close()
    with running(config):  # and stopped while it waits
        eventually(lambda: "waiting for the schema registry" in caplog.text)
    assert not topics.records(topics.output) and not topics.dead_letters()

    registry.fault, registry.calls = (503, b""), []
    registry.start()
    with running(config):
        eventually(lambda: is_waiting(registry, "/schemas/ids"))
        registry.fault = None
        eventually(topics.has_committed_all)
    until_end(config)
    windows = published(registry, topics)
    assert measurements(windows) == given(sent)
    assert all(window["forecast"] for window in windows)
    assert "imputed" in windows[0]["channels"]["flow"]["flags"]
    assert [headers["reason"] for _, headers in topics.dead_letters()] == ["unknown_schema"]


def test_a_stop_while_the_outputs_schema_cannot_be_registered_loses_nothing(
    registry, topics, running, until_end
):
    topics, sent = topics(), gappy("a", range(100))
    topics.send(sent)
    config = topics.config(output={"encoding": "avro"}, registry={"url": registry.url})
    registry.fault = 503, b""
    with running(config):
        eventually(lambda: is_waiting(registry, "/versions"))
    registry.fault = None
    until_end(config)
    assert measurements(published(registry, topics)) == given(sent)


@pytest.mark.parametrize(("encoding", "format"), [("avro", "window"), ("connect", "rows")])
def test_refill_reads_the_input_and_the_output_in_their_formats(
    registry, topics, until_end, model_dir, encoding, format
):
    topics, sent = topics(), messages("a", range(96))
    late, config = sent.pop(40), avro(registry, topics, encoding=encoding, format=format)
    send(registry, topics, sent)
    until_end(config)
    topics.delete_input()
    send(registry, topics, [late])
    assert refill([str(model_dir)], config, late["time"], late["time"] + 1) == {"sent": 1}
    output = highest(read_output(record.value, config) for record in topics.records(topics.output))
    if format == "window":
        assert measurements(output.values()) == given([*sent, late])
    else:
        flows = {row["time"]: row["flow"] for row in output.values()}
        assert flows == {format_time(each["time"]): each["flow"] for each in [*sent, late]}


def test_an_avro_window_that_is_too_large_goes_out_in_parts(registry, topics, until_end):
    topics, sent = topics(), messages("a", range(32))
    topics.remake(topics.output, **{"max.message.bytes": "1500"})
    send(registry, topics, sent)
    until_end(avro(registry, topics, key="id"))
    windows = published(registry, topics)
    assert len(windows) > 1 and measurements(windows) == given(sent)


@pytest.mark.parametrize("plain", [True, False])
def test_a_users_own_step_gets_dicts_which_go_out_as_avro(registry, topics, model_dir, plain):
    topics, sent = topics(), gappy("a", range(64))
    config, payloads = avro(registry, topics), list(map(registry.avro_writer(READING), sent))
    with beam.Pipeline("FnApiRunner") as pipeline:
        fill, own_step = FillGaps(model_dir, config), beam.Map if plain else MapWindows
        windows = pipeline | beam.Create(payloads) | (fill if plain else fill.for_kafka())
        windows | own_step(lambda window: window | {"site": "north"}) | WriteToKafka(config)
    windows = published(registry, topics)
    assert measurements(windows) == given(sent) and {each["site"] for each in windows} == {"north"}


@pytest.mark.flink
def test_avro_goes_through_flink_which_waits_for_the_registry_and_can_be_stopped_then(
    registry, topics, start, model_dir
):
    topics, sent = topics(2), gappy("a", range(64)) + gappy("b", range(64))
    send(registry, topics, sent + messages("a", range(64, 90)) + messages("b", range(64, 90)))
    registry.fault, registry.calls = (503, b""), []
    settings = f'input.format = "avro"\noutput.encoding = "avro"\nregistry.url = "{registry.url}"'
    run = start(model_dir, topics, settings=settings)
    run.until(lambda: is_waiting(registry, "/schemas/ids"))
    registry.fault = None
    run.until(lambda: measurements(published(registry, topics)).items() >= given(sent).items())
    assert not topics.dead_letters()

    newer = READING | {"doc": "A later version"}
    unseen = list(map(registry.avro_writer(newer, topics.input), messages("a", [90])))
    registry.fault, registry.calls = (503, b""), []
    topics.send(unseen)
    run.until(lambda: is_waiting(registry, "/schemas/ids"))
    assert run.end(signal.SIGTERM) == 0
    assert not topics.has_committed_all() and not topics.dead_letters()
