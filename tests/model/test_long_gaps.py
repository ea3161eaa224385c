import numpy as np
import pytest

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.filling import Flag, fill_spans, forecast_after, forecast_spans, layout_for
from dts_stream.windows.batch import Spans
from dts_stream.windows.gaps import straight_line
from tests.model.support import fit, pretrained, streamed

TRUTH = plant.simulate(4000, seed=5)
DAY = 144  # steps


@pytest.fixture(scope="module")
def model():
    return fit(plant.simulate(4000))


def without(values, *gaps):
    values = values.copy()
    for gap in gaps:
        values[gap] = np.nan
    return values


def scores(bands, gappy, truth=TRUTH):
    hidden = np.isnan(gappy)
    ours, line = (
        (np.abs(guess - truth) / truth.std(0))[hidden].mean()
        for guess in (bands[0], straight_line(gappy[None])[0])
    )
    return ours / line, ((bands[1] <= truth) & (truth <= bands[2]))[hidden].mean()


def meter(rows, seed, period=None):
    """Beside the plant's flow, its sum: since the start, or since each period began."""
    flow = plant.simulate(rows, seed)[:, 0]
    total = flow.cumsum()
    return np.column_stack(
        [flow, total - total[::period].repeat(period)[:rows] if period else total]
    )


COUNTER = {"c1": ChannelConfig("counter")}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("blackout", "most"), [(False, 0.45), (True, 0.65)])
def test_long_gaps_beat_the_line_with_honest_intervals(model, known, blackout, most):
    places = enumerate([slice(900, 1000), slice(1400, 1900), slice(2400, 2600), slice(3000, 3700)])
    gappy = without(TRUTH, *((gap, slice(None) if blackout else n) for n, gap in places))
    bands, flags = streamed(model if known else pretrained(), gappy, max_gap=700)
    ratio, covered = scores(bands, gappy)
    assert (flags[np.isnan(gappy)] == Flag.IMPUTED).all()
    assert ratio < most and 0.8 < covered < 0.99


def test_a_long_gap_is_estimated_while_open_and_meets_its_far_end_once_that_is_known(model):
    shifted = TRUTH[:2000] + 100 * (np.arange(2000) >= 1200)[:, None]
    gappy = without(shifted, slice(1000, 1400))
    early, flags = streamed(model, gappy, max_gap=500, revised=False)
    late = streamed(model, gappy, max_gap=500)[0]
    assert (flags[1000:1400] == Flag.IMPUTED).all() and (early[2] > early[1])[1000:1400].all()
    assert np.abs(early[0] - TRUTH[:2000])[1100:1300].mean() < 2
    assert np.abs(late[0] - shifted)[[1000, 1399]].max() < 10


def test_a_wild_reading_at_the_end_of_a_long_gap_moves_none_of_it(model):
    gappy = without(TRUTH[:2000], (slice(1000, 1300), 0))
    spiked = gappy.copy()
    spiked[[999, 1300], 0], spiked[1100, 2] = 1e6, -1e6
    ours, clean = (streamed(model, v, max_gap=400)[0][0, 1000:1300, 0] for v in (spiked, gappy))
    assert np.abs(ours - clean).max() < 0.3 * TRUTH[:, 0].std()


def test_each_channel_keeps_to_its_own_max_gap(model):
    gappy = without(TRUTH[:1500], slice(600, 1000))
    flags = streamed(model, gappy, max_gap={"c0": "2d", "c1": 5, "c2": 400})[1]
    assert (flags == Flag.IMPUTED).sum(axis=0).tolist() == [2 * DAY, 5, 400, 48]


def test_a_raised_max_gap_changes_no_short_gap(model):
    gappy = without(TRUTH[:1200], slice(600, 648), (slice(700, 720), 1), slice(800, 1000, 3))
    np.testing.assert_array_equal(streamed(model, gappy, max_gap=600)[0], streamed(model, gappy)[0])
    assert layout_for(WindowConfig(), model.info).span == 200


def test_kinds_and_bounds_hold_across_a_long_gap():
    rng = np.random.default_rng(0)
    state, angle = rng.choice([0.0, 2, 7], 80).repeat(25), (5 * rng.normal(size=2000)) % 360
    values = np.column_stack([state, angle, (TRUTH[:2000, 0] * 12 - 430).clip(0, 100)])
    kinds = [ChannelConfig("state"), ChannelConfig("angle"), ChannelConfig(min=0, max=100)]
    model = fit(values, kinds={f"c{n}": kind for n, kind in enumerate(kinds)})
    bands = streamed(model, without(values, slice(1000, 1400)), max_gap=400)[0][:, 1000:1400]
    assert set(bands[..., 0].ravel()) <= {0, 2, 7}
    assert np.abs(bands[0, :, 1] - 180).min() > 150
    assert (bands[..., 2].min(), bands[..., 2].max()) == (0, 100)


def test_a_long_gap_that_cannot_be_estimated_falls_back_to_a_line(model):
    huge = without(TRUTH[:1500] * 1e300, slice(1000, 1200))
    bands, flags = streamed(pretrained(), huge, max_gap=200)
    assert (flags[1000:1200] != Flag.MISSING).all() and np.isfinite(bands[:, 1000:1200]).all()


