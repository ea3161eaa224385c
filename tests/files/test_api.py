import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import dts_stream
from dts_stream import DtsError, plant
from dts_stream.formats.files import results
from dts_stream.model import training

CHANNELS = list(plant.CHANNELS)


@pytest.fixture
def model(model_dir):
    return dts_stream.load(model_dir)


def readings(rows=300, start="2026-03-28", tz=None, step="10min", seed=1):
    index = pd.date_range(start, periods=rows, freq=step, tz=tz, name="at")
    return pd.DataFrame(plant.simulate(rows, seed), index, CHANNELS)


def with_gaps(frame):
    hidden = np.random.default_rng(0).random(frame.shape) < 0.2
    hidden[0] = False
    return frame.mask(hidden)


@pytest.mark.parametrize("tz", [None, "UTC", "Europe/Berlin", "Asia/Kathmandu"])
def test_fill_keeps_the_index_the_zone_and_every_measurement(model, tz):
    gappy = with_gaps(readings(tz=tz))
    filled = model.fill(gappy)
    pd.testing.assert_index_equal(filled.index, gappy.index)
    pd.testing.assert_frame_equal(filled[CHANNELS].where(gappy.notna()), gappy, check_exact=True)
    lost = gappy["flow"].isna()
    assert (filled["flow__flag"] == np.where(lost, "imputed", "measured")).all()
    assert (filled["flow__lo"].notna() == lost).all()
    assert filled["flow"].between(filled["flow__lo"], filled["flow__hi"])[lost].all()


def test_series_filled_together_equal_series_filled_alone(model, monkeypatch):
    frames = {7: with_gaps(readings()), 3: with_gaps(readings(40, "2026-03-28 05:00", seed=2))}
    together = pd.concat(frames, names=["unit"])
    monkeypatch.setattr(results, "_CHUNK_CELLS", 3000)
    filled = model.fill(together)
    monkeypatch.undo()
    pd.testing.assert_index_equal(filled.index, together.index)
    for key, frame in frames.items():
        pd.testing.assert_frame_equal(
            filled.loc[key], model.fill(frame), rtol=1e-4, check_freq=False
        )


def test_times_and_keys_in_columns_stay_there_with_their_types(model):
    frame = readings(20).reset_index().assign(series=pd.Categorical(["007"] * 20))
    filled = model.fill(frame)
    pd.testing.assert_frame_equal(filled[list(frame)], frame)


def test_a_long_hole_is_estimated_up_to_max_gap_and_then_missing(model):
    frame = readings()
    flags = model.fill(frame.drop(frame.index[100:200]), max_gap=30)["power__flag"]
    assert list(flags[99:201]) == ["measured", *["imputed"] * 30, *["missing"] * 70, "measured"]


def test_a_wild_time_costs_no_memory_and_loses_no_reading(model, caplog):
    frame = readings(50)
    frame.index = frame.index.delete(-1).append(pd.DatetimeIndex(["2199-01-01"]))
    filled = model.fill(frame)
    assert len(filled) == 50 + 48
    np.testing.assert_array_equal(filled.loc[frame.index, CHANNELS], frame)
    assert "2199-01-01" in caplog.text


def test_a_forecast_starts_after_the_last_row_even_an_empty_one(model):
    frame = readings(tz="Europe/Berlin")
    frame.iloc[-2:] = np.nan
    ahead = model.forecast(frame, 5)
    assert list(ahead.index) == [frame.index[-1] + k * model.step for k in range(1, 6)]
    assert list(ahead)[:4] == ["flow", "flow__lo", "flow__hi", "pressure"]
    assert ahead.notna().all(axis=None)


def test_the_parts_add_up_to_the_value(model):
    filled = model.fill(with_gaps(readings(100)), parts=True)
    parts = filled[["flow__trend", "flow__season", "flow__residual"]]
    np.testing.assert_allclose(parts.sum(axis=1), filled["flow"])


def test_paths_differ_in_the_gaps_and_keep_the_measurements(model):
    frame = readings(tz="Europe/Berlin")
    frame.iloc[104:110, 0] = np.nan
    drawn = model.paths(frame, frame.index[100].tz_localize(None), 16, count=5)
    flow = drawn.pivot(columns="path", values="flow")
    assert list(flow.index) == list(frame.index[100:116])
    assert list(flow.nunique(axis=1)) == [1] * 4 + [5] * 6 + [1] * 6
    assert flow.iloc[0, 0] == frame["flow"].iloc[100]
    assert model.paths(frame, "2030-01-01", 4)[CHANNELS].isna().all(axis=None)


def test_generate_repeats_for_a_seed(model):
    windows = model.generate(3, seed=5)
    assert list(windows) == ["window", "step", *CHANNELS]
    assert list(windows["window"].unique()) == [0, 1, 2]
    pd.testing.assert_frame_equal(windows, model.generate(3, seed=5))


def test_data_that_does_not_fit_the_model_is_refused(model):
    with pytest.raises(DtsError, match="lacks the channels 'power'"):
        model.fill(readings().drop(columns="power"))
    with pytest.raises(DtsError, match="1h apart, but the model's step is 10min"):
        model.fill(readings(step="h"))


