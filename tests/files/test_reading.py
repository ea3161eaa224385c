import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import ChannelConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.dataset import read_file, read_frame
from dts_stream.formats.files.delimited import read_delimited
from dts_stream.formats.files.options import ReadOptions

TIMES = pd.date_range("2024-03-12 22:00", periods=30, freq="h")
TABLE = pd.DataFrame({"flow": 1200.25 + np.arange(30) ** 2, "T °C": np.arange(30) / 4 - 2})
CLEAN = TABLE.set_axis(TIMES).to_csv(index_label="time")
HEADER, BODY = CLEAN.split("\n", 1)
PUBLISHED = Path(__file__).parents[3] / "shared/data/as-published"


def timed(**columns):
    return pd.concat([pd.DataFrame(columns), TABLE], axis=1).to_csv(index=False)


def spelt(form):
    return timed(time=TIMES.strftime(form))


def german(text):
    return text.replace(",", ";").replace(".", ",")


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": german(CLEAN),
    "thousands points": german(CLEAN).replace(";12", ";1.2"),
    "quoted, with spaces": "\n".join(
        '"' + line.replace(",", '", "') + '"' for line in CLEAN.splitlines()
    ),
    "aligned with spaces": 'time   flow   "T °C"\n' + BODY.replace(" ", "T").replace(",", "   "),
    "latin-1": CLEAN.encode("latin-1"),
    "utf-16": CLEAN.encode("utf-16"),
    "byte-order mark, CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "minus signs": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
    "units in cells": HEADER + "\n" + BODY.replace("\n", " °C\n"),
    "title": "Pump house 3\n\n# exported 2024-04-01\n" + CLEAN,
    "dated title": "2024-04-01,export,\n" + CLEAN,
    "table of metadata": "latitude,longitude,timezone\n52.5,13.4,GMT\n\n" + CLEAN,
    "second header": f"{HEADER}\nts,m3/h,degC\n{BODY}",
    "groups above": f",Values,\n{CLEAN}",
    "total and blank rows": CLEAN + ",,\nTotal,1,2\nEnd of report\n",
    "two exports joined": CLEAN[: CLEAN.index("2024-03-13 10")]
    + HEADER
    + "\n"
    + CLEAN[CLEAN.index("2024-03-13 10") :],
    "trailing separator": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "row names": HEADER + "\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.splitlines())),
    "row counter and text": timed(No=range(30), time=TIMES, sky=["sun", "rain", "rain"] * 10),
    "newest first, with repeats": "\n".join(
        [HEADER, *BODY.splitlines()[::-1], *BODY.splitlines()[:3]]
    ),
    "time last": TABLE.assign(when=TIMES).to_csv(index=False),
    "jitter": timed(time=TIMES + pd.to_timedelta(np.resize([0, -1, 2], 30), unit="s")),
    "day first": spelt("%d/%m/%Y %H:%M"),
    "month first": spelt("%m/%d/%y %I:%M %p"),
    "dots": spelt("%d.%m.%Y %H:%M:%S"),
    "month names": spelt("%d-%b-%Y %H:%M"),
    "no time at midnight": spelt("%d/%m/%Y %H:%M").replace(" 00:00", ""),
    "24:00": CLEAN.replace("13 00:00", "12 24:00"),
    "compact": spelt("%Y%m%d%H"),
    "offsets": timed(
        time=[t.tz_localize("UTC").tz_convert(f"Etc/GMT-{i % 2}") for i, t in enumerate(TIMES)]
    ),
    "epoch seconds": timed(ts=TIMES.as_unit("s").asi8),
    "epoch nanoseconds": timed(timestamp=TIMES.as_unit("ns").asi8),
    "spreadsheet days": timed(Date=(TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)),
    "date and time": timed(Date=TIMES.strftime("%d/%m/%Y"), Time=TIMES.strftime("%H.%M.%S")),
    "date and hour": timed(date=TIMES.date, Hour=TIMES.hour),
    "four columns": timed(year=TIMES.year, month=TIMES.month, day=TIMES.day, hour=TIMES.hour),
    "date and digits": timed(date=TIMES.date, time=TIMES.hour * 100),
    "three columns and a clock": timed(
        YY=TIMES.year % 100, MM=TIMES.month, DD=TIMES.day, time=TIMES.time
    ),
    "short year first": spelt("%y-%m-%d %H:%M"),
    "footnote": CLEAN + "T2: at 2 m, in the shade\n",
    "hour column and an id": timed(time=TIMES, hour=TIMES.hour, plant_id=41),
    "narrow": TABLE.assign(time=TIMES).melt("time", var_name="tag").to_csv(index=False),
    "json lines": TABLE.assign(time=TIMES.astype(str)).to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("name", SAME)