@pytest.mark.parametrize("horizon", [130, 1000])
def test_long_horizons_beat_the_last_value_with_honest_intervals(model, horizon):
    rows = np.arange(0, 2700, 170)[:, None] + np.arange(200 + horizon)
    history, future = TRUTH[rows[:, :200]], TRUTH[rows[:, 200:]]
    ahead = forecast_after(model, history, plant.FIRST_STEP + rows[:, 200], horizon, 48).estimate
    assert np.abs(ahead.value - future).mean() < 0.6 * np.abs(history[:, -1:] - future).mean()
    assert ((ahead.lo <= future) & (future <= ahead.hi))[:, 96:].mean() > 0.82
    assert (
        (ahead.hi - ahead.lo).mean(axis=(0, 1)) < 3.3 * TRUTH.std(0)
    ).all()  # as knowing nothing


def test_a_channel_that_has_long_been_silent_is_forecast_from_its_last_level(model):
    history = without(TRUTH[:1000] + 500, (slice(700, None), 3))[None]
    start = np.array([plant.FIRST_STEP + 1000])
    ahead = forecast_after(model, history, start, 12, 400).estimate
    assert np.abs(ahead.value[0, :, 3] - 500 - TRUTH[1000:1012, 3]).max() < 5
    assert (ahead.hi - ahead.lo).min() > 0
    assert np.isnan(forecast_after(model, history, start, 12, 299).estimate.value[..., 3]).all()


@pytest.mark.parametrize(("gap", "max_gap"), [(slice(640, 688), 48), (slice(650, 1100), 500)])
@pytest.mark.parametrize("channels", [1, slice(None)])
def test_a_counter_spreads_its_rise_over_the_gap(gap, max_gap, channels):
    truth = meter(1500, 1)
    gappy = without(truth, (gap, channels))
    bands = streamed(fit(meter(3000, 0), kinds=COUNTER), gappy, max_gap=max_gap)[0][..., 1]
    rises = np.diff(bands[0])
    assert rises.min() > 0.5 * truth[:, 0].min() and rises.max() < 1.3 * truth[:, 0].max()
    line = straight_line(gappy[None])[0, :, 1]
    assert np.abs(bands[0] - truth[:, 1]).mean() < np.abs(line - truth[:, 1]).mean()
    assert ((bands[1] <= truth[:, 1]) & (truth[:, 1] <= bands[2]))[gap].mean() > 0.7


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    "gap", [slice(715, 725), slice(700, 740), slice(700, 720), slice(650, 1100)]
)
def test_a_counter_resets_on_schedule_inside_a_gap(known, gap):
    truth, history = meter(1500, 1, DAY), meter(3000, 0, DAY)
    blank = pretrained().bound(["c0", "c1"], plant.STEP_MS, COUNTER)
    model, max_gap = fit(history, kinds=COUNTER) if known else blank, max(gap.stop - gap.start, 48)
    value = streamed(model, without(truth, (gap, 1)), max_gap=max_gap)[0][0, :, 1]
    assert (np.flatnonzero(np.diff(value) < 0) + 1).tolist() == list(range(DAY, 1500, DAY))
    assert np.abs(value - truth[:, 1]).max() < 0.05 * truth[:, 1].max()


def test_a_counter_resets_on_schedule_in_a_forecast():
    truth, model = meter(1000, 1, DAY), fit(meter(3000, 0, DAY), kinds=COUNTER)
    start = np.array([plant.FIRST_STEP + 5 * DAY - 6])
    ahead = forecast_after(model, truth[None, : 5 * DAY - 6], start, 12, 48).estimate.value[0]
    assert np.abs(ahead - truth[5 * DAY - 6 : 5 * DAY + 6])[:, 1].max() < 50


def test_a_held_value_stands_from_before_the_span_whatever_max_gap_is():
    model = pretrained().bound(["flow", "valve"], plant.STEP_MS, {"valve": ChannelConfig("held")})
    layout, values = layout_for(WindowConfig(max_gap=2), model.info), TRUTH[None, :200, :2].copy()
    values[..., 1] = np.nan
    values[0, layout.context + 10, 1] = 1e6
    start, before = np.array([plant.FIRST_STEP]), np.array([[np.nan, 35.0]])
    spans = Spans(layout, start, values, before)
    filled = fill_spans(model, spans, 2, horizon=12)
    assert filled.estimate.value[0, :, 1].tolist() == [35] * 10 + [1e6] * 22
    assert (filled.flags[0, :, 1] == Flag.IMPUTED).sum() == 31 and not filled.suspect.any()
    assert (filled.estimate.lo[0, :10, 1] == 35).all() and (
        filled.estimate.hi[0, :10, 1] == 35
    ).all()
    for horizon in (12, 300):
        assert (forecast_spans(model, spans, horizon, 2).estimate.value[..., 1] == 1e6).all()
    unknown = fill_spans(model, Spans(layout, start, values), 2)
    assert (unknown.flags[0, :10, 1] == Flag.MISSING).all()
