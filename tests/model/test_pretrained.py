"""The base model with nothing known, and the command that makes one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import dts_stream
from dts_stream import plant
from dts_stream.cli.main import cli
from dts_stream.errors import DtsError
from dts_stream.model import folder
from dts_stream.model.pretraining import tasks
from dts_stream.model.pretraining.feed import Bundle
from dts_stream.model.training.objective import Validation
from tests.model.support import fill, fit, pretrained, versus_line, with_gaps

TRUTH = plant.simulate(2000, 7)


def test_the_weights_are_small_enough_to_ship():
    assert sum(file.stat().st_size for file in Path(folder.BASE).iterdir()) < 4e6


def test_with_nothing_known_fills_beat_the_line_with_honest_intervals():
    ratios, covered = versus_line(pretrained(), TRUTH)
    assert ratios.max() < 0.9
    assert 0.86 < covered < 0.96


def test_a_channel_that_rests_at_zero_in_its_span_is_not_estimated_below():
    sun = (TRUTH[:, :1] - 40).clip(0)
    assert np.nanmin(fill(pretrained(1), with_gaps(sun)).lo) == 0
    assert np.nanmin(fill(pretrained(1), with_gaps(sun + 1e-9)).lo) < 0


def test_one_loaded_model_serves_tables_of_any_channels_and_step():
    model, gappy = dts_stream.load(), with_gaps(TRUTH[:400])
    assert (model.channels, model.step) == ((), None)
    for step, names in ("1s", ["a"]), ("1D", ["b", "c", "d"]):
        time = pd.date_range("2020-01-01", periods=400, freq=step)
        frame, truth = pd.DataFrame(gappy[:, : len(names)], time, names), TRUTH[:400, : len(names)]
        ours, line = (
            np.nanmean(abs(f - truth)) for f in (model.fill(frame)[names], frame.interpolate())
        )
        assert ours < 0.95 * line
        assert model.forecast(frame, 3).index[0] == time[-1] + pd.Timedelta(step)
    with pytest.raises(DtsError, match="train one"):
        dts_stream.Model(pretrained()).generate(1)
    with pytest.raises(DtsError, match="train one"):
        model.generate(1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
@pytest.mark.parametrize("command", ["train", "fill", "evaluate"])
def test_asking_for_a_gpu_where_there_is_none_fails(command, tmp_path):
    time = pd.date_range("2026-01-01", periods=400, freq="10min", name="time")
    pd.DataFrame(TRUTH[:400], time, plant.CHANNELS).to_csv(tmp_path / "in.csv")
    given = [command, str(tmp_path / "in.csv"), "--budget=0"]
    given += [] if command == "evaluate" else [f"--out={tmp_path}/out.csv"]
    assert "cuda cannot be used" in str(
        CliRunner().invoke(cli, [*given, "--device=cuda"]).exception
    )
    assert CliRunner().invoke(cli, [*given, "--device=cpu"]).exit_code == 0


def test_ties_between_channels_are_read_from_the_span_itself():
    rng = np.random.default_rng(0)
    walk = rng.normal(size=2000).cumsum()
    twins = np.column_stack([walk, 5 - 300 * walk + rng.normal(0, 10, 2000)])
    assert versus_line(pretrained(2), twins)[0].max() < 0.5


@pytest.mark.parametrize(("gain", "shift"), [(1e-9, 0), (1e12, 0), ([1e5, 1, 1e-5, 1], 1e3)])
def test_units_change_nothing(gain, shift):
    model, gappy = pretrained(), with_gaps(TRUTH[:600])
    scaled = (fill(model, gappy * gain + shift).bands - shift) / gain
    np.testing.assert_allclose(scaled, fill(model, gappy).bands, atol=0.01)


@pytest.mark.parametrize("rows", [0, 256, 3000])
@pytest.mark.parametrize("channels", [1, 5])
def test_on_random_walks_no_level_loses_to_the_line(rows, channels):
    history, later = np.random.default_rng(rows).standard_t(4, (2, 6000, channels)).cumsum(axis=1)
    model = fit(history[:rows]) if rows else pretrained(channels)
    ratios, covered = versus_line(model, later)
    assert ratios.mean() < 1.05
    assert 0.85 < covered < 0.95


def test_tasks_side_by_side_are_filled_as_each_is_alone():
    rng, model, cpu = np.random.default_rng(0), pretrained(device="cpu"), torch.device("cpu")
    drawn = [tasks.draw(rng, [tasks.Table("", TRUTH, 0, plant.STEP_MS)], 3) for _ in range(3)]
    shape, denoiser = model.info.recipe.shape, model.model.denoiser

    def last_task(members):
        batch = Bundle(members, shape, cpu).batch(torch.Generator().manual_seed(0), 30)
        chain = batch.run(denoiser)[0]
        assert Validation.of(denoiser, batch).value.isfinite().all()
        return chain.centre[chain.cells.row >= 60]

    torch.testing.assert_close(last_task(drawn), last_task([drawn[2]] * 3), atol=1e-3, rtol=1e-3)


def test_pretraining_goes_on_from_its_checkpoint_and_gives_a_usable_base(tmp_path, caplog):
    tables, out = tmp_path / "tables", tmp_path / "base"
    tables.mkdir()
    time = pd.date_range("2026-01-01", periods=len(TRUTH), freq="10min", name="time")
    frame = pd.DataFrame(TRUTH, time, plant.CHANNELS)
    frame.to_csv(tables / "north.csv")
    frame[["flow"]].to_parquet(tables / "south.parquet")
    (tables / "notes.txt").write_text("not a table")

    def run(*options):
        given = ["pretrain", tables, "--out", out, "--stop-after", 1, *options]
        return CliRunner().invoke(cli, list(map(str, given)), catch_exceptions=False)

    assert "left out" in run("--hold-out", "south").output
    assert "of the line's error" in caplog.text
    first = folder.read_info(out).training_steps
    run()
    assert f"going on from step {first}," in caplog.text
    assert folder.read_info(out).training_steps > first
    filled = dts_stream.load(out).fill(frame[:300].mask(np.isnan(with_gaps(TRUTH[:300]))))
    assert set(filled["flow__flag"][10:]) == {"measured", "imputed"}
    with pytest.raises(DtsError, match="'west'"):
        run("--hold-out", "west")
    with pytest.raises(DtsError, match="no checkpoint"):
        run("--checkpoint", tables / "notes.txt")
