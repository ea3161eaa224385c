import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.errors import DtsError
from dts_stream.model.imputer import Imputer
from dts_stream.model.training import train
from dts_stream.windows.batch import Series
from tests.model.support import fill, fit, pretrained, versus_line, with_gaps

GAPPY = with_gaps(plant.simulate(400, 3))


def test_on_a_random_walk_the_model_keeps_to_the_line():
    history, later = np.random.default_rng(0).standard_t(3, (2, 3000, 3)).cumsum(axis=1)
    ratios, covered = versus_line(fit(history[:600], 40), later)
    assert ratios.max() < 1.04
    assert covered > 0.84


@pytest.mark.parametrize("rows", [5, 16, 60])
def test_a_very_short_history_is_still_safe(rows):
    ratios, covered = versus_line(fit(plant.simulate(rows), 30), plant.simulate(1000, 1))
    assert ratios.max() < 1.1
    assert covered > 0.7


def test_history_that_is_half_gaps_is_enough():
    history = plant.simulate(3000)
    history[np.random.default_rng(0).random(history.shape) < 0.5] = np.nan
    assert versus_line(fit(history), plant.simulate(1000, 1))[0].mean() < 0.85


def test_each_level_of_knowledge_beats_the_one_before(imputer):
    models = pretrained(), fit(plant.simulate(256)), fit(plant.simulate(4000)), imputer
    results = [versus_line(model, plant.simulate(3000, 1)) for model in models]
    errors = [ratios.mean() for ratios, _ in results]
    assert errors == sorted(errors, reverse=True) and errors[0] < 0.7
    assert all(0.85 < covered < 0.96 for _, covered in results)


def test_with_no_budget_the_network_stays_the_pretrained_one():
    model, base = fit(plant.simulate(500)), Imputer.load().model.denoiser.state_dict()
    torch.testing.assert_close(model.model.denoiser.state_dict(), base, atol=0, rtol=0)
    assert model.info.training_steps == 0 and model.info.validation_vs_linear < 0.7


def test_fine_tuning_that_harms_is_thrown_away(monkeypatch):
    monkeypatch.setattr("dts_stream.model.training.fine_tuning._RATE", 1.0)
    monkeypatch.setattr("dts_stream.model.training.live_tuning._RATE", 1.0)
    history = plant.simulate(1000)
    assert fit(history, 10).info == fit(history).info


def test_a_model_that_is_no_better_than_a_line_says_so(caplog):
    fit(plant.simulate(1000))
    assert not caplog.text
    fit(np.random.default_rng(0).normal(size=(3000, 2)).cumsum(axis=0))
    assert "straight line" in caplog.text


def test_a_spent_budget_stops_even_the_closed_form_fit_and_says_so(caplog, tmp_path):
    names = [f"c{n}" for n in range(60)]
    history = [Series("", 0, np.hstack([plant.simulate(400, seed) for seed in range(15)]))]
    model = train(history, names, plant.STEP_MS, budget_s=1e-9)
    fitted = [bool(group.prior.rows) for group in model.model.each_group()]
    assert model.info.training_steps == 0 and fitted == [True] + [False] * (len(fitted) - 1)
    assert "the model is weak: of 60 channels" in caplog.text
    model.save(tmp_path / "model")
    assert np.median(versus_line(Imputer.load(tmp_path / "model"), history[0].values)[0]) < 0.85


def test_a_budget_that_leaves_no_time_for_fine_tuning_says_so(caplog):
    train([Series("", 0, plant.simulate(400))], plant.CHANNELS, plant.STEP_MS, budget_s=1e-9)
    assert "left time for 0 steps" in caplog.text


def test_bad_training_input_names_its_cause():
    with pytest.raises(DtsError, match="16 rows"):
        fit(plant.simulate(5), 1, preset="paper")
    with pytest.raises(DtsError, match="'wind'"):
        fit(plant.simulate(50), kinds={"wind": ChannelConfig("angle")})


def test_a_saved_model_gives_the_same_fills_and_loads_once(tmp_path):
    model = fit(plant.simulate(500), 5)
    model.save(tmp_path / "model")
    loaded = Imputer.load(tmp_path / "model")
    assert loaded is Imputer.load(tmp_path / "model")
    assert loaded.info == model.info
    np.testing.assert_allclose(fill(loaded, GAPPY).hi, fill(model, GAPPY).hi, rtol=1e-6)


def test_saving_never_overwrites_other_files(imputer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(DtsError, match="not a model folder"):
            imputer.save(target)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.json", "{", "damaged"),
        ("model.json", json.dumps({"format": 99}), "upgrade"),
        ("weights.safetensors", "cut short", "damaged"),
        ("weights.safetensors", None, "not a model folder"),
    ],
)
def test_a_broken_folder_is_refused(model_dir, tmp_path, name, content, message):
    copy = shutil.copytree(model_dir, tmp_path / "copy")
    (copy / name).write_text(content) if content else (copy / name).unlink()
    with pytest.raises(DtsError, match=message):
        Imputer.load(copy)


def test_the_model_needs_neither_beam_nor_kafka():
    script = (
        "import sys, dts_stream.filling, dts_stream.model.training;"
        "print({'apache_beam', 'kafka', 'click', 'prometheus_client', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