def test_a_trained_model_keeps_local_midnights_and_survives_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=2))
    daily = with_gaps(readings(400, "2025-01-01", "America/New_York", "D"))
    trained = dts_stream.train(
        [daily[:200], daily[200:][CHANNELS[::-1]]], kinds={"flow": {"min": 0}}
    )
    trained.save(tmp_path / "model")
    loaded = dts_stream.load(tmp_path / "model")
    assert (loaded.channels, loaded.imputer.info.columns[0].min) == (plant.CHANNELS, 0)
    filled = loaded.fill(daily)
    pd.testing.assert_index_equal(filled.index, daily.index)
    pd.testing.assert_frame_equal(filled, trained.fill(daily))


def test_a_plot_shows_names_as_typed(model, tmp_path):
    from matplotlib import pyplot

    name = r"cost $\bad{ $"
    filled = model.fill(with_gaps(readings())).rename(columns=lambda c: c.replace("flow", name))
    figure = dts_stream.plot(filled, name, truth=readings().rename(columns={"flow": name}))
    figure.savefig(tmp_path / "fill.png")
    pyplot.close(figure)
    assert figure.axes[0].get_title("left") == name
    np.testing.assert_array_equal(
        np.fmax(*(line.get_ydata() for line in figure.axes[0].lines[:2])), filled[name]
    )


def test_importing_the_package_and_asking_for_help_load_nothing_heavy():
    script = (
        "import sys; from dts_stream.cli.main import cli; cli(['--help'], standalone_mode=False);"
        "sys.exit(str({'torch', 'pandas', 'apache_beam'} & set(sys.modules) or '') or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_wrong_year_in_a_wide_table_writes_few_cells(model, monkeypatch):
    frame = readings(50)
    frame.index = frame.index.delete(-1).append(pd.DatetimeIndex(["2026-04-28"]))
    assert len(model.fill(frame)) == 31 * 144 + 1
    monkeypatch.setattr(results, "MAX_EMPTY_CELLS", 3000 * len(CHANNELS))
    assert len(model.fill(frame)) == 50 + 48


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow_tables_come_back_as_such(model, convert):
    frame = with_gaps(readings(tz="Europe/Berlin")).reset_index().assign(series="007")
    given = convert(frame)
    for call in (model.fill, model.fill_cells, partial(model.forecast, horizon=3)):
        result = call(given)
        assert type(result) is type(given)
        pd.testing.assert_frame_equal(
            result.to_pandas(), call(frame), check_dtype=False, check_categorical=False
        )
    with pytest.raises(DtsError, match="LazyFrame"):
        model.fill(pl.from_pandas(frame).lazy())


def test_fill_can_keep_the_other_columns(model):
    frame = readings(40).assign(note=list(np.repeat(list("abcd"), 10)), batch=2**60 + np.arange(40))
    frame = pd.concat({"y": frame, "x": frame.assign(note="d")}, names=["series"])
    given = frame.drop(frame.index[[5, 50]]).sample(frac=1, random_state=0)
    filled = model.fill(given, keep_columns=True)
    assert list(filled)[-2:] == ["note", "batch"]
    for name in ("note", "batch"):
        assert filled.loc[given.index, name].tolist() == given[name].tolist()
        assert filled[name].isna().sum() == 2


def test_nothing_is_invented_for_the_nights_of_a_daytime_table(model):
    frame = readings(720, "2026-05-04").between_time("06:00", "18:00")
    filled = model.fill(frame.drop(frame.index[100:104]), parts=True)
    nights = filled.drop(frame.index)
    assert set(nights["flow__flag"]) == {"missing"}
    assert nights.select_dtypes("number").isna().all(axis=None)
    assert set(filled.loc[frame.index[100:104], "flow__flag"]) == {"imputed"}
    assert list(model.forecast(frame[:-3], 6)["flow"].notna()) == [True] * 3 + [False] * 3
    drawn = model.paths(frame, "2026-05-05 18:00", 2, count=2)
    assert list(drawn["flow"].notna()) == [True, False] * 2


def test_a_config_applies_and_keywords_override_it(model):
    frame = readings(50)
    frame.iloc[10:20, 0] = 85
    config = dts_stream.load_config(input={"missing": [85]}, windows={"max_gap": 2})
    assert (model.fill(frame, config=config)["flow__flag"] == "imputed").sum() == 2
    assert (model.fill(frame, config=config, max_gap=4)["flow__flag"] == "imputed").sum() == 4
    with pytest.raises(DtsError, match='date_order is "ydm", but must be one of'):
        model.fill(frame, date_order="ydm")


def test_a_kind_is_inferred_only_if_no_table_belies_it(monkeypatch):
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=2))
    rising, switching = np.arange(60.0), np.arange(60) // 9 % 2
    first = readings(60).assign(
        flow=rising, pressure=rising, power=switching, temperature=switching
    )
    second = readings(60).assign(flow=70.0, power=1)
    columns = dts_stream.train([first, second]).imputer.info.columns
    assert [column.kind for column in columns] == ["counter", "gauge", "state", "gauge"]
