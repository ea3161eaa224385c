"""Wild readings, long gaps, held values and counters, in tables."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dts_stream
from dts_stream import DtsError, plant
from dts_stream.cli.main import cli
from dts_stream.formats.files.grid import Grid
from tests.model.support import streamed, with_gaps


def frame_of(values, names=plant.CHANNELS):
    times = pd.date_range("2026-01-01", periods=len(values), freq="10min", name="time")
    return pd.DataFrame(values, times, list(names))


def fill(tmp_path, frame, *options):
    frame.to_csv(tmp_path / "in.csv")
    words = ["fill", tmp_path / "in.csv", "--budget", 0, "--out", tmp_path / "out.csv", *options]
    result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return pd.read_csv(tmp_path / "out.csv")


def test_a_wild_reading_is_marked_and_spoils_neither_training_nor_fills(tmp_path):
    clean = frame_of(with_gaps(plant.simulate(1500)))
    clean.iloc[700, 3] = np.nan
    spiked = clean.copy()
    spiked.iloc[700, 3] = 1e6
    ours, theirs = fill(tmp_path, spiked), fill(tmp_path, clean)
    assert list(ours.loc[700, ["temperature", "temperature__flag"]]) == [1e6, "measured"]
    assert np.argwhere(ours.filter(like="__suspect")).tolist() == [[700, 3]]
    assert (ours[list(clean)] - theirs[list(clean)]).drop(700).abs().max(axis=None) < 0.01
    assert list(dts_stream.load().fill(ours)) == list(ours)


@pytest.mark.parametrize("max_gap", [48, 300, {"flow": "3d", "power": 7}])
def test_a_file_has_the_values_of_a_streams_last_revisions(max_gap):
    rng, values = np.random.default_rng(0), plant.simulate(2500, 1)
    values[:, 2], values[:, 3] = values[:, 2].cumsum(), rng.choice([0, 40, 100], 2500)
    kinds = {"power": "counter", "temperature": "held"}
    model = dts_stream.train(frame_of(values), budget=0, kinds=kinds)
    values[1:, 3][rng.random(2499) < 0.9] = np.nan
    for first, length in zip(rng.integers(50, 2000, 12), rng.integers(10, 400, 12), strict=True):
        values[first : first + length, rng.integers(3)] = np.nan
    values[2200:2300, :3], values[rng.integers(2500, size=5), 0] = np.nan, 1e6
    filled = model.fill(frame_of(values), max_gap=max_gap, habitual="fill")
    for suffix, band in zip(
        ("", "__lo", "__hi"), streamed(model.imputer, values, max_gap=max_gap)[0], strict=True
    ):
        np.testing.assert_allclose(filled[[c + suffix for c in plant.CHANNELS]], band, 1e-4, 1e-4)


def test_max_gap_may_be_a_duration_or_one_channels_own(tmp_path):
    frame = frame_of(plant.simulate(1000))
    frame.iloc[300:700] = np.nan
    filled = fill(
        tmp_path, frame, "--max-gap", "1.5h", "--max-gap", "flow=3d", "--max-gap", "power=60"
    )
    assert (filled.filter(like="__flag") == "imputed").sum().tolist() == [400, 9, 60, 9]
    flags = dts_stream.load().fill(frame, max_gap={"flow": timedelta(days=1)}).filter(like="__flag")
    assert (flags == "imputed").sum().tolist() == [144, 48, 48, 48]


@pytest.mark.parametrize(
    ("max_gap", "words"),
    [(-1, "0 or more steps"), ("soon", "such as 90min"), ({"flaw": 3}, "'flaw'")],
)
def test_a_bad_max_gap_names_its_cause(max_gap, words):
    with pytest.raises(DtsError, match=words):
        dts_stream.load().fill(frame_of(plant.simulate(50)), max_gap=max_gap)


def test_a_gap_of_any_length_is_read_once_and_a_huge_max_gap_costs_nothing(monkeypatch):
    taken, take = [], Grid.take
    monkeypatch.setattr(
        Grid, "take", lambda *given: taken.append(len(given[1]) * given[3]) or take(*given)
    )
    truth = frame_of(plant.simulate(9000))
    frame = truth.copy()
    frame.iloc[3000:8000, 0] = np.nan
    filled = dts_stream.load().fill(frame, max_gap=10**12, parts=True)
    assert (filled["flow"] - truth["flow"]).abs().max() < truth["flow"].std()
    np.testing.assert_allclose(
        filled.filter(regex="flow__(trend|season|resid)").sum(axis=1), filled["flow"]
    )
    assert sum(taken) < 10 * len(frame)
    assert dts_stream.load().forecast(frame[:7000], 5, max_gap=10**12).notna().all(axis=None)


def test_sample_paths_cross_a_long_gap_near_its_estimate():
    frame = frame_of(plant.simulate(2000)) + 500
    frame.iloc[1200:1600, 3] = np.nan
    model, start = dts_stream.load(), frame.index[1400]
    drawn = (
        model.paths(frame, start, 24, 200, max_gap=400)["temperature"].to_numpy().reshape(200, 24)
    )
    filled = model.fill(frame, max_gap=400)[start:][:24]
    lo, hi = (filled[f"temperature__{end}"].to_numpy() for end in ("lo", "hi"))
    assert 0.8 < ((lo <= drawn) & (drawn <= hi)).mean() < 0.97


def test_a_held_value_stands_through_every_night_and_past_max_gap(tmp_path):
    hour = np.arange(1440) // 6 % 24
    power = np.where((hour >= 8) & (hour < 12), 2000 + np.arange(1440) % 7, 0)
    power[500:1000] = 0
    truth = frame_of(power, ["power"])
    reports = truth[(truth["power"].diff() != 0) | (truth.index == truth.index[-1])]
    filled = fill(tmp_path, reports, "--kind", "power=held", "--max-gap", 3)
    assert filled["power"].tolist() == power.tolist()
    assert (filled["power__flag"] == "measured").sum() == len(reports)


def test_of_a_held_channels_reports_in_one_step_the_last_stands(tmp_path):
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta([0, 600, 610, 3000], "s")
    reports = pd.DataFrame({"valve": [20, 100, 0, 50]}, times.rename("time"))
    filled = fill(tmp_path, reports, "--kind", "valve=held", "--step", "10min")
    assert filled["valve"].tolist() == [20, 0, 0, 0, 0, 50]


def test_a_counter_that_resets_at_local_midnight_is_inferred_and_does_so_in_a_gap(tmp_path):
    times = pd.date_range("2026-03-10", periods=24 * 40, freq="1h", tz="Europe/Berlin", name="time")
    rate = pd.Series(np.random.default_rng(0).uniform(4, 6, len(times)), times)
    truth = (rate * (times.hour > 0)).groupby(times.date).cumsum().to_frame("energy")
    frame = truth.copy()
    frame.iloc[700:745] = np.nan
    filled = fill(tmp_path, frame.tz_convert("UTC"), "--timezone", "UTC")
    assert np.abs(filled["energy"] - truth["energy"].to_numpy()).max() < 10
