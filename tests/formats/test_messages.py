import json
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats import influx
from dts_stream.formats.decode import Decoder, Record
from dts_stream.formats.times import format_time
from dts_stream.stream.steps import check_named

TIME, MS = "2026-01-02T10:00:00Z", 1_767_348_000_000
NOW_MS = MS + 400 * 86_400_000


def decode(*messages, key=None, stamp=NOW_MS, limits=None, **settings):
    decoder = Decoder(load_config(input=settings, limits=limits or {}), ["flow", "level"])
    values = [m if isinstance(m, bytes | None) else json.dumps(m).encode() for m in messages]
    return decoder.decode([Record(value, key, stamp) for value in values], NOW_MS)


def rows(decoded):
    readings = decoded.readings
    values = np.where(np.isnan(readings.values), None, readings.values).tolist()
    return list(zip(readings.series, readings.time_ms.tolist(), values, strict=True))


def message(**fields):
    return {"series": "p", "time": TIME} | fields


def test_the_default_format_keeps_numbers_exactly_and_falls_back_to_the_key():
    decoded = decode(message(flow=0.1 + 0.2, level=None), {"time": TIME, "level": 2**53}, key=b"k")
    assert rows(decoded) == [("p", MS, [0.1 + 0.2, None]), ("k", MS, [None, 2**53])]


