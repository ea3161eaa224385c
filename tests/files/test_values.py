"""Which cells are measurements, and of what kind of channel."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Decoder, Record
from dts_stream.formats.files.dataset import read_frame
from dts_stream.formats.files.delimited import read_delimited
from dts_stream.formats.files.options import ReadOptions
from tests.files.support import column, csv, table, times, wave

ON = np.arange(200) // 15 % 2


def kinds(data):
    return {name: channel.kind for name, channel in data.kinds.items()}


def narrow(frame):
    return frame.melt("time", var_name="tag")


@given(
    st.lists(
        st.tuples(
            *[st.sampled_from([85.0, -127.0, 61.0, 60.0, 20.5, 7.0, None])] * 2,
            st.sampled_from([192, 24, "192", "Good", "Bad", True, None]),
        ),
        min_size=2,
        max_size=12,
    )
)
def test_a_file_and_a_stream_drop_the_same_values(readings):
    rules = {"missing": [85, {"b": 7}], "valid": {"a": [-30, 60]}, "fields": {"a": "raw"}}
    config = load_config(input=rules | {"quality": "q", "good_quality": [192, "Good"]})
    frame = pd.DataFrame([(1.5, 1.5, 192), *readings], columns=["raw", "b", "q"], dtype=object)
    frame["time"] = table(len(frame))["time"].astype(str)
    messages = [Record(json.dumps(row), b"k") for row in frame.to_dict("records")]
    streamed = Decoder(config, ["a", "b"]).decode(messages, 2e12).readings.values
    data = read_frame(read_delimited(csv(frame)), ReadOptions(), settings=config.input)
    assert data.channels == ("a", "b")
    np.testing.assert_array_equal(data.grid.values, streamed)


def test_a_code_beside_each_value_holds_for_that_value(read):
    frame = table(hum=wave(200, 50), temp_q=np.where(ON, "Bad", "Good"))
    data = read(csv(frame), settings={"quality": "{path}_q", "good_quality": ["Good"]})
    np.testing.assert_array_equal(data.grid.values.T, [frame["temp"].mask(ON == 1), frame["hum"]])


def test_the_rules_hold_in_a_narrow_table(read):
    frame = narrow(table(RH=wave(200, 50))).assign(q=192)
    frame.loc[[3, 203], "value"], frame.loc[5, "q"] = 101, 0
    rules = {"fields": {"hum": "RH"}, "valid": {"hum": [0, 100]}}
    data = read(csv(frame), settings=rules | {"quality": "q", "good_quality": [192]})
    assert np.argwhere(np.isnan(data.grid.values)).tolist() == [[3, 1], [5, 0]]
    assert data.channels == ("temp", "hum")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"valid": {"tmep": [0, 1]}}, "input.valid names 'tmep'"),
        ({"missing": [{"tmep": 0}]}, "input.missing names 'tmep'"),
        ({"fields": {"flow": "FT1"}}, "input.fields names 'flow'"),
        ({"quality": "q", "good_quality": [1]}, "input.quality names 'q'"),
        ({"time_floor": "2030-01-01"}, "before input.time_floor"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(read, settings, cause):
    with pytest.raises(DtsError, match=cause):
        read(csv(table()), settings=settings)


def test_the_settings_for_time_and_series_apply_where_the_table_has_them(read):
    frame = table(sent=table(start="2025-06-01")["time"], line="L1")
    data = read(csv(frame), settings={"time": "sent", "series": "line", "timezone": "Asia/Tokyo"})
    assert (str(times(data)[0]), data.grid.keys) == ("2025-06-01 00:00:00+09:00", ["L1"])
    assert "no column for input.series" in read(csv(frame), settings={"series": "tags.id"}).summary
    early = table().assign(time=np.arange(200) * 1000 + 10**10)
    assert read(csv(early), settings={"time": "time", "time_unit": "ms"}).grid.step_ms == 1000


@pytest.mark.parametrize("shape", [lambda frame: frame, narrow])
@pytest.mark.parametrize("missing", ["temp=99", {"temp": 99}, ["temp=99.0"]])
def test_a_code_can_hold_for_one_channel(read, shape, missing):
    frame = table(bearing=np.resize([97, 99, 102], 200))
    frame.loc[ON == 1, "temp"] = 99
    with pytest.raises(DtsError, match="--missing 'temp=99'"):
        read(csv(shape(frame)))
    data = read(csv(shape(frame)), missing=missing)
    np.testing.assert_array_equal(
        data.grid.values.T, [frame["temp"].mask(ON == 1), frame["bearing"]]
    )
    with pytest.raises(DtsError, match="--missing names 'tmep'"):
        read(csv(shape(table())), missing="tmep=99")


@pytest.mark.parametrize("every", [2, 6, 997])
@pytest.mark.parametrize("filler", ["MM", "NA", "0"])
def test_a_column_is_judged_by_all_its_cells(read, every, filler):
    frame, some = table(3000), np.arange(3000) % every == 1
    data = read(csv(frame.assign(rain=np.where(some, frame["temp"].astype(str), filler))))
    expected = frame["temp"].where(some, 0 if filler == "0" else np.nan)
    np.testing.assert_array_equal(column(data, "rain"), expected)


def test_one_rare_cell_can_make_the_decimal_mark_unclear(read):
    with pytest.raises(DtsError, match="--decimal"):
        read(csv(table(3000).assign(temp=["0", "1,234", *["0"] * 2998])))


@pytest.mark.parametrize("units", [("W", "kW"), ("mW", "MW"), ("°C", "°F"), ("", "k")])
@pytest.mark.parametrize("odd", [1, 1000])
def test_mixed_units_are_named(read, units, odd):
    frame = table(3000)
    frame["power"] = frame["temp"].astype(str) + " " + np.where(frame.index < odd, *units[::-1])
    with pytest.raises(DtsError, match=f"mixed units.*{units[1]}|{units[1]}.*not a number"):
        read(csv(frame))
    assert read(csv(frame), channel="temp").channels == ("temp",)


def test_names_that_start_with_a_digit_are_no_quantities(read):
    assert read(csv(table(net=np.where(ON, "4G", "5G+"), room="12b"))).channels[0] == "temp"


@pytest.mark.parametrize("shape", [lambda frame: frame, narrow])
@pytest.mark.parametrize(
    "words", [("OFF", "ON"), ("Closed", "Open"), ("no", "yes"), ("False", "True"), ("0", "1")]
)
def test_a_switch_is_a_state(read, shape, words):
    frame = table(valve=np.array(words)[ON])
    frame.loc[4, "valve"] = "unavailable"
    data = read(csv(shape(frame)))
    np.testing.assert_array_equal(column(data, "valve"), np.where(frame.index == 4, np.nan, ON))
    assert kinds(data) == {"valve": "state"}
    assert "states, unless --kind says otherwise: 'valve'" in data.summary


def test_a_switchs_word_is_no_number_elsewhere(read):
    frame = table(country="NO", mode=np.resize(["on"] * 9 + ["off"] * 7 + ["auto"] * 8, 200))
    data = read(csv(frame.assign(temp=frame["temp"].astype(str).mask(ON == 1, "OPEN"))))
    assert data.channels == ("temp",)
    np.testing.assert_array_equal(column(data, "temp"), frame["temp"].mask(ON == 1))


def test_kinds_are_inferred_from_the_values_of_each_series(read):
    rng = np.random.default_rng(0)
    rain = rng.exponential(1, 400).round(1) * (rng.random(400) < 0.3)
    restarted = np.arange(400.0) % 333
    frame = table(400, total=rain.cumsum(), restarted=restarted, rain=rain, fixed=3.0)
    frame["setpoint"] = np.resize(np.where(ON, 21.5, 16), 400)
    data = read(csv(pd.concat(frame.assign(series=key) for key in "ab")))
    assert kinds(data) == {"total": "counter", "restarted": "counter", "setpoint": "state"}


def test_one_late_fall_or_third_value_makes_a_gauge(read):
    frame = table(3000, total=np.arange(3000.0), level=np.resize(ON, 3000))
    frame.loc[2990, ["total", "level"]] = 2980, 2
    assert kinds(read(csv(frame))) == {}


def test_a_switch_may_have_more_kinds_of_fault_than_values(read):
    frame = table(pump=ON.astype(str))
    frame.loc[3:5, "pump"] = ["Bad", "I/O Timeout", "#DIV/0!"]
    assert np.isnan(column(read(csv(frame)), "pump")).sum() == 3
