from itertools import accumulate

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.filling import Flag, forecast_after
from dts_stream.model.frame import Frame
from dts_stream.model.guided import GuidedModel
from dts_stream.model.imputer import Imputer
from dts_stream.model.live.cases import Cases
from dts_stream.model.span import AHEAD, HISTORY, SHORT_CORE
from dts_stream.nowcasting import history_steps, nowcast
from dts_stream.windows.batch import Layout, Spans
from tests.model.support import fit, pretrained, with_gaps

TRUTH = plant.simulate(700, 3)
GAPPY = with_gaps(TRUTH)


def live(model, values, rows=slice(None), horizon=12, every=1, max_gap=48):
    """Of a series that starts where the plant does, at the steps `rows`."""
    length = history_steps(model.info.context)
    padded = np.pad(values, ((length, 0), (0, 0)), constant_values=np.nan)
    spans = sliding_window_view(padded[1:], length, 0).mT[rows]
    before = pd.DataFrame(padded).ffill().to_numpy()[: len(values)][rows]
    steps = np.arange(len(values))[rows]
    given = Spans(Layout(length - 1, 1, 0), plant.FIRST_STEP + steps, spans, before)
    return nowcast(model, given, max_gap, horizon, steps % every == 0)


@pytest.mark.parametrize("known", [True, False])
def test_estimates_and_forecasts_beat_the_last_value_with_honest_intervals(imputer, known):
    steps = np.arange(200, 680)
    filled, forecast = live(imputer if known else pretrained(), GAPPY, steps, every=4)
    last, hidden = pd.DataFrame(GAPPY).ffill().to_numpy()[steps, None], np.isnan(GAPPY[steps, None])
    assert not any(filled.fallback + forecast.fallback)
    np.testing.assert_array_equal(filled.flags, np.where(hidden, Flag.IMPUTED, Flag.MEASURED))
    np.testing.assert_array_equal(filled.estimate.value[~hidden], GAPPY[steps, None][~hidden])
    np.testing.assert_array_equal(forecast.start, plant.FIRST_STEP + steps + 1)
    np.testing.assert_array_equal(np.isnan(forecast.estimate.value).any((1, 2)), steps % 4 > 0)
    for estimate, ahead in (filled.estimate, np.r_[0]), (forecast.estimate, np.r_[1:13]):
        truth, made = TRUTH[steps[:, None] + ahead], ~np.isnan(estimate.lo)
        ours, theirs = (np.abs(v - truth) / TRUTH.std(0) for v in (estimate.value, last))
        assert ours[made].sum() < (0.65 if known else 0.9) * theirs[made].sum()
        assert 0.83 < ((estimate.lo <= truth) & (truth <= estimate.hi))[made].mean() < 0.97


def test_a_row_depends_on_neither_its_neighbours_nor_its_forecast(imputer):
    together, ahead = live(imputer, GAPPY, slice(0, 320))
    for step in np.flatnonzero(np.isnan(GAPPY[:320]).any(axis=1))[::40]:
        alone, own = live(imputer, GAPPY, [step], horizon=0)[0], live(imputer, GAPPY, [step])[1]
        for one, all_rows in (alone, together), (own, ahead):
            expected = all_rows.estimate.bands[:, [step]]
            np.testing.assert_allclose(one.estimate.bands, expected, atol=0.003)


def test_a_silent_series_is_estimated_up_to_max_gap_and_forecast_from_the_next_step(imputer):
    values = TRUTH[:212].copy()
    values[200:] = np.nan
    filled, forecast = live(imputer, values, slice(200, None), max_gap=[5, 5, 5, 10])
    expected = np.where(np.arange(1, 13)[:, None] <= [5, 5, 5, 10], Flag.IMPUTED, Flag.MISSING)
    np.testing.assert_array_equal(filled.flags[:, 0], expected)
    np.testing.assert_array_equal(np.isnan(filled.estimate.hi[:, 0]), expected == Flag.MISSING)
    assert forecast.start[0] == plant.FIRST_STEP + 201
    assert np.isfinite(forecast.estimate.bands[:, :4]).all()
    assert np.isnan(forecast.estimate.bands[:, 10:]).all()


def test_complete_rows_with_no_forecast_never_reach_a_network(imputer, monkeypatch, caplog):
    for name in "nowcast", "estimate":
        monkeypatch.delattr(GuidedModel, name)
    filled, _ = live(imputer, TRUTH, slice(201, 300), every=1000)
    assert not filled.flags.any() and not caplog.text


def test_a_wild_reading_is_kept_and_marked_and_moves_no_estimate(imputer):
    absent, wild = TRUTH[:300].copy(), TRUTH[:300].copy()
    absent[-1, :2], wild[-1, :2] = np.nan, (1e6, np.nan)
    (plain, plain_ahead), (filled, ahead) = (live(imputer, v, [299]) for v in (absent, wild))
    assert filled.estimate.value[0, 0, 0] == 1e6 and filled.flags[0, 0, 0] == Flag.MEASURED
    assert filled.suspect[0, 0].tolist() == [True, False, False, False]
    np.testing.assert_allclose(filled.estimate.bands[..., 1], plain.estimate.bands[..., 1], 1e-5)
    np.testing.assert_allclose(ahead.estimate.bands, plain_ahead.estimate.bands, 1e-5)


