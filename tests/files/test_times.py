import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.errors import DtsError
from dts_stream.formats.files.dates import parse_formatted
from dts_stream.formats.files.grid import Grid
from tests.files.support import column, csv, table, times


def local(zone, start, count, step):
    return table(count).assign(time=pd.date_range(start, periods=count, freq=step, tz=zone))


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/London", "Australia/Adelaide"])
@pytest.mark.parametrize("start", ["2025-02-01", "2025-09-01"])
def test_daily_readings_with_offsets_keep_their_local_day(read, zone, start):
    frame = local(zone, start, 120, "D").drop([30, 31])
    data = read(csv(frame))
    assert list(map(str, times(data))) == list(map(str, frame["time"]))
    np.testing.assert_array_equal(column(data, "temp"), frame["temp"])


def test_local_days_written_in_utc_need_their_zone(read):
    frame = local("Europe/Berlin", "2025-09-01", 120, "D")
    text = csv(frame.assign(time=frame["time"].dt.tz_convert("UTC")))
    with pytest.raises(DtsError, match="--timezone"):
        read(text)
    assert list(times(read(text, timezone="Europe/Berlin"))) == list(frame["time"])


@pytest.mark.parametrize("step", ["1min", "15min", "1h"])
@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2025-03-30"),
        ("Europe/Lisbon", "2019-03-31"),
        ("America/Chicago", "2024-03-10"),
        ("Australia/Sydney", "2025-10-05"),
    ],
)
def test_an_hour_that_clocks_skipped_is_never_filled(read, zone, start, step):
    frame = local(zone, start, 400, step).drop([300, 301, 302])
    text = csv(frame.assign(time=frame["time"].dt.tz_localize(None)))
    with pytest.raises(DtsError, match=r"daylight saving starts.*--timezone"):
        read(text)
    assert list(times(read(text, timezone=zone))) == list(frame["time"])
    assert len(read(text, timezone="UTC").grid.step) == len(frame)


def test_a_lost_hour_is_a_gap_on_other_days_or_among_many(read):
    frame = table(2000, "1h", "2025-03-01")
    skipped = frame["time"] == "2025-03-30 02:00"
    assert len(read(csv(frame[~skipped.shift(24, fill_value=False)])).grid.step) == 1999
    assert len(read(csv(frame[~skipped & (frame.index % 101 != 50)])).grid.step) == 1979


@given(st.integers(0, 3599), st.integers(20, 180), st.integers(0, 120))
def test_a_restart_at_another_phase_loses_no_reading(shift_s, at, jitter_s):
    seconds = np.arange(200) * 3600 + np.random.default_rng(0).integers(0, jitter_s + 1, 200)
    seconds[at:] += 3 * 3600 + shift_s
    values = np.arange(200.0)[:, None]
    grid = Grid.of(["a"], np.zeros(200, int), seconds * 1000, values, 3_600_000)
    np.testing.assert_array_equal(grid.values, values)
    assert np.abs(grid.time_ms / 1000 - seconds).max() < 0.75 * 3600


def test_a_restart_half_a_step_off_keeps_the_step(read):
    frame = table(400, "1h")
    frame.loc[200:, "time"] += pd.to_timedelta(1800 + np.resize([-2, 2, 0, 1, -1], 200), "s")
    data = read(csv(frame))
    assert data.grid.step_ms == 3_600_000
    np.testing.assert_array_equal(column(data, "temp"), frame["temp"])


UNSET = [
    ("%Y-%m-%dT%H:%M:%SZ", "0001-01-01T00:00:00Z"),
    ("%Y-%m-%dT%H:%M:%S+02:00", "0001-01-01T00:00:00"),
    ("%Y-%m-%d %H:%M:%S", "0000-00-00 00:00:00"),
    ("%Y-%m-%d %H:%M:%S", "9999-12-31 23:59:59"),
    ("%Y-%m-%d %H:%M:%S", "1970-01-01 00:00:07"),
    ("%d.%m.%Y %H:%M", "30.12.1899 00:00"),
    ("%d.%m.%Y %H:%M", "01.01.0001 00:00"),
    (None, "0"),
    (None, "-62135596800"),
]


@pytest.mark.parametrize(("form", "unset"), UNSET)
def test_rows_of_an_unset_clock_are_skipped_and_counted(read, form, unset):
    frame = table()
    seconds = frame["time"].dt.as_unit("s").astype("int64").astype(str)
    frame["time"] = frame["time"].dt.strftime(form) if form else seconds
    frame.loc[[0, 100], "time"] = unset
    data = read(csv(frame))
    np.testing.assert_array_equal(column(data, "temp"), frame["temp"].drop([0, 100]))
    assert "2 rows with an impossible time skipped" in data.summary


def test_a_history_may_start_in_1970(read):
    assert len(read(csv(table(step="1D", start="1970-01-01"))).grid.step) == 200


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
@pytest.mark.parametrize("header", [False, ["when", "temp"]])
def test_epoch_times_need_no_name(read, unit, header):
    frame = table()
    epochs = frame.assign(time=frame["time"].dt.as_unit(unit).astype("int64"))
    data = read(epochs.to_csv(index=False, header=header))
    assert list(times(data).tz_localize(None)) == list(frame["time"])


def test_a_large_count_is_not_taken_for_the_time(read):
    counts = 1_500_000_000 + np.random.default_rng(0).integers(1, 9999, 200).cumsum()
    with pytest.raises(DtsError, match="--time"):
        read(table().assign(time=counts).to_csv(index=False, header=False))


@pytest.mark.parametrize("midnight_as_2400", [False, True])
def test_parts_of_a_time_may_have_lost_their_zeros(read, midnight_as_2400):
    frame = table(start="2024-12-31 12:00")
    late = (frame["time"] == frame["time"].dt.normalize()) & midnight_as_2400
    day, clock = (frame["time"] - pd.to_timedelta(late * 1, "D")).dt, frame["time"].dt
    parts = {
        "Y": day.year,
        "D": day.day_of_year,
        "HM": clock.hour * 100 + clock.minute + late * 2400,
    }
    text = csv(frame.drop(columns="time").assign(**parts))
    data = read(text, time=list(parts), time_format="%Y %j %H%M")
    assert list(times(data)) == list(frame["time"])


@given(st.datetimes(pd.Timestamp("1980"), pd.Timestamp("2100")))
def test_any_time_survives_being_stored_as_numbers(time):
    parts = [pd.Series([int(time.strftime(form))]) for form in ("%d%m%Y", "%H%M%S")]
    assert parse_formatted(parts, "%d%m%Y %H%M%S")[0] == time.replace(microsecond=0)
