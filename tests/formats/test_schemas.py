"""Avro, Protobuf and JSON Schema in, as Confluent's own serializers write them."""

import json
import subprocess
import sys
import uuid
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Decoder, Record
from tests.formats.registry import BY_TOPIC, LocalRegistry, context, record

AT, MS = datetime(2026, 1, 2, 10, tzinfo=UTC), 1_767_348_000_000
NOW_MS = MS + 86_400_000


def decoder(registry, format, **settings):
    config = load_config(input={"format": format, **settings}, registry={"url": registry.url})
    return Decoder(config, (), discover=True)


def read(registry, format, *payloads, key=None, **settings):
    """Each reading as its series, time and channels, and the reasons for any dead letters."""
    records = [Record(payload, key, NOW_MS) for payload in payloads]
    readings, refused, _ = decoder(registry, format, **settings).decode(records, NOW_MS)
    channels = [readings.fields(row, ()) for row in range(len(readings))]
    return list(zip(readings.series, readings.time_ms.tolist(), channels, strict=True)), refused


def logical(base, name, **more):
    return {"type": base, "logicalType": name, **more}


def varint(number):
    """As Avro writes a long, and Confluent an index."""
    rest, written = number << 1 ^ number >> 63, b""
    while rest > 0x7F:
        rest, written = rest >> 7, written + bytes([rest & 0x7F | 0x80])
    return written + bytes([rest])


def test_each_avro_message_is_read_with_the_schema_that_wrote_it(registry):
    first = record(series="string", time="long", flow="int", spare="double")
    second = record(series="string", time="long", flow="double")
    second["fields"].append({"name": "level", "type": ["null", "double"], "default": None})
    old, new = registry.avro_writer(first), registry.avro_writer(second)
    base = {"series": "p", "time": MS}
    sent = old(base | {"flow": 1, "spare": 2}), new(base | {"flow": 0.1 + 0.2, "level": 4})
    found, refused = read(registry, "avro", *sent, sent[0], new(base | {"flow": 5}))
    assert [channels for *_, channels in found] == [
        {"flow": 1, "spare": 2},
        {"flow": 0.1 + 0.2, "level": 4},
        {"flow": 1, "spare": 2},
        {"flow": 5},
    ]
    assert not refused and sum("/schemas/ids" in call for call in registry.calls) == 2


@pytest.mark.parametrize(
    ("kind", "value", "expected_ms"),
    [
        (logical("long", "timestamp-millis"), AT, MS),
        (["null", logical("long", "timestamp-micros")], AT, MS),
        (logical("long", "timestamp-nanos"), MS * 10**6 + 7_000_000, MS + 7),
        (logical("long", "local-timestamp-millis"), MS, MS - 3_600_000),
        (logical("long", "local-timestamp-micros"), MS * 1000, MS - 3_600_000),
        (logical("int", "date"), date(2026, 1, 2), MS - 11 * 3_600_000),
    ],
)
def test_a_logical_time_keeps_its_own_unit_and_a_local_one_takes_the_zone(
    registry, kind, value, expected_ms
):
    write = registry.avro_writer(record(series="string", time=kind, seen=kind, flow="double"))
    sent = write({"series": "p", "time": value, "seen": value, "flow": 1})
    found = read(registry, "avro", sent, timezone="Europe/Oslo", time_unit="s")
    assert found == ([("p", expected_ms, {"flow": 1})], {})


def test_avro_decimals_enums_uuids_and_maps_are_read_as_json_would_have_them(registry):
    name = uuid.UUID(int=7)
    schema = record(
        series=logical("string", "uuid"),
        time="long",
        price=logical("bytes", "decimal", precision=9, scale=2),
        valve={"type": "enum", "name": "Valve", "symbols": ["OFF", "ON"]},
        phases={"type": "map", "values": "float"},
        expires=logical("long", "timestamp-millis"),
        shift=logical("int", "time-millis"),
        nothing="null",
    )
    fields = {"price": Decimal("-12.10"), "valve": "ON", "phases": {"a": 1.5}, "nothing": None}
    times = {"time": MS, "expires": 2**63 - 1, "shift": time(6)}
    sent = registry.avro_writer(schema)({"series": name, **fields, **times})
    expected = str(name), MS, {"price": -12.1, "valve": 1, "phases.a": 1.5}
    assert read(registry, "avro", sent) == ([expected], {})


def test_an_avro_schema_may_refer_to_others_and_be_a_batch_of_narrow_readings(registry):
    registry.add(record("a.Site", name="string"), subject="site")
    site = {"name": "a.Site", "subject": "site", "version": 1}
    registry.add(record("b.Meta", site="a.Site", at="long"), subject="b/meta", references=[site])
    batch = {"type": "array", "items": record(meta="b.Meta", tag="string", value="double")}
    schema = Schema(json.dumps(batch), "AVRO", [SchemaReference("b.Meta", "b/meta", 1)])
    meta = {"site": {"name": "north"}, "at": MS}
    sent = registry.avro_writer(schema)([{"meta": meta, "tag": t, "value": 2} for t in "xy"])
    found, _ = read(registry, "avro", sent, series="meta.site.name", time="meta.at", narrow=True)
    assert found == [("north", MS, {"x": 2}), ("north", MS, {"y": 2})]