def test_each_kind_of_channel_keeps_its_rules():
    time = np.arange(400)
    kinds = {kind: ChannelConfig(kind=kind) for kind in ("counter", "state", "held", "angle")}
    kinds["share"] = ChannelConfig(min=0, max=1)
    columns = [TRUTH[:400, 0].clip(0).cumsum(), time // 9 % 3, time // 170, time * 7 % 360]
    truth = np.column_stack([*columns, (1.2 * np.sin(time / 9)).clip(0, 1)])
    values = with_gaps(truth)
    values[:, 2], values[0] = np.where(time % 170, np.nan, truth[:, 2]), truth[0]
    filled, forecast = live(
        Imputer.load().bound(list(kinds), plant.STEP_MS, kinds), values, every=4
    )
    assert not any(filled.fallback + forecast.fallback)
    now, ahead = filled.estimate.value[:, 0], forecast.estimate.value[::4]
    assert np.diff(now[:, 0]).min() >= 0
    assert np.diff(np.hstack([now[::4, :1], ahead[..., 0]])).min() >= 0
    np.testing.assert_array_equal(now[:, 2], truth[:, 2])
    for made in now, ahead.reshape(-1, 5):
        assert set(made[:, 1]) == {0, 1, 2}
        assert made[:, 3:].min() >= 0 and made[:, 3].max() < 360 and made[:, 4].max() <= 1
    assert np.abs((now[:, 3] - truth[:, 3] + 180) % 360 - 180)[100:].max() < 30


def test_a_wide_series_is_estimated_group_by_group():
    values = np.hstack([plant.simulate(220, seed) for seed in range(4)])
    values[200::2, 1] = values[200::3, 9] = np.nan
    whole = live(pretrained(16), values, slice(200, None), every=5)
    half = live(pretrained(8), values[:, 8:], slice(200, None), every=5)
    for ours, theirs in zip(whole, half, strict=True):
        np.testing.assert_allclose(ours.estimate.bands[..., 8:], theirs.estimate.bands, atol=0.003)


def test_a_far_horizon_is_forecast_as_for_a_window(imputer):
    _, forecast = live(imputer, GAPPY, [299], horizon=AHEAD + 1)
    expected = forecast_after(imputer, GAPPY[None, 300 - HISTORY : 300], forecast.start, 17, 48)
    np.testing.assert_array_equal(forecast.estimate.bands, expected.estimate.bands)


def test_a_failing_nowcaster_loses_nothing(imputer, monkeypatch, caplog):
    expected = live(imputer, GAPPY, slice(200, 220))[0].flags
    monkeypatch.delattr(GuidedModel, "nowcast")
    filled, forecast = live(imputer, GAPPY, slice(200, 220))
    np.testing.assert_array_equal(filled.flags, expected)
    assert np.isfinite(forecast.estimate.bands).all() and "estimated as windows" in caplog.text


def test_fine_tuning_teaches_the_nowcaster_what_no_linear_prior_can():
    logistic = np.array([*accumulate(range(3300), lambda x, _: 3.9 * x * (1 - x), initial=0.3)])
    history, later = logistic[:3000, None], logistic[3000:, None]
    made = (live(fit(history, count), later, slice(160, -1), 1)[1] for count in (0, 30))
    plain, tuned = (np.abs(one.estimate.value[:, 0] - later[161:]).mean() for one in made)
    assert tuned < 0.985 * plain


def test_a_model_fits_in_a_message_of_1_mb_and_nowcasts_alike_from_its_folder(tmp_path):
    model = fit(np.hstack([plant.simulate(500, seed) for seed in range(2)]), 2)
    assert sum(map(len, model.files())) < 1_000_000
    model.save(tmp_path)
    made = (live(one, np.tile(GAPPY, 2), [299])[1] for one in (model, Imputer.load(tmp_path)))
    np.testing.assert_array_equal(*(forecast.estimate.bands for forecast in made))


def test_mirrored_evidence_is_that_of_channels_upside_down():
    model = fit(plant.simulate(1500)).model
    (group,), volatility = model.each_group(), model.denoiser.volatility
    spans = torch.tensor(sliding_window_view(GAPPY, HISTORY + AHEAD, 0)[::50])
    spans[..., HISTORY:], start = torch.nan, plant.FIRST_STEP + 50 * torch.arange(len(spans))
    found = []
    for sign in 1, -1:
        group.prior.centre *= sign
        group.prior.profile *= sign
        frame = Frame.of(sign * spans, start, group.prior, SHORT_CORE)
        found.append(Cases.of(frame, group, volatility, torch.arange(4 * len(spans))).evidence)
    torch.testing.assert_close(found[0].mirrored(), found[1], atol=1e-3, rtol=1e-3)