def test_ordinary_variants_read_as_the_clean_file(read, name):
    data = read(SAME[name])
    assert data.channels == ("flow", "T °C")
    assert data.grid.step_ms == 3_600_000
    np.testing.assert_array_equal(data.grid.time_ms, TIMES.as_unit("ms").asi8)
    np.testing.assert_array_equal(data.grid.values, TABLE)


REFUSED = {
    "two columns 'flow__lo'": CLEAN.replace("T °C", "flow__lo"),
    "header has 3 fields": HEADER + "\n" + BODY.replace(".25,", ",25,"),
    "another order": CLEAN + "time,T °C,flow\n2024-03-15,1,2\n",
    "'2024-13-03 23:00:00'": CLEAN.replace("03-12 23", "13-03 23"),
    "--timezone": spelt("%Y-%m-%d %H:%M CET"),
    "no data rows": HEADER + "\n",
    "line 3 has 2 fields": CLEAN.replace("23:00:00,1201.25", "23:00:00"),
    "'about 12' in data row 2": CLEAN.replace("1201.25", "about 12"),
    "'2024-03-42 23:00:00' in data row 2": CLEAN.replace("03-12 23", "03-42 23"),
    "'' in data row 2": CLEAN.replace("2024-03-12 23:00:00", ""),
    "'soon' in data row 2": CLEAN.replace("2024-03-12 23:00:00", "soon"),
    "only some of the times": CLEAN.replace("12 23:00:00", "12 23:00:00+01:00"),
    "not closed": timed(time=TIMES, x=1).replace("\n", ",ok\n").replace("-1.75,ok", '-1.75,"ok'),
    "--date-order": "time,a\n01/02/2024,1\n02/02/2024,2\n03/02/2024,3\n",
    "--decimal": "time;a\n2024-01-01;1,234\n2024-01-02;2,345\n",
    "--time": timed(start=TIMES, end=TIMES + pd.Timedelta("1h")),
    "holds dates": TABLE.to_csv(index=False),
    "--missing -9999": CLEAN.replace("1201.25", "-9999"),
    "--missing 65535": CLEAN.replace("1201.25", "65535"),
    "--missing -200": CLEAN.replace(",-1.75", ",-200")
    .replace(",-1.5", ",-200")
    .replace(",-1.25", ",-200"),
    "--step": "time,a\n2024-01-01,1\n",
    "calendar months": timed(time=pd.date_range("2020", periods=30, freq="MS")),
    "line 2 is not JSON": '{"time": 1}\n{"time": \n',
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(read, cause):
    with pytest.raises(DtsError, match=cause):
        read(REFUSED[cause])


def test_options_settle_what_is_ambiguous(read):
    assert read(REFUSED["--date-order"], date_order="dmy").grid.step_ms == 86_400_000
    assert read(REFUSED["--decimal"], decimal=",").grid.values[0, 0] == 1.234
    assert read(REFUSED["--decimal"], decimal=".").grid.values[0, 0] == 1234
    assert read(REFUSED["--time"], time="end").time_name == "end"
    assert np.isnan(read(REFUSED["--missing -9999"], missing="-9999").grid.values[1, 0])
    assert read(REFUSED["--missing -9999"], keep=-9999).grid.values[1, 0] == -9999
    assert (
        read(CLEAN.replace("flow", "поток").encode("cp1251"), encoding="cp1251").channels[0]
        == "поток"
    )
    assert (
        read(spelt("%Hh %j of %Y"), time="time", time_format="%Hh %j of %Y").grid.step_ms
        == 3_600_000
    )


def test_the_summary_says_what_was_inferred_and_set_aside(read):
    text = (
        SAME["row counter and text"].replace("1201.25", "Bad") + "30,2024-03-12 22:00:10,sun,1,2\n"
    )
    assert read(text).summary == (
        "time 'time'; 30 steps of 1h from 2024-03-12 22:00:00; channels (2) 'flow', 'T °C'; "
        "left out 'No', 'sky'; 1 cells that are not numbers taken as gaps; "
        "1 readings shared a step, where the nearest was kept"
    )


@pytest.mark.parametrize("column", ["series", "Device ID", "pump"])
@pytest.mark.parametrize("keys", [["007", "NA", "7"], ["1", "2", "3"]])
def test_series_are_found_and_their_keys_stay_text(read, column, keys):
    table = pd.concat(TABLE.assign(time=TIMES, **{column: key}) for key in keys)
    data = read(table.sort_values("time", kind="stable").to_csv(index=False))
    assert (data.grid.keys, data.channels) == (keys, ("flow", "T °C"))
    np.testing.assert_array_equal(data.grid.values, pd.concat([TABLE] * 3))


@pytest.mark.parametrize("stagger_s", [0, 13])
def test_series_with_gaps_are_told_apart_by_a_column_of_any_name(read, stagger_s):
    times = pd.date_range("2024", periods=200, freq="min")
    table = pd.concat(
        pd.DataFrame({"time": times + pd.Timedelta(seconds=k * stagger_s), "pump": k, "a": 0.5})
        for k in range(3)
    )
    data = read(table.sample(frac=0.7, random_state=0).to_csv(index=False))
    assert (sorted(data.grid.keys), data.channels, data.grid.shared) == (["0", "1", "2"], ("a",), 0)


def test_a_column_that_cycles_is_no_key(read):
    table = TABLE.assign(time=TIMES, phase=np.arange(30) % 3, shift=list("abc") * 10).drop([7, 20])
    data = read(table.to_csv(index=False))
    assert (len(data.grid.keys), data.channels) == (1, ("flow", "T °C", "phase"))


def test_series_that_no_single_column_tells_apart_are_never_merged(read):
    table = pd.concat(TABLE.assign(time=TIMES, hall=a, line=b) for a in "xy" for b in "pq")
    with pytest.raises(DtsError, match="--key"):
        read(table.to_csv(index=False))
    data = read(table.to_csv(index=False), key=["hall", "line"])
    assert data.grid.keys == ["x/p", "x/q", "y/p", "y/q"]


def test_a_narrow_table_of_many_series_is_read(read):
    wide = pd.concat(TABLE.assign(time=TIMES, sensor=key) for key in "ab")
    data = read(wide.melt(["time", "sensor"]).sample(frac=1, random_state=0).to_csv(index=False))
    assert (sorted(data.grid.keys), sorted(data.channels)) == (["a", "b"], ["T °C", "flow"])
    np.testing.assert_array_equal(data.grid.values[:30, data.channels.index("flow")], TABLE["flow"])


@pytest.mark.parametrize("step", ["10min", "1h"])
@pytest.mark.parametrize("order", [1, -1])
def test_local_times_keep_both_hours_when_clocks_go_back(read, step, order):
    local = pd.date_range("2024-10-27 00:00", periods=30, freq=step, tz="Europe/Berlin")
    text = TABLE.assign(time=local.tz_localize(None))[::order].to_csv(index=False)
    with pytest.raises(DtsError, match="--timezone"):
        read(text)
    data = read(text, timezone="Europe/Berlin")
    np.testing.assert_array_equal(data.grid.time_ms, local.as_unit("ms").asi8)
    np.testing.assert_array_equal(data.grid.values, TABLE)


def test_a_time_that_the_zone_skipped_is_refused(read):
    with pytest.raises(DtsError, match="skipped"):
        read(
            timed(time=pd.date_range("2024-03-31", periods=30, freq="h")), timezone="Europe/Berlin"
        )


def test_a_wind_direction_is_taken_as_an_angle(read):
    turning = np.arange(30) * 35.0 % 360
    assert read(timed(time=TIMES, wind_dir=turning, load=turning)).kinds == {
        "wind_dir": ChannelConfig("angle")
    }


def test_nested_json_gets_dotted_names(read):
    lines = [
        json.dumps({"time": str(t), "pump": {"flow": i or float("nan")}})
        for i, t in enumerate(TIMES)
    ]
    data = read("\n".join(lines), "export.jsonl")
    assert data.channels == ("pump.flow",)
    np.testing.assert_array_equal(data.grid.values[:3, 0], [np.nan, 1, 2])


def test_parquet_types_are_read_and_the_rest_left_out(tmp_path):
    table = TABLE.assign(
        on=True, count=pd.array([None, *range(29)], "Int32"), tags=[[1]] * 30, raw=b"\xff"
    )
    table.set_axis(TIMES).to_parquet(tmp_path / "export.parquet")
    data = read_file(tmp_path / "export.parquet", ReadOptions())
    assert data.channels == ("flow", "T °C", "on", "count")
    np.testing.assert_array_equal(data.grid.values[0], [1200.25, -2, 1, np.nan])


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=30),
    st.booleans(),
)
def test_every_float_survives_text_exactly(numbers, decimal_comma):
    text = "time,a\n" + "".join(f"{t},{x!r}\n" for t, x in zip(TIMES, numbers, strict=False))
    options = ReadOptions(channel="a", keep=numbers, decimal="," if decimal_comma else None)
    data = read_frame(read_delimited(german(text) if decimal_comma else text), options)
    assert data.grid.values[:, 0].tolist() == numbers


