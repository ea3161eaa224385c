import numpy as np
import pytest

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.filling import Flag, fill_spans, forecast_spans
from tests.model.support import OWN, fit, pretrained, spans_of, with_gaps

TRUTH = plant.simulate(1200, seed=5)
GAPPY = with_gaps(TRUTH)
FIRST = OWN.start  # the first step that is in a window


@pytest.fixture(scope="module", params=["pretrained", "fitted"])
def model(request):
    return pretrained() if request.param == "pretrained" else fit(plant.simulate(3000))


def suspects(model, values):
    marked = fill_spans(model, spans_of(values), 48).suspect
    return [(FIRST + step, channel) for step, channel in np.argwhere(np.vstack(marked)).tolist()]


def showers(rows, seed):
    rng = np.random.default_rng(seed)
    wet = np.convolve(rng.random(rows) < 0.005, np.ones(5))[:rows] + (rng.random(rows) < 0.005)
    return (wet * rng.exponential(2, rows)).round(1)


@pytest.mark.parametrize(
    ("wild", "count"), [(1e6, 1), (-9999, 1), (400, 1), (65535, 3), (1e300, 1)]
)
def test_a_wild_reading_is_kept_and_marked_and_moves_no_estimate(model, wild, count):
    spiked, lost = GAPPY.copy(), GAPPY.copy()
    spiked[500 : 500 + count, 3], lost[500 : 500 + count, 3] = wild, np.nan
    ours, clean = (fill_spans(model, spans_of(values), 48) for values in (spiked, lost))
    assert suspects(model, spiked) == [(500 + n, 3) for n in range(count)]
    assert (ours.estimate.value[ours.suspect] == wild).all()
    assert (ours.flags[ours.suspect] == Flag.MEASURED).all()
    imputed = ours.flags == Flag.IMPUTED
    np.testing.assert_allclose(
        ours.estimate.bands[:, imputed], clean.estimate.bands[:, imputed], 1e-5
    )


@pytest.mark.parametrize("count", [4, 12])
def test_with_a_history_a_longer_burst_of_absurd_readings_moves_no_estimate(count):
    model, spiked, lost = fit(plant.simulate(3000)), GAPPY.copy(), GAPPY.copy()
    burst = slice(FIRST + 320, FIRST + 320 + count)  # at a window's start, which sees its end
    spiked[burst, 3], lost[burst, 3] = 65535 + np.arange(count), np.nan
    ours, clean = (fill_spans(model, spans_of(values), 48) for values in (spiked, lost))
    assert suspects(model, spiked) == [(step, 3) for step in range(burst.start, burst.stop)]
    imputed = ours.flags == Flag.IMPUTED
    imputed[:10] = False  # the window before sees only its beginning, which may be a real step
    np.testing.assert_allclose(
        ours.estimate.bands[:, imputed], clean.estimate.bands[:, imputed], 1e-5
    )


def test_a_wild_newest_reading_moves_no_forecast(model):
    spiked, lost = spans_of(TRUTH), spans_of(TRUTH)
    spiked.values[:, -1, 0], lost.values[:, -1, 0] = 1e6, np.nan
    ours, clean = (forecast_spans(model, spans, 12, 48).estimate for spans in (spiked, lost))
    np.testing.assert_allclose(ours.bands, clean.bands, 1e-5)


def test_a_real_step_is_not_suspect_and_is_followed_from_its_second_reading(model):
    stepped = GAPPY.copy()
    stepped[500:, 0] += 5000
    assert not suspects(model, GAPPY) and not suspects(model, stepped)
    spans = spans_of(TRUTH)
    spans.values[:, -2:, 0] += 5000
    assert np.median(forecast_spans(model, spans, 1, 48).estimate.value[..., 0]) > 2500


def test_showers_and_a_pumps_starts_and_stops_are_not_suspect():
    def site(rows, seed):
        running = (np.arange(rows) % 400 > 330) * (50 + plant.simulate(rows, seed)[:, 0] / 10)
        running[331::400] *= 6  # the inrush
        return np.column_stack([plant.simulate(rows, seed)[:, :2], showers(rows, seed), running])

    for model in (pretrained(), fit(site(4000, 0))):
        later = site(3000, 1)
        assert not suspects(model, later)
        later[600, 2], later[900, 3] = 1e6, -9999
        assert suspects(model, later) == [(600, 2), (900, 3)]


def test_an_angle_at_north_and_a_brief_state_are_not_suspect():
    kinds = {"c0": ChannelConfig("angle"), "c1": ChannelConfig("state")}
    values = np.column_stack([3 + np.random.default_rng(0).normal(0, 0.5, 400), np.ones(400)])
    values[300] = 359.5, 5
    assert not suspects(pretrained().bound(["c0", "c1"], plant.STEP_MS, kinds), values)


def test_a_stuck_sensor_is_marked_and_misleads_no_other_channel(model):
    stuck, lost = GAPPY.copy(), GAPPY.copy()
    stuck[500:600, 0], lost[501:600, 0] = TRUTH[500, 0], np.nan
    lost[500, 0] = TRUTH[500, 0]
    assert suspects(model, stuck) == [(step, 0) for step in range(501, 600)]
    ours, clean = (fill_spans(model, spans_of(v), 48).estimate.bands for v in (stuck, lost))
    during = slice((512 - FIRST) // 32, (600 - FIRST) // 32)
    np.testing.assert_allclose(ours[:, during, :, 1:], clean[:, during, :, 1:], 1e-5)


def test_a_device_that_stands_still_as_a_whole_has_no_stuck_sensor(model):
    still = TRUTH.copy()
    still[500:600] = still[500]
    assert not suspects(model, still)


def test_a_history_with_suspects_teaches_what_is_usual_all_the_same():
    history, rng = plant.simulate(3000), np.random.default_rng(0)
    history += 30 * history.std(0) * (rng.random(history.shape) < 0.002)
    history[1000:1300, 1] = history[1000, 1]
    later = TRUTH.copy()
    later[500, 0] += 20 * TRUTH[:, 0].std()
    later[700:740, 1] = later[700, 1]
    assert suspects(fit(history), later) == [(500, 0), *((step, 1) for step in range(701, 740))]
