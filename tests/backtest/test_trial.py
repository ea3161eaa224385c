import numpy as np
import pytest

from dts_stream import plant
from dts_stream.backtest import patterns
from dts_stream.backtest.baselines import simple_fills
from dts_stream.backtest.scores import Scores
from dts_stream.backtest.trial import later_rows, run_trial
from dts_stream.config.windows import WindowConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.grid import Grid

HOUR_MS = 3_600_000


def grid_of(values, step_ms=plant.STEP_MS):
    steps = plant.FIRST_STEP + np.arange(len(values))
    return Grid.of(["pump"], np.zeros(len(values), int), steps * step_ms, values, step_ms)


@pytest.mark.parametrize(
    "cut", [patterns.scatter, patterns.outages, patterns.blackouts, patterns.mixed]
)
@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_a_pattern_hides_the_share_asked_for(cut, share):
    assert cut(np.random.default_rng(0), (20_000, 3), share).mean() == pytest.approx(
        share, abs=0.02
    )


def test_the_simple_methods_are_what_they_are_called():
    values = np.arange(100.0)[:, None] ** 2
    values[50:53] = values[27] = np.nan
    fills = simple_fills(
        grid_of(values, HOUR_MS), np.array([0]), np.array([plant.FIRST_STEP + 50]), 3
    )
    assert list(fills["linear"].ravel()) == [2503, 2605, 2707]
    assert list(fills["last"].ravel()) == [49**2] * 3
    assert list(fills["seasonal"].ravel()) == [26**2, 3**2, 28**2]


def test_simple_forecasts_do_not_see_the_future():
    grid = grid_of(np.arange(200.0)[:, None], HOUR_MS)
    ahead = simple_fills(grid, np.array([0]), np.array([plant.FIRST_STEP + 100]), 60, forecast=True)
    assert list(ahead["seasonal"].ravel()) == [76 + k % 24 for k in range(60)]
    assert set(ahead["linear"].ravel()) == set(ahead["last"].ravel()) == {99}


def test_no_method_sees_the_hidden_values(imputer):
    """On white noise nothing can do better than the mean, whose error is 0.8 deviations."""
    noise = np.random.default_rng(0).normal(size=(3000, 4))
    noise[700:705, 0] = np.nan
    trial = run_trial(imputer, grid_of(noise), WindowConfig(), 0, lambda share: None)
    scores = Scores.of(trial, imputer.info.columns)
    assert list(scores.by_pattern.index) == ["scatter", "outages", "blackouts", "own gaps"]
    assert set(trial.fills.query("pattern == 'own gaps'")["gap"]) == {5}
    assert np.isin(trial.fills["truth"], noise[2100:]).all()
    for table in (scores.by_pattern, scores.by_horizon):
        assert (table[["model", "linear", "last", "seasonal"]] > 0.7).all(axis=None)


def test_a_loss_is_said_as_plainly_as_a_win(imputer):
    trial = run_trial(
        imputer, grid_of(plant.simulate(1500, 3)), WindowConfig(), 0, lambda share: None
    )
    fills = trial.fills
    fills["model"] = fills["truth"] + (fills["linear"] - fills["truth"]) / 2
    assert "50% lower than that of linear" in Scores.of(trial, imputer.info.columns).headline
    fills.loc[fills["channel"] == 2, "model"] += 1000
    scores = Scores.of(trial, imputer.info.columns)
    assert "less accurate" in scores.headline
    assert "wins on 3 of 4 channels and loses on 'power'" in scores.findings[0]


def test_a_short_file_is_refused():
    with pytest.raises(DtsError, match="200 rows"):
        later_rows(grid_of(plant.simulate(50)))


def test_long_gaps_are_scored_apart_and_suspects_are_counted_but_not_tested(imputer):
    values = plant.simulate(6000, 3)
    values[[100, 5000, 5500], 1] = 1e6
    trial = run_trial(imputer, grid_of(values), WindowConfig(), 0, lambda share: None)
    scores = Scores.of(trial, imputer.info.columns)
    assert list(scores.long_gaps.index) == ["long outages", "long blackouts"]
    assert trial.long_fills["gap"].min() >= 60 > trial.fills["gap"].max()
    assert (scores.long_gaps["ratio"] < 0.7).all() and scores.by_channel["model"].max() < 2
    assert scores.as_json()["suspects"][1] == {"channel": "pressure", "values": 6000, "suspect": 3}
    assert "long blackouts" in scores.as_text() and "3 of 24,000 measurements" in scores.as_text()
