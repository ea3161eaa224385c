"""Devices are never merged, and a status or a calendar field never splits a series."""

import numpy as np
import pandas as pd
import pytest

from dts_stream.errors import DtsError
from tests.files.support import column, csv, table, wave


def devices(offsets_s, levels, names="abc", jitter_s=0, lost=0.0, steps=("10min",) * 3):
    rng, parts = np.random.default_rng(0), []
    for i, (offset, level) in enumerate(zip(offsets_s, levels, strict=True)):
        count = pd.Timedelta("20h") // pd.Timedelta(steps[i])
        part = table(count, steps[i], thing=names[i]).assign(temp=wave(count, level, i))
        part["time"] += pd.to_timedelta(offset + rng.integers(-jitter_s, jitter_s + 1, count), "s")
        parts.append(part[rng.random(count) >= lost])
    return pd.concat(parts).sort_values("time")


@pytest.mark.parametrize("offset_s", [1, 60, 150, 200, 205, 290, 300, 450])
@pytest.mark.parametrize(("jitter_s", "lost"), [(0, 0), (4, 0.1), (0, 0.3)])
def test_devices_that_report_in_turn_are_told_apart(read, offset_s, jitter_s, lost):
    frame = devices([7, 7 + offset_s], [4, 180], jitter_s=jitter_s, lost=lost)
    data = read(csv(frame))
    assert (sorted(data.grid.keys), data.grid.step_ms) == (["a", "b"], 600_000)
    assert sorted(column(data, "temp")) == sorted(frame["temp"])


@pytest.mark.parametrize("names", ["abc", [17, 4, 9], [1.5, 2.5, 3.5]])
@pytest.mark.parametrize("offsets_s", [(0, 0), (0, 205), (0, 300), (0, 200, 400)])
@pytest.mark.parametrize("apart", [0.1, 50])
def test_devices_are_split_or_the_option_is_named(read, names, offsets_s, apart):
    frame = devices(offsets_s, [20 + apart * i for i in range(len(offsets_s))], names)
    try:
        assert len(read(csv(frame)).grid.keys) == len(offsets_s)
    except DtsError as error:
        assert "--key" in str(error)
    assert len(read(csv(frame), key="thing").grid.keys) == len(offsets_s)


def test_devices_whose_values_never_change_are_told_apart(read):
    assert read(csv(table(thing=["a", "b"] * 100).assign(temp=[4, 180] * 100))).grid.keys == [
        "a",
        "b",
    ]


def test_devices_of_different_paces_are_told_apart(read):
    frame = devices([0, 150], [4, 180], steps=["5min", "30min"])
    assert sorted(read(csv(frame)).grid.keys) == ["a", "b"]


def test_devices_that_report_at_will_stop_the_reading(read):
    frame = devices([0, 0], [4, 180])
    frame["time"] += pd.to_timedelta(np.random.default_rng(0).integers(0, 3000, len(frame)), "s")
    with pytest.raises(DtsError, match="--key"):
        read(csv(frame))
    assert len(read(csv(frame), key="").grid.keys) == 1


@pytest.mark.parametrize("lost", [0, 0.5])
@pytest.mark.parametrize("step", ["30min", "1D"])
def test_a_status_or_a_place_in_the_calendar_is_no_key(read, step, lost):
    rng, frame = np.random.default_rng(1), table(960, step)
    heating = rng.random(960) < 0.5
    frame = frame.assign(
        mode=np.where(heating, "heat", "cool"),
        power=np.where(heating, 2000, 0) + rng.integers(0, 9, 960),
        weekday=frame["time"].dt.day_name(),
        period=np.arange(960) % 48 if step == "30min" else frame["time"].dt.day_of_week,
        rounded=frame["temp"].round().astype(int),
    )
    assert len(read(csv(frame[rng.random(960) >= lost])).grid.keys) == 1


@pytest.mark.parametrize("number", [871234567890123457, 8712345678906, 8.71235e17])
def test_a_serial_number_is_no_channel(read, number):
    data = read(csv(table(code=number)))
    assert (data.channels, "left out 'code'" in data.summary) == (("temp",), True)


def test_long_numbers_that_differ_in_the_last_digit_are_different_keys(read):
    names = [871234567890123457, 871234567890123458]
    assert read(csv(devices([0, 0], [4, 9], names))).grid.keys == list(map(str, names))


def test_a_large_count_is_a_channel_and_is_never_rounded(read):
    counts = 10**15 + np.arange(200) * 1001
    counts[5] = 2**53 + 1
    data = read(csv(table(sent=counts)))
    np.testing.assert_array_equal(column(data, "sent"), np.where(counts > 2**53, np.nan, counts))
    assert "1 integers too long" in data.summary