@pytest.mark.parametrize(
    "time",
    [
        *(MS // 1000, MS / 1000, MS, MS * 1000, MS * 10**6, str(MS)),
        *("2026-01-02T11:00:00+01:00", "2026-01-02 10:00", "2026-01-02t10:00:00.000000001z"),
    ],
)
def test_each_spelling_of_a_time_gives_the_same_instant(time):
    assert rows(decode(message(time=time)))[0][1] == MS


def test_local_times_follow_daylight_saving_and_the_repeated_hour_is_never_guessed():
    def read(time, stamp=NOW_MS):
        decoded = decode(message(time=time), timezone="Europe/Berlin", stamp=stamp)
        return decoded.refused.get(0) or format_time(rows(decoded)[0][1])

    second = int(datetime(2026, 10, 25, 1, 30, 5, tzinfo=UTC).timestamp() * 1000)
    assert read("2026-07-01 12:00") == "2026-07-01T10:00:00Z"
    assert read("2026-10-25 02:30", second - 3_600_000) == "2026-10-25T00:30:00Z"
    assert read("2026-10-25 02:30", second) == "2026-10-25T01:30:00Z"
    assert read("2026-10-25 02:30") == "ambiguous_time"
    assert read("2026-03-29 02:30") == "bad_time"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "empty"),
        (b"{", "bad_json"),
        (b"\xff\x00\xfe", "bad_json"),
        (b"12", "not_an_object"),
        (b"[" * 100_000, "too_deep"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "too_deep"),
        (b" " * 1_000_001, "too_large"),
        (dict.fromkeys(map(str, range(5000)), 1), "too_many_channels"),
        ({"time": TIME}, "no_series"),
        (message(series=["p"]), "bad_series"),
        (message(series="p" * 2000), "bad_series"),
        (message(series="\ud800"), "bad_series"),
        ({"series": "p"}, "no_time"),
        (message(time="yesterday"), "bad_time"),
        (message(time=True), "bad_time"),
        (message(time=float("nan")), "bad_time"),
        (message(time=0), "before_floor"),
        (message(time=NOW_MS + 86_400_001), "future"),
        (message(time=10**40), "future"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_junk_is_refused_with_a_reason_and_the_next_message_is_read(value, reason):
    decoded = decode(value, message(flow=1))
    assert decoded.refused == {0: reason}
    assert rows(decoded) == [("p", MS, [1, None])]


@pytest.mark.parametrize("bad", ['"high"', "[1]", "{}", "NaN", "Infinity", "1e999", "9" * 400])
def test_a_bad_field_becomes_a_gap_and_spares_its_neighbour(bad):
    decoded = decode(f'{{"series":"p","time":"{TIME}","flow":{bad},"level":3}}'.encode())
    assert rows(decoded) == [("p", MS, [None, 3])] and not decoded.refused


def test_an_integer_that_would_be_rounded_is_dead_lettered_and_spares_its_neighbour():
    decoded = decode(message(flow=2**53 + 1, level=3))
    assert rows(decoded) == [("p", MS, [None, 3])] and decoded.refused == {0: "inexact_integer"}


def test_sentinels_ranges_and_quality_codes_make_counted_gaps():
    decoded = decode(
        message(flow=65535, level=101),
        message(flow=1, level="2.5", flow_q="bad", level_q=192),
        missing=[65535],
        valid={"level": [0, 100]},
        quality="{path}_q",
        good_quality=[192],
    )
    assert [values for *_, values in rows(decoded)] == [[None, None], [None, 2.5]]
    assert decoded.gaps == {"sentinel": 1, "range": 1, "quality": 1}


def test_nested_fields_and_a_series_of_several_parts():
    nested = {"meta": {"site": "a/b", "unit": 7, "at": MS}, "data": {"q": {"v": 4}}, "level": 5}
    settings = {"series": ["meta.site", "meta.unit"], "time": "meta.at"}
    decoded = decode(nested, fields={"flow": "data.q.v"}, **settings)
    assert rows(decoded) == [("a\\/b/7", MS, [4, 5])]
    nested["data"]["q"]["ok"] = False
    settings |= {"quality": "{parent}.ok", "good_quality": [True]}
    assert rows(decode(nested, fields={"flow": "data.q.v"}, **settings))[0][2] == [None, 5]


def test_narrow_rows_alone_or_in_an_array():
    batch = [message(tag="level", value=2), message(tag="other", value=9), message(value=1)]
    decoded = decode(message(tag="FT-1", value=1), batch, format="narrow", fields={"flow": "FT-1"})
    assert rows(decoded) == [("p", MS, [1, None]), ("p", MS, [None, 2]), ("p", MS, [None, None])]
    assert decoded.refused == {1: "no_tag"} and decoded.readings.extras == [{}, {}, {"other": 9}]


def test_telegraf_metrics_alone_or_in_a_batch():
    metric = {"name": "pump", "tags": {"z": "1", "a": "2"}, "timestamp": MS // 1000}
    first, other = metric | {"fields": {"flow": 1}}, metric | {"fields": {"cpu": 3}}
    decoded = decode(first, {"metrics": [first, other]}, format="telegraf")
    assert rows(decoded)[:2] == [("pump,a=2,z=1", MS, [1, None])] * 2
    assert decoded.readings.extras == [None, None, {"cpu": 3}]
    assert rows(decode(first, format="telegraf", series="tags.a"))[0][0] == "2"


def test_influx_lines_with_escapes_strings_and_a_bad_neighbour():
    lines = (
        f'# remark\npump,series=a\\ b\\,c note="x, level=9 \\" y",flow=1.5,level=2i {MS}000000\n'
        f"no fields here at all\npump,series=d flow=t,level=oops {MS}000000\r\n"
    )
    decoded = decode(lines.encode(), b"pump flow=1", format="influx")
    assert rows(decoded) == [
        ("a b,c", MS, [1.5, 2]),
        ("d", MS, [1, None]),
        ("pump", NOW_MS, [1, None]),
    ]
    assert decoded.refused == {0: "bad_line"}


def test_an_influx_line_with_no_time_needs_the_records_own():
    assert decode(b"pump flow=1", stamp=None, format="influx").refused == {0: "no_time"}


def test_an_influx_string_may_hold_newlines_and_an_open_one_spoils_only_its_line():
    text = f'a note="x\n# y\nb flow=9 {MS}\n",flow=1 {MS}\r\n\nc note="open\nd flow=2 {MS}'
    decoded = decode(text.encode(), format="influx")
    assert rows(decoded) == [("a", MS, [1, None]), ("d", MS, [2, None])]
    assert decoded.refused == {0: "bad_line"}


@pytest.mark.parametrize(
    ("written", "measurement", "name"),
    [
        (r"a\ b\,c", "a b,c", "a b,c"),
        (r"a\=b", r"a\=b", "a=b"),
        (r"a\\b", r"a\\b", r"a\\b"),
        (r"a\"b", r"a\"b", r"a\"b"),
        (r"a\\,b", r"a\,b", r"a\,b"),
        ('"a', '"a', '"a'),
    ],
)
def test_a_backslash_in_an_influx_name_escapes_only_a_separator(written, measurement, name):
    (line,) = influx.lines(rf'{written},{written}={written} {written}="\\\"\x" 5')
    assert influx.parse_line(line) == {
        "name": measurement,
        "tags": {name: name},
        "fields": {name: r"\"\x"},
        "timestamp": 5,
    }


def test_a_field_whose_name_is_no_unicode_is_no_channel():
    record = Record(json.dumps(message(**{"\ud800": 1, "é": 2})).encode())
    decoded = Decoder(load_config(), (), discover=True).decode([record], NOW_MS)
    assert decoded.readings.extras == [{"é": 2}]


def test_python_mappings_need_no_kafka():
    value = {"series": "p", "time": datetime(2026, 1, 2, 10), "flow": np.float32(1.5)}
    decoded = Decoder(load_config(), ["flow", "level"]).decode([Record(value)], NOW_MS)
    assert rows(decoded) == [("p", MS, [1.5, None])]


def test_a_setting_for_a_channel_that_the_model_lacks_is_an_error():
    with pytest.raises(DtsError, match="'flwo'"):
        check_named(load_config(input={"valid": {"flwo": [0, 1]}}), ["flow"])


WORDS = st.sampled_from(
    [
        "series",
        "time",
        "flow",
        "tag",
        "value",
        "name",
        "tags",
        "fields",
        "timestamp",
        "metrics",
        "q",
    ]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS | st.just(MS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner),
)
ALMOST = st.dictionaries(WORDS, ANYTHING, max_size=2).map(
    lambda change: (
        message(tag="flow", value=1, name="m", fields={"flow": 1}, timestamp=MS, flow=1) | change
    )
)
LINES = st.lists(st.sampled_from([*'m,= \\"1i\n', "flow=", f" {MS}"])).map("".join).map(str.encode)


@pytest.mark.parametrize("format", ["json", "narrow", "telegraf", "influx"])
@given(st.lists(ANYTHING | ALMOST | LINES | st.binary(), max_size=8))
def test_every_message_is_read_refused_or_counted(format, messages):
    for one in messages:
        decoded = decode(one, format=format, quality="q", good_quality=[1])
        assert len(decoded.readings) or decoded.refused or decoded.gaps
        assert not np.isinf(decoded.readings.values).any()


def test_a_path_reaches_dotted_keys_and_the_items_of_lists():
    nested = message(Payload={"ns=2;s=L1.Flow": {"Value": 1.5}}, meter={"phases": [{}, {"a": 7}]})
    fields = {"flow": "Payload.ns=2;s=L1.Flow.Value", "level": "meter.phases.1.a"}
    assert rows(decode(nested, fields=fields))[0][2] == [1.5, 7]
    beyond = {"flow": "meter.phases.2.a", "level": "meter.phases.a"}
    assert rows(decode(nested, fields=beyond))[0][2] == [None, None]


@given(st.lists(st.text("ab.0", min_size=1, max_size=4) | st.integers(0, 2), max_size=5))
def test_every_nested_value_has_a_path(levels):
    node = 1.5
    for level in reversed(levels):
        node = {level: node} if isinstance(level, str) else [None] * level + [node]
    path = ".".join(map(str, ["root", *levels]))
    assert rows(decode(message(root=node), fields={"flow": path}))[0][2] == [1.5, None]


def test_the_kafka_records_own_time_can_stand_for_the_readings():
    timeless = {"series": "p", "flow": 1}
    assert rows(decode(timeless, time="@kafka", stamp=MS)) == [("p", MS, [1, None])]
    assert rows(decode(message(flow=1), time="@kafka", time_unit="s"))[0][1] == NOW_MS
    for stamp in (None, -1):
        assert decode(timeless, time="@kafka", stamp=stamp).refused == {0: "no_time"}


def test_a_code_for_no_reading_can_hold_for_one_channel():
    decoded = decode(message(flow=99, level=99), message(level=-1), missing=[-1, {"flow": 99}])
    assert [row[2] for row in rows(decoded)] == [[None, 99], [None, None]]
    with pytest.raises(DtsError, match=r"input\.missing names the channel 'flwo'"):
        check_named(load_config(input={"missing": [{"flwo": 99}]}), ["flow"])


def test_words_count_only_in_a_channel_that_is_declared_a_state():
    decoder = Decoder(load_config(channels={"level": {"kind": "state"}}), ["flow", "level"])
    decoded = decoder.decode([Record(message(flow="OPEN", level="OPEN"))], NOW_MS)
    assert (rows(decoded)[0][2], decoded.gaps) == ([None, 1], {"not_a_number": 1})


def discovered(*messages, **settings):
    records = [Record(json.dumps(each).encode(), None, NOW_MS) for each in messages]
    decoded = Decoder(load_config(**settings), (), discover=True).decode(records, NOW_MS)
    return decoded.readings.extras, decoded.gaps


def test_with_no_model_every_number_is_a_field_under_the_same_value_rules():
    sent = message(
        flow=1.5, n=2, on=True, text="12", pump="ON", code="0042", note="hi", deep={"a": 3}
    )
    fields = {"flow": 1.5, "n": 2, "on": 1, "text": 12, "pump": 1, "deep.a": 3}
    assert discovered(sent) == ([fields], {})
    rules = {"missing": [-1], "valid": {"b": [0, 5]}, "quality": "{path}_q", "good_quality": [0]}
    sent = message(a=-1, b=9, c=1, c_q=3, d=4, d_q=0, e=2**53 + 1, f=float("inf"))
    reasons = ("sentinel", "range", "quality", "inexact_integer", "not_a_number")
    assert discovered(sent, input=rules) == ([{"d": 4}], dict.fromkeys(reasons, 1))
    named = {"fields": {"flow": "data.0"}}
    assert discovered(message(data=[7], other=1), input=named) == ([{"flow": 7}], {})


def test_series_can_be_included_and_excluded_by_pattern():
    sent = [message(series=name, flow=n) for n, name in enumerate(["p-1", "p-test", "w-1"])]
    fleet = {"include": ["p-*"], "exclude": ["*-test"]}
    assert discovered(*sent, fleet=fleet) == ([{"flow": 0}], {"excluded": 2})


CELLS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(["1.5", "", []])
)


@given(st.dictionaries(st.sampled_from(["series", "time", "flow", "level", "x"]), CELLS))
def test_the_shortcut_for_plain_json_changes_no_result(changes):
    records = [Record(json.dumps(message(flow=1.5) | changes).encode(), b"key", NOW_MS)]
    quick, slow = (Decoder(load_config(), ["flow", "level"]) for _ in range(2))
    assert quick._plain(json.dumps(message(flow=1)).encode()) == ("p", TIME, 1, None)
    slow._plain = None
    ours, theirs = quick.decode(records, NOW_MS), slow.decode(records, NOW_MS)
    assert (rows(ours), *ours[1:]) == (rows(theirs), *theirs[1:])


_cells = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["on", "1", {"b": 1}])
)


@given(st.dictionaries(st.sampled_from(["a", "b", "a.b", "time2"]), _cells))
def test_a_discovered_field_reads_the_same_once_its_name_is_known(fields):
    def decode(decoder, cells):
        found = decoder.decode([Record(json.dumps(message() | cells).encode())], NOW_MS)
        return [list(each.items()) for each in found.readings.extras or ()], *found[1:]

    new, used = (Decoder(load_config(), [], discover=True) for _ in range(2))
    decode(used, dict.fromkeys(fields, 1.5))
    assert decode(used, fields) == decode(new, fields)
