import numpy as np
import pandas as pd
import pytest

from dts_stream.errors import DtsError
from tests.files.support import column, csv, table

DAYS = table(60, "1D", "2024-01-01").rename(columns={"temp": "kWh"})
PERIODS = DAYS.assign(until=DAYS["time"] + pd.Timedelta("1D"))


def total(rows, how="sum"):
    summed = {"time": "min", "kWh": how} | ({"until": "max"} if "until" in rows else {})
    return pd.DataFrame([{name: rows[name].agg(way) for name, way in summed.items()}]).round(
        {"kWh": 2}
    )


INCLUSIVE = DAYS.assign(until=DAYS["time"])
WITH_TOTALS = {
    "last": [PERIODS, total(PERIODS)],
    "first": [total(PERIODS), PERIODS],
    "a mean": [PERIODS, total(PERIODS, "mean")],
    "months and all": [PERIODS[:31], total(PERIODS[:31]), PERIODS[31:], total(PERIODS[31:])],
    "inclusive ends": [INCLUSIVE, total(INCLUSIVE, "mean")],
    "no end": [DAYS, total(DAYS)],
    "on the day after": [DAYS, total(DAYS).assign(time=pd.Timestamp("2024-03-01"))],
}


@pytest.mark.parametrize("name", WITH_TOTALS)
def test_a_total_with_a_time_is_no_reading(read, name):
    data = read(csv(pd.concat(WITH_TOTALS[name])), time="time")
    np.testing.assert_array_equal(column(data, "kWh"), DAYS["kWh"])
    assert "rows that total others skipped" in data.summary


def test_each_series_may_have_its_total(read):
    rows = pd.concat(WITH_TOTALS["last"])
    data = read(csv(pd.concat(rows.assign(meter=key) for key in "ab")), time="until")
    np.testing.assert_array_equal(column(data, "kWh"), np.tile(DAYS["kWh"], 2))


def test_a_subtotal_that_only_its_size_gives_away_stops_the_reading(read):
    subtotal = total(DAYS[:31])
    text, value = csv(pd.concat([DAYS[:31], subtotal, DAYS[31:]])), subtotal["kWh"][0]
    with pytest.raises(DtsError, match=f"--missing 'kWh={value}'"):
        read(text)
    np.testing.assert_array_equal(column(read(text, missing={"kWh": value}), "kWh"), DAYS["kWh"])
    assert column(read(text, keep=value), "kWh")[0] == value


def test_readings_that_arrived_late_are_no_totals(read):
    late = DAYS.assign(received=DAYS["time"].mask(DAYS.index // 10 == 2, DAYS["time"][30]))
    np.testing.assert_array_equal(column(read(csv(late), time="time"), "kWh"), DAYS["kWh"])