def test_the_series_may_be_a_key_in_the_wire_format(registry):
    sent = registry.avro_writer(record(time="long", flow="double"))({"time": MS, "flow": 1})
    text = registry.avro_writer('"string"', "text")("p")
    named = registry.avro_writer(record("Key", device="string"), "named")({"device": "p"})
    for key in (b"p", text, named):
        assert read(registry, "avro", sent, key=key) == ([("p", MS, {"flow": 1})], {})


def test_what_has_no_usable_schema_is_a_dead_letter_and_its_neighbours_are_kept(registry):
    good = registry.avro_writer(record(series="string", time="long"))({"series": "p", "time": MS})
    cases = {
        b'{"series": "p"}': "no_schema_id",
        b"\0\0\0": "no_schema_id",
        b"\0\0\0\1\0": "unknown_schema",
        b"\0\0\0\1\0\1": "unknown_schema",
        b"\0\xff\xff\xff\xff": "unknown_schema",
        registry.add("{no"): "bad_schema",
        registry.add(record(x="Absent")): "bad_schema",
        registry.add("{}", "JSON"): "bad_schema",
        good[:-1]: "bad_avro",
        good + b"\0": "bad_avro",
    }
    found, refused = read(registry, "avro", *cases, good)
    assert list(refused.values()) == list(cases.values()) and len(found) == 1
    assert registry.calls.count("/schemas/ids/256") == 1


def test_a_schema_that_was_unknown_is_asked_for_again(registry):
    reader, early = decoder(registry, "avro"), Record(b"\0\0\0\0\1\2p" + varint(MS))
    assert reader.decode([early], NOW_MS).refused == {0: "unknown_schema"}
    registry.add(record(series="string", time="long"))
    assert reader.decode([early], NOW_MS).readings.series == ["p"]


def doubling(levels):
    """Records that take no bytes, and would make 2**levels values."""
    schema = record("L0", a="null")
    for level in range(1, levels):
        schema = record(f"L{level}", a=schema, b=f"L{level - 1}")
    return schema


ARRAY_OF = {"type": "array"}
HOSTILE_AVRO = {
    "a huge string": ("string", varint(2**62), "bad_avro"),
    "a negative length": ("bytes", varint(-5), "bad_avro"),
    "a huge array": (ARRAY_OF | {"items": "double"}, varint(2**62), "bad_avro"),
    "a huge map": ({"type": "map", "values": "null"}, varint(2**62), "bad_avro"),
    "endless nulls": (ARRAY_OF | {"items": "null"}, varint(1000), "too_deep"),
    "endless records": (ARRAY_OF | {"items": record("Empty")}, varint(1000), "too_deep"),
    "a deep list": (["null", "Reading"], b"\2" * 900_000 + b"\0", "too_deep"),
    "a record in itself": ("Reading", b"", "too_deep"),
    "doubling records": (doubling(30), b"", "not_an_object"),
    "a long decimal": (
        logical("bytes", "decimal", precision=9, scale=2),
        varint(900_000) + b"\7" * 900_000,
        "no_series",
    ),
}


@pytest.mark.parametrize("case", HOSTILE_AVRO)
def test_hostile_avro_is_refused(registry, case):
    kind, content, reason = HOSTILE_AVRO[case]
    assert read(registry, "avro", registry.add(record(x=kind)) + content) == ([], {0: reason})


def test_json_schema_messages_are_json_behind_a_known_id(registry):
    schema = json.dumps({"title": "Reading", "type": "object"})
    write = JSONSerializer(schema, registry.client(), conf=BY_TOPIC)
    sent = write({"series": "p", "time": AT.isoformat(), "data": {"flow": 0.1}}, context())
    others = b"\0\0\0\0\x09" + sent[5:], sent[5:], sent[:-1], sent[:5] + b"[" * 100_000
    reasons = {1: "unknown_schema", 2: "no_schema_id", 3: "bad_json", 4: "too_deep"}
    expected = [("p", MS, {"data.flow": 0.1})]
    assert read(registry, "json-schema", sent, *others) == (expected, reasons)


SITE = 'syntax = "proto3"; package plant; message Site { string name = 1; double height = 2; }'
READINGS = """
syntax = "proto3";
package plant;
import "common/site.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";

message Simple { string series = 1; int64 time = 2; double flow = 3; }
message Outer {
  message Unused {}
  message Reading {
    enum Valve { OFF = 0; ON = 1; }
    string series = 1;
    google.protobuf.Timestamp time = 2;
    double flow = 3;
    optional double level = 4;
    google.protobuf.DoubleValue heat = 5;
    Valve valve = 6;
    Site site = 7;
    map<string, sint64> counts = 8;
    google.protobuf.Struct more = 9;
  }
}
message Chain { Chain next = 1; repeated Outer.Reading readings = 2; }
"""
SITE_REFERENCE = {"name": "common/site.proto", "subject": "site", "version": 1}


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    """Call it with a message's name for its class."""
    folder, pool = tmp_path_factory.mktemp("proto"), DescriptorPool()
    (folder / "common").mkdir()
    (folder / "common/site.proto").write_text(SITE)
    (folder / "readings.proto").write_text(READINGS)
    options = "-I.", "--include_imports", "--descriptor_set_out=out", "readings.proto"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], cwd=folder, check=True)
    for file in FileDescriptorSet.FromString((folder / "out").read_bytes()).file:
        pool.Add(file)
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(f"plant.{name}"))


