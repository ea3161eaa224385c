import numpy as np
import pytest

from dts_stream import plant
from dts_stream.filling import Flag, fill_spans, forecast_after, forecast_spans
from dts_stream.windows.batch import Layout, Spans
from tests.model.support import LAYOUT, OWN, fill, spans_of, versus_line, with_gaps

TRUTH = plant.simulate(3000, seed=5)
GAPPY = with_gaps(TRUTH)


def test_fills_beat_the_line_with_honest_intervals(imputer):
    ratios, covered = versus_line(imputer, TRUTH)
    assert ratios.max() < 0.85
    # Calibrated over all patterns of gaps, this briefly trained model is wide on the easy ones.
    half = np.where(np.random.default_rng(0).random(TRUTH.shape) < 0.5, np.nan, TRUTH)
    assert 0.85 < covered < 0.97
    assert 0.85 < versus_line(imputer, TRUTH, half)[1] < 0.95


def test_intervals_widen_with_the_gap_and_with_volatility(imputer):
    def width(length, noise):
        values = TRUTH + np.random.default_rng(0).normal(0, noise, TRUTH.shape) * TRUTH.std(0)
        spans = spans_of(values)
        spans.values[:, 208 - length // 2 : 209 + length // 2] = np.nan
        estimate = fill_spans(imputer, spans, 48).estimate
        return (estimate.hi - estimate.lo)[:, 16].mean()

    assert width(1, 0) * 1.3 < width(21, 0)
    assert width(1, 0) * 1.3 < width(1, 0.4)


@pytest.mark.parametrize(("gain", "shift"), [(1, 1e9), (1e3, 0), (1e-3, 0), ([1e4, 1, 1, 1], 0)])
def test_levels_and_scales_far_from_training_are_not_clipped(imputer, gain, shift):
    ratios, covered = versus_line(imputer, TRUTH * gain + shift)
    assert ratios.max() < 1.05
    assert covered > 0.8


def test_a_channel_absent_throughout_is_missing_and_spoils_no_other(imputer):
    gappy = GAPPY.copy()
    gappy[:, 2] = np.nan
    assert (fill_spans(imputer, spans_of(gappy), 48).flags[..., 2] == Flag.MISSING).all()
    assert versus_line(imputer, TRUTH, gappy)[0][[0, 1, 3]].max() < 0.9


def test_a_channel_absent_from_a_whole_window_follows_the_others(imputer):
    spans, truth = spans_of(TRUTH), spans_of(TRUTH).values[..., 2]
    spans.values[:, OWN.start :, 2] = np.nan
    value = fill_spans(imputer, spans, 48).estimate.value[..., 2]
    held = truth[:, OWN.start - 1, None]
    assert np.abs(value - truth[:, OWN]).mean() < 0.5 * np.abs(held - truth[:, OWN]).mean()


def test_a_stuck_sensor_is_not_given_the_movement_of_its_neighbours(imputer):
    truth = TRUTH.copy()
    truth[:, 2] = 11.5
    value = fill(imputer, with_gaps(truth)).value[..., 2]
    assert (value == 11.5).mean() > 0.99


def test_batch_neighbours_change_nothing(imputer):
    spans = spans_of(GAPPY)
    spans.values[1::2] *= 1e6
    spans.values[1::4, 150:] = np.nan
    together = fill_spans(imputer, spans, 48).estimate
    for row in range(0, 20, 2):
        one = Spans(LAYOUT, spans.start[[row]], spans.values[[row]])
        alone = fill_spans(imputer, one, 48).estimate
        for name in ("value", "lo", "hi"):
            np.testing.assert_allclose(getattr(alone, name)[0], getattr(together, name)[row], 1e-5)
        assert alone.strength[0] == pytest.approx(together.strength[row], rel=1e-3)


@pytest.mark.parametrize("layout", [Layout(48, 1, 0), Layout(192, 7, 3), Layout(300, 100, 40)])
def test_any_window_shape_is_filled(imputer, layout):
    rows = np.arange(0, 2400, 40)[:, None] + np.arange(layout.span)
    start = plant.FIRST_STEP + rows[:, layout.context]
    filled = fill_spans(imputer, Spans(layout, start, GAPPY[rows]), 48)
    imputed = filled.flags == Flag.IMPUTED
    assert np.array_equal(imputed, np.isnan(GAPPY[rows][:, layout.own]))
    error = np.abs(filled.estimate.value - TRUTH[rows][:, layout.own]) / TRUTH.std(0)
    assert error[imputed].mean() < 0.2


@pytest.mark.parametrize("horizon", [1, 12, 40, 130])
def test_forecasts_beat_the_last_value(imputer, horizon):
    rows = np.arange(0, 2600, 25)[:, None] + np.arange(192 + horizon)
    history, future = TRUTH[rows[:, :192]], TRUTH[rows[:, 192:]]
    ahead = forecast_after(imputer, history, plant.FIRST_STEP + rows[:, 192], horizon, 48).estimate
    assert np.abs(ahead.value - future).mean() < 0.85 * np.abs(history[:, -1:] - future).mean()
    assert ((ahead.lo <= future) & (future <= ahead.hi)).mean() > 0.78


def test_a_forecast_starts_after_the_newest_reading(imputer):
    spans = spans_of(TRUTH[:300])
    spans.values[0, 200:] = np.nan
    ahead = forecast_spans(imputer, spans, 3, 48)
    assert (ahead.start - spans.start).tolist() == [8, 48]


@pytest.mark.parametrize("layout", [LAYOUT, Layout(152, 40, 16), Layout(152, 32, 5)])
@pytest.mark.parametrize("horizon", [12, 17])
def test_a_forecast_made_with_the_fill_changes_neither(imputer, layout, horizon):
    rows = np.arange(0, 2400, 200)[:, None] + np.arange(layout.span)
    spans = Spans(layout, plant.FIRST_STEP + rows[:, layout.context], GAPPY[rows])
    spans.values[1], spans.values[2, -3:], spans.values[3, :, 0] = TRUTH[rows[1]], np.nan, np.nan
    filled = fill_spans(imputer, spans, 48, horizon=horizon)
    together = filled.estimate, forecast_spans(imputer, spans, horizon, 48, filled).estimate
    apart = fill_spans(imputer, spans, 48), forecast_spans(imputer, spans, horizon, 48)
    for one, other in zip(together, apart, strict=True):
        for name in ("value", "lo", "hi", "strength", "residual"):
            np.testing.assert_allclose(getattr(one, name), getattr(other.estimate, name), 1e-4)


@pytest.mark.parametrize(
    "gap", [slice(180, None), slice(200, None), slice(0, 190), slice(0, 222), slice(150, 230)]
)
def test_a_window_at_the_edge_of_a_series_is_filled_alike_alone(imputer, gap):
    spans = spans_of(GAPPY[:400])
    spans.values[0, gap], spans.values[0, 223, 0] = np.nan, np.nan
    together = fill_spans(imputer, spans, 48, horizon=12)
    alone = fill_spans(imputer, Spans(LAYOUT, spans.start[:1], spans.values[:1]), 48, horizon=12)
    assert (alone.flags == Flag.IMPUTED).any() and not any(alone.fallback + together.fallback)
    np.testing.assert_allclose(alone.estimate.bands, together.estimate.bands[:, :1], 1e-4)


def test_a_window_and_its_forecast_take_one_pass(imputer, monkeypatch):
    passes, run = [], imputer.model.estimate
    monkeypatch.setattr(imputer.model, "estimate", lambda *given: passes.append(1) or run(*given))
    spans = spans_of(TRUTH[:400])
    spans.values[:, 200, 0] = np.nan
    ahead = forecast_spans(imputer, spans, 12, 48, fill_spans(imputer, spans, 48, horizon=12))
    assert len(passes) == 1 and np.isfinite(ahead.estimate.hi).all()


def test_sample_paths_are_joint_repeatable_and_keep_measurements(imputer):
    spans = spans_of(TRUTH[:800])
    spans.values[:, 198:218] = np.nan
    paths = imputer.paths(spans.values, spans.start, OWN, 40)
    assert np.array_equal(paths, imputer.paths(spans.values, spans.start, OWN, 40))
    assert (paths[:, :, :6] == spans.values[:, None, 192:198]).all()
    estimate, gap = fill_spans(imputer, spans, 48).estimate, slice(6, 26)
    inside = (estimate.lo[:, None] <= paths) & (paths <= estimate.hi[:, None])
    assert 0.85 < inside[:, :, gap].mean() < 0.95
    lo, hi = np.quantile(paths, [0.05, 0.95], axis=1, method="weibull")
    truth = spans_of(TRUTH[:800]).values[:, OWN]
    assert 0.83 < ((lo <= truth) & (truth <= hi))[:, gap].mean() < 0.97
    stray = (paths - paths.mean(1, keepdims=True))[:, :, gap]
    assert np.corrcoef(stray[:, :, 1:, 0].ravel(), stray[:, :, :-1, 0].ravel())[0, 1] > 0.5
    assert np.corrcoef(stray[..., 0].ravel(), stray[..., 1].ravel())[0, 1] < -0.5


def test_generated_windows_resemble_the_history(imputer):
    windows = imputer.generate(200, seed=1)
    assert np.array_equal(windows, imputer.generate(200, seed=1))
    assert (np.abs(windows.mean((0, 1)) - TRUTH.mean(0)) < 0.5 * TRUTH.std(0)).all()
    roughness = np.abs(np.diff(windows, axis=1)).mean((0, 1)) / np.abs(np.diff(TRUTH, axis=0)).mean(
        0
    )
    assert ((roughness > 0.5) & (roughness < 2)).all()
    assert np.corrcoef(windows[..., 0].ravel(), windows[..., 1].ravel())[0, 1] < -0.7


def test_the_parts_sum_to_the_value_and_recover_what_was_planted(imputer):
    time = np.arange(LAYOUT.span)[:, None]
    trend, season = (
        40 + 0.1 * time * [1, -1, 2, 0.5],
        3 * np.sin(2 * np.pi * time / 16 + [0, 1, 2, 3]),
    )
    values = trend + season + np.random.default_rng(0).normal(0, 0.1, trend.shape)
    values[::9] = np.nan
    estimate = fill_spans(imputer, spans_of(values), 48, parts=True).estimate
    np.testing.assert_allclose(estimate.parts.sum(-1), estimate.value, rtol=1e-12)
    assert np.abs(estimate.parts[0, ..., 0] - trend[OWN]).mean() < 0.4
    assert np.abs(estimate.parts[0, ..., 1] - season[OWN]).mean() < 0.4


def test_guidance_figures_follow_the_data(imputer):
    usual, odd = fill(imputer, GAPPY), fill(imputer, GAPPY[::-1, ::-1] * [1, 0.4, 2.5, 1])
    assert usual.strength.min() > 0
    assert 0 < usual.residual.mean() < odd.residual.mean()


def test_a_failing_model_falls_back_and_loses_nothing(imputer, monkeypatch):
    def fail(*arguments):
        raise MemoryError("out of memory")

    monkeypatch.setattr(imputer.model, "estimate", fail)
    spans = spans_of(GAPPY[:400])
    filled, gap = fill_spans(imputer, spans, 48), np.isnan(spans.values[:, OWN])
    assert set(filled.fallback) == {"MemoryError: out of memory"}
    assert np.array_equal(filled.flags, np.where(gap, Flag.FALLBACK, Flag.MEASURED))
    assert np.array_equal(filled.estimate.value[~gap], spans.values[:, OWN][~gap])
    assert (filled.estimate.lo[gap] < filled.estimate.hi[gap]).all()


def test_absurd_values_stay_in_their_own_window(imputer):
    spans = spans_of(GAPPY[:400])
    spans.values[0, 200:204, 0] = [1.7e308, -1.7e308, -0.0, 5e-324]
    filled = fill_spans(imputer, spans, 48)
    assert np.isfinite(filled.estimate.value).all()
    assert filled.estimate.value[0, 8:12, 0].tobytes() == spans.values[0, 200:204, 0].tobytes()
    assert np.isfinite([filled.estimate.strength, filled.estimate.residual]).all()
    assert not any(filled.fallback[1:])


def test_a_longer_lookahead_shows_the_network_a_gaps_far_end(imputer):
    truth, errors = plant.simulate(6000, 7), []
    for lookahead in (16, 40):
        layout = Layout(imputer.info.context, 32, lookahead)
        start = np.arange(8, 160) * 32
        whole = truth[start[:, None] + np.arange(layout.span) - layout.context]
        gappy, gap = whole.copy(), slice(layout.own.stop - 8, layout.own.stop + 17)
        gappy[:, gap] = np.nan
        filled = fill_spans(imputer, Spans(layout, plant.FIRST_STEP + start, gappy), 48)
        errors.append(np.abs(filled.estimate.value - whole[:, layout.own]).mean())
    assert errors[1] < 0.97 * errors[0]