@given(
    st.lists(
        st.tuples(st.integers(0, 200), st.integers(0, 9), st.text(',;"\n -:.019aZ', max_size=4)),
        max_size=4,
    )
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(edits):
    text = CLEAN[: CLEAN.index("2024-03-13 03")]
    for at, cut, inserted in edits:
        text = text[:at] + inserted + text[at + cut :]
    try:
        data = read_frame(read_delimited(text), ReadOptions())
    except DtsError as error:
        assert "\n" not in str(error)
    else:
        assert len(data.grid.step) <= text.count("\n") + 1


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published files beside the repo")
@pytest.mark.parametrize(
    ("name", "reading", "channels"),
    [
        ("mpi_roof.csv", "3,000 steps of 10min from 2024-06-09 11:40:00", 21),
        ("datatraining.txt", "8,143 steps of 1min from 2015-02-04 17:51:00", 6),
        ("PRSA_Data_Dongsi.csv", "3,000 steps of 1h from 2013-03-01 00:00:00", 11),
        ("Condat_2020-05.csv", "3,000 steps of 1min from 2020-05-01 00:00:00+00:00", 23),
        ("Metro_Interstate_Traffic_Volume.csv", "11,760 steps of 1h from 2012-10-02 09:00:00", 5),
    ],
)
def test_published_files_need_no_option_but_missing(name, reading, channels):
    data = read_file(PUBLISHED / name, ReadOptions(missing=-9999))
    assert reading in data.summary
    assert (len(data.channels), len(data.grid.keys)) == (channels, 1)
    assert data.grid.shared == (1819 if name.startswith("Metro") else 0)
