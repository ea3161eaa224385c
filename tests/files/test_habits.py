import numpy as np
import pandas as pd
import pytest

from dts_stream.formats.files.dataset import read_frame
from dts_stream.formats.files.habits import absent
from dts_stream.formats.files.options import ReadOptions
from tests.files.support import csv, table


def by_habit(data, frame, series=0):
    """For each of the frame's times, whether the first channel is absent then by habit."""
    steps = frame["time"].dt.as_unit("ms").astype("int64").to_numpy() // data.grid.step_ms
    return absent(data.habits, data.grid, np.full(len(steps), series), steps)[:, 0]


def hours(frame):
    return frame["time"].dt.hour + frame["time"].dt.minute / 60


@pytest.mark.parametrize("days", [3, 10, 365])
@pytest.mark.parametrize("as_rows", [True, False])
def test_nights_are_no_gaps_though_dusk_moves(read, days, as_rows):
    frame = table(days * 144)
    light = (hours(frame) - 12).abs() < 6 + 2.5 * np.sin(frame.index / 144 / 58)
    lost = (frame.index % (144 * 3)).isin(range(210, 219))  # from 11:00, every third day
    kept = light & ~lost
    data = read(csv(frame[kept] if as_rows else frame.assign(temp=frame["temp"].where(kept))))
    inside = slice(*frame.index[kept][[0, -1]])
    np.testing.assert_array_equal(by_habit(data, frame)[inside], ~light[inside])
    assert "by habit: 'temp'" in data.summary


@pytest.mark.parametrize("days", [3, 10, 60])
@pytest.mark.parametrize("cheap_weekends", [False, True])
def test_a_register_is_absent_in_the_others_hours(read, days, cheap_weekends):
    frame = table(days * 24, "1h")
    peak = hours(frame).between(7, 21) & ~((frame["time"].dt.day_of_week > 4) & cheap_weekends)
    data = read(csv(frame.assign(temp=frame["temp"].where(peak), low=frame["temp"].mask(peak))))
    steps = data.grid.step[7:]
    found = absent(data.habits, data.grid, np.zeros_like(steps), steps)
    np.testing.assert_array_equal(found, np.c_[~peak, peak][7:])


@pytest.mark.parametrize("step", ["1h", "1D"])
def test_weekends_are_absent_by_habit_in_the_past_and_the_future(read, step):
    frame = table(pd.Timedelta("56D") // pd.Timedelta(step), step)
    working = frame["time"].dt.day_of_week < 5
    data = read(csv(frame[working & (frame["time"] < "2025-06-19")]))
    np.testing.assert_array_equal(by_habit(data, frame), ~working)


def test_a_slow_channel_and_a_brief_nightly_restart_are_filled(read):
    frame = table(1440)
    frame["slow"] = frame["temp"].where(frame.index % 18 == 0)
    assert read(csv(frame[~(frame.index % 144).isin([20, 21])])).habits == []


@pytest.mark.parametrize("step", ["1min", "10min", "1h", "1D"])
@pytest.mark.parametrize("longest", [1, 12, 100, 700])
def test_readings_lost_by_chance_are_no_habit(step, longest):
    frame = table(3456, step, "2025-04-15")
    for seed in range(10):
        rng, lost = np.random.default_rng(seed), np.zeros(3456, bool)
        for start in rng.integers(0, 3456, 2 + 1800 // longest):
            lost[start : start + rng.integers(1, longest + 1)] = True
        lost[:20] = False
        assert read_frame(frame[~lost], ReadOptions(timezone="UTC")).habits == []


def test_single_readings_lost_often_are_no_habit():
    frame = table(3456, "1h", "2025-04-15")
    for seed in range(40):
        lost = np.random.default_rng(seed).integers(2, 6, 3456).cumsum()
        assert read_frame(frame[~frame.index.isin(lost)], ReadOptions()).habits == []


def test_a_dropout_every_few_hours_is_filled(read):
    frame = table(4000)
    assert read(csv(frame[frame.index % 24 < 16])).habits == []


def test_habits_can_be_filled_on_request(read):
    frame = table(1440)
    assert read(csv(frame[hours(frame).between(6, 18)]), habitual="fill").habits == []


def test_long_outages_that_are_roughly_a_week_apart_are_no_habit(read):
    frame = table(4 * 1008)
    outages = [range(200, 800), range(1250, 1850), range(2200, 2790), range(3260, 3850)]
    assert not read(csv(frame.drop([step for outage in outages for step in outage]))).habits
