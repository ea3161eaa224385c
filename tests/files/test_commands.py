import csv
from functools import partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from dts_stream import DtsError, plant
from dts_stream.cli.main import cli
from dts_stream.formats.files import results
from dts_stream.formats.files.dataset import read_file
from dts_stream.formats.files.options import ReadOptions
from dts_stream.model import training
from dts_stream.model.folder import read_info
from tests.files import support

CHANNELS = list(plant.CHANNELS)
KEYS = ["007", "NA", "-5", "=cmd()", 'a,"b"']


def call(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(autouse=True)
def brief_training(model_dir, monkeypatch):
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=2))


@pytest.fixture
def table():
    times = pd.date_range("2026-01-01", periods=120, freq="10min", name="time")
    frames = {
        key: pd.DataFrame(plant.simulate(120, i) / 3, times, CHANNELS) for i, key in enumerate(KEYS)
    }
    table = pd.concat(frames, names=["series"])
    table.iloc[30::40, :2] = np.nan
    return table


@pytest.fixture
def source(table, tmp_path):
    table.to_csv(tmp_path / "in.csv")
    return tmp_path / "in.csv"


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".jsonl"])
def test_a_filled_file_reads_back_as_exactly_its_measurements(table, source, model_dir, suffix):
    out = source.with_name("out" + suffix)
    said = call("fill", source, "--model", model_dir, "--out", out, "--parts").stderr
    assert "600 steps of 10min" in said
    again = read_file(out, ReadOptions())
    assert (again.grid.keys, again.channels) == (KEYS, plant.CHANNELS)
    np.testing.assert_array_equal(again.grid.values, table)


def test_csv_has_the_contracts_columns_and_no_formula(source, model_dir):
    out = source.with_name("out.csv")
    call("fill", source, "--model", model_dir, "--out", out)
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header[:6] == ["time", "series", "flow", "flow__flag", "flow__lo", "flow__hi"]
    assert [row[1] for row in rows[::120]] == ["007", "NA", "-5", "'=cmd()", 'a,"b"']
    assert (rows[0][0], rows[0][3:6]) == ("2026-01-01 00:00:00", ["measured", "", ""])
    assert rows[30][3] == "imputed"
    assert float(rows[30][4]) < float(rows[30][2]) < float(rows[30][5])


def test_forecast_follows_each_series(source, model_dir):
    out = source.with_name("out.parquet")
    call("forecast", source, "--model", model_dir, "--horizon", 3, "--out", out)
    ahead = pd.read_parquet(out)
    assert list(ahead["series"]) == list(np.repeat(KEYS, 3))
    assert (
        list(ahead["time"]) == list(pd.date_range("2026-01-01 20:00", periods=3, freq="10min")) * 5
    )
    assert ahead.notna().all(axis=None)


def test_train_takes_kinds_from_the_config_and_the_command_line(source):
    config, model = source.with_name("c.toml"), source.with_name("model")
    config.write_text("[channels.power]\nmax = 99.0\n")
    call("train", source, source, "--out", model, "--config", config, "--kind", "flow=counter:0:")
    flow, _, power, _ = read_info(model).columns
    assert (flow.kind, flow.min, flow.max, power.max) == ("counter", 0, None, 99)
    with pytest.raises(DtsError, match="'flwo' is declared"):
        call("train", source, "--out", model, "--kind", "flwo=angle")


@pytest.mark.kafka
def test_train_reads_its_history_from_a_topic(kafka, new_topic, source):
    where, model = (
        ["--bootstrap-servers", kafka, "--input-topic", new_topic()],
        source.with_name("m"),
    )
    call("replay", source, *where)
    assert "600 steps of 10min" in call("train", *where, "--out", model).stderr
    assert (read_info(model).channels, read_info(model).step_ms) == (plant.CHANNELS, plant.STEP_MS)


def test_fill_without_a_model_trains_first(source):
    call("fill", source, "--out", source.with_name("out.csv"))
    assert set(pd.read_csv(source.with_name("out.csv"))["flow__flag"]) == {"measured", "imputed"}


@pytest.mark.parametrize(
    ("out", "cause"),
    [("in.csv", "is the input"), ("o.xlsx", "must end in"), ("no/o.csv", "no folder")],
)
def test_a_bad_output_is_refused_before_any_work(source, out, cause, monkeypatch):
    monkeypatch.delattr(training, "train")
    with pytest.raises(DtsError, match=cause):
        call("fill", source, "--out", source.parent / out)


def test_ctrl_c_leaves_the_old_output_and_nothing_else(source, model_dir, monkeypatch):
    def interrupted(*arguments):
        yield next(whole(*arguments))
        raise KeyboardInterrupt

    whole, out = results.fill_tables, source.with_name("out.csv")
    monkeypatch.setattr(results, "fill_tables", interrupted)
    out.write_text("old")
    result = CliRunner().invoke(cli, ["fill", str(source), f"--model={model_dir}", f"--out={out}"])
    assert result.exit_code == 1
    assert (out.read_text(), sorted(source.parent.iterdir())) == ("old", [source, out])


def test_a_kind_is_not_silently_ignored_beside_a_model(source, model_dir):
    given = [str(source), f"--model={model_dir}", f"--out={source.with_name('out.csv')}"]
    result = CliRunner().invoke(cli, ["fill", *given, "--kind", "flow=gauge:0:"])
    assert result.exit_code == 2
    assert "--kind applies to training" in result.stderr


def test_undeclared_counters_never_fall_and_states_take_their_values(tmp_path):
    rng, source, out = np.random.default_rng(0), tmp_path / "in.csv", tmp_path / "out.csv"
    gas = (rng.exponential(1, 400) * (rng.random(400) < 0.3)).cumsum().round(2)
    frame = support.table(400, gas=gas, relay=np.where(np.arange(400) // 20 % 2, "ON", "OFF"))
    frame[(frame.index % 50 < 42) | (frame.index == 399)].to_csv(source, index=False)
    call("fill", source, "--out", out)
    filled = pd.read_csv(out)
    assert (filled["gas__flag"] == "imputed").sum() == 63
    assert filled["gas"].is_monotonic_increasing
    assert set(filled["relay"]) == {0, 1}


def test_fill_follows_the_configs_rules_on_values(table, source, model_dir):
    config, out = source.with_name("c.toml"), source.with_name("out.csv")
    table.iloc[5, 0], table.iloc[6, 2], table.iloc[7, 3] = 85, 1e6, 77
    table.to_csv(source)
    config.write_text("[input]\nmissing = [85]\nvalid = { power = [-1e3, 1e3] }")
    given = ["fill", source, "--model", model_dir, "--out", out, "--config", config]
    call(*given, "--missing", "temperature=77")
    flags = pd.read_csv(out).filter(like="__flag")[:30]
    assert np.argwhere(flags == "imputed").tolist() == [[5, 0], [6, 2], [7, 3]]
    config.write_text('[channels.flow]\nkind = "counter"')
    with pytest.raises(DtsError, match=r"channels\.flow\.kind is counter, but the model was"):
        call(*given)


def test_in_training_a_rule_needs_only_one_file_to_apply_to(table, source):
    other, config = source.with_name("other.csv"), source.with_name("c.toml")
    table.drop(columns="power").to_csv(other)
    config.write_text("[input]\nvalid = { power = [-1e3, 1e3] }")
    call("train", other, source, "--out", source.with_name("m"), "--config", config)
    with pytest.raises(DtsError, match=r"input\.valid names 'power'"):
        call("train", other, "--out", source.with_name("n"), "--config", config)