def serialized(registry, message):
    return ProtobufSerializer(type(message), registry.client(), BY_TOPIC)(message, context())


@pytest.mark.parametrize("form", ["compiled", "text"])
def test_protobuf_follows_message_indexes_and_references_and_a_zero_is_measured(
    registry, proto, form
):
    reading = proto("Outer.Reading")
    full = {"flow": 0.1, "level": 0, "heat": {"value": 0}, "valve": "ON", "site": {"height": 7}}
    messages = (
        proto("Simple")(series="a", time=MS, flow=2.5),
        reading(series="b", time=AT, counts={"x": -3}, more={"y": 4.5, "z": None}, **full),
        reading(time=AT),
    )
    sent = [serialized(registry, message) for message in messages]
    if form == "text":
        registry.add(SITE, "PROTOBUF", "site")
        header = registry.add(READINGS, "PROTOBUF", references=[SITE_REFERENCE])
        sent = [header + payload[5:] for payload in sent]
    more = {"site.height": 7, "counts.x": -3, "more.y": 4.5}
    assert read(registry, "protobuf", *sent, key=b"c") == (
        [
            ("a", MS, {"flow": 2.5}),
            ("b", MS, {"flow": 0.1, "level": 0, "heat": 0, "valve": 1, **more}),
            ("c", MS, {"flow": 0, "valve": 0}),
        ],
        {},
    )


def test_confluents_own_protobuf_types_need_no_reference(registry):
    text = """
        syntax = "proto3";
        import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        message Value {
          confluent.type.Decimal price = 1 [(confluent.field_meta) = {
            params: [{key: "scale", value: "2"}], doc: "EUR", tags: ["public"]
          }];
        }"""
    price = b"\x0a\x06" + b"\x0a\x02" + (1210).to_bytes(2) + b"\x18\x02"
    sent = registry.add(text, "PROTOBUF") + b"\0" + price
    found = read(registry, "protobuf", sent, key=b"p", time="@kafka")
    assert found == ([("p", NOW_MS, {"price": 12.1})], {})


def test_hostile_protobuf_is_refused(registry, proto):
    header = serialized(registry, proto("Chain")())[:5]
    chain = header + varint(1) + varint(2)

    def nested(levels):
        content = b""
        for _ in range(levels):
            length = len(content)
            content = b"\x0a" + bytes([length & 0x7F | 0x80, length >> 7]) + content
        return content

    absent = 'syntax = "proto3"; import "../absent.proto"; message M {}'
    cases = {
        header: "bad_protobuf",
        header + varint(2**30): "bad_protobuf",
        header + varint(1) + varint(-1): "bad_protobuf",
        header + varint(1) + varint(9): "bad_protobuf",
        header + b"\xff" * 1000: "bad_protobuf",
        chain + b"\x0a\xff\xff\xff\xff\x07": "bad_protobuf",
        chain + nested(40): "too_deep",
        chain + nested(4000): "bad_protobuf",
        chain + b"\x12\0" * 490_000: "too_large",
        registry.add(absent, "PROTOBUF") + b"\0": "bad_schema",
    }
    found, refused = read(registry, "protobuf", *cases)
    assert not found and list(refused.values()) == list(cases.values())


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_any_damage_to_a_message_is_read_or_refused(proto, format):
    with closing(LocalRegistry()) as registry:
        if format == "avro":
            kinds = {"more": {"type": "map", "values": ["null", "Reading", "double"]}}
            schema = record(series="string", time=logical("long", "timestamp-micros"), **kinds)
            good = registry.avro_writer(schema)({"series": "p", "time": AT, "more": {"a": 1.0}})
        else:
            reading = proto("Outer.Reading")(series="p", time=AT, more={"a": [1]}, valve=1)
            good = serialized(registry, reading)
        reader = decoder(registry, format)

        @given(st.lists(st.tuples(st.integers(5, len(good)), st.binary(max_size=12)), max_size=20))
        def check(damages):
            for at, junk in damages:
                damaged = good[:at] + junk + good[at + len(junk) :]
                decoded = reader.decode([Record(damaged)], NOW_MS)
                assert len(decoded.readings) or decoded.refused

        check()


def test_a_format_says_what_it_lacks(registry, monkeypatch):
    with pytest.raises(DtsError, match=r"set registry\.url"):
        Decoder(load_config(input={"format": "avro"}), ())
    monkeypatch.delitem(sys.modules, "dts_stream.formats.avro", raising=False)
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(DtsError, match=r"install dts-stream\[avro\]"):
        decoder(registry, "avro")
