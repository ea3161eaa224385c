import numpy as np
import pytest

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.filling import forecast_spans
from tests.model.support import OWN, fill, fit, spans_of, versus_line, with_gaps

FLOW, FLAT, NEARLY_FLAT, RAIN, COUNTER, STATE, ANGLE, BOUNDED = range(8)
KINDS = {
    f"c{COUNTER}": ChannelConfig("counter"),
    f"c{STATE}": ChannelConfig("state"),
    f"c{ANGLE}": ChannelConfig("angle"),
    f"c{BOUNDED}": ChannelConfig(min=0, max=100),
}


def odd_channels(rows, seed):
    rng, flow = np.random.default_rng(seed), plant.simulate(rows, seed)[:, 0]
    wet = (rng.random(rows // 10) < 0.05).repeat(10)
    columns = [
        flow,
        np.full(rows, 7.25),
        1e6 + 1e-4 * (rng.random(rows // 50) < 0.3).repeat(50),
        wet * rng.exponential(2, rows),
        1e7 + np.cumsum(flow.clip(35) - 35),
        rng.choice([0.0, 2.0, 7.0], rows // 25).repeat(25),
        (np.cumsum(rng.normal(0, 2, rows)) % 720 / 30 - 12 + 8 * np.sin(np.arange(rows) / 5)) % 360,
        (flow * 12 - 430).clip(0, 100),
    ]
    return np.column_stack(columns)


TRUTH = odd_channels(2000, 1)


@pytest.fixture(scope="module")
def model():
    return fit(odd_channels(3000, 0), 20, kinds=KINDS)


@pytest.fixture(scope="module")
def estimate(model):
    return fill(model, with_gaps(TRUTH))


def bands(estimate, channel):
    stack = np.stack([estimate.lo, estimate.value, estimate.hi])[..., channel]
    return stack[:, ~np.isnan(stack[0])]


def test_every_estimate_lies_in_its_interval(estimate):
    for channel in range(TRUTH.shape[1]):
        assert (np.diff(bands(estimate, channel), axis=0) >= 0).all()


def test_flat_channels_stay_flat(estimate):
    assert np.abs(bands(estimate, FLAT) - 7.25).max() < 1e-6
    assert np.abs(bands(estimate, NEARLY_FLAT)[1] - 1e6).max() < 1.5e-4


def test_a_flat_channel_that_starts_to_move_is_followed(model):
    truth = TRUTH.copy()
    truth[:, FLAT] = 500 * np.sin(np.arange(len(truth)) / 9)
    ratios, _ = versus_line(model, truth)
    assert ratios[[FLOW, FLAT]].max() < 1.05


def test_rain_is_never_negative_and_no_worse_than_a_line(model, estimate):
    assert bands(estimate, RAIN).min() >= 0
    assert versus_line(model, TRUTH)[0][RAIN] < 1.05


def test_bounds_hold_for_estimates(estimate):
    assert bands(estimate, BOUNDED).min() == 0
    assert bands(estimate, BOUNDED).max() == 100


def test_states_are_only_values_that_occur(model, estimate):
    assert set(bands(estimate, STATE).ravel()) == {0, 2, 7}
    ahead = forecast_spans(model, spans_of(TRUTH), 12, 48).estimate
    assert set(bands(ahead, STATE).ravel()) <= {0, 2, 7}
    assert set(model.generate(20)[..., STATE].ravel()) <= {0, 2, 7}


def test_an_angle_crosses_north_not_south(estimate):
    value = bands(estimate, ANGLE)[1]
    assert ((value >= 0) & (value < 360)).all()
    assert (value > 340).any() and (value < 20).any()
    assert np.abs(value - 180).min() > 140


def test_a_counter_only_rises(model, estimate):
    assert (np.diff(estimate.value[..., COUNTER].ravel()) >= 0).all()
    spans = spans_of(TRUTH)
    ahead = forecast_spans(model, spans, 12, 48).estimate.value[..., COUNTER]
    assert (np.diff(np.column_stack([spans.values[:, -1, COUNTER], ahead])) >= 0).all()


@pytest.mark.parametrize("reset_at", [190, 204])
def test_a_counter_survives_a_reset(model, reset_at):
    truth = TRUTH[:240].copy()
    truth[reset_at:, COUNTER] -= truth[reset_at, COUNTER]
    gappy = truth.copy()
    gappy[200:208, COUNTER] = np.nan
    value = fill(model, gappy).value[0, 7:16, COUNTER]
    assert (np.diff(value) >= 0).all()
    assert value[-1] - value[0] < 200


def test_a_counter_ignores_a_spurious_zero_but_reports_it(model):
    gappy = TRUTH[:240].copy()
    gappy[199, COUNTER], gappy[200:208, COUNTER] = 0, np.nan
    value = fill(model, gappy).value[0, :, COUNTER]
    assert value[7] == 0
    assert (np.diff(value[[6, *range(8, 17)]]) >= 0).all()
    assert np.abs(value - TRUTH[OWN, COUNTER])[8:].max() < 50


def test_an_outlier_in_training_does_no_harm():
    history = plant.simulate(3000)
    history[1000, 0], history[2000, 1] = 1e12, -65535
    ratios, covered = versus_line(fit(with_gaps(history)), plant.simulate(1500, 1))
    assert ratios.max() < 0.95
    assert covered > 0.82


def test_one_channel():
    ratios, _ = versus_line(fit(plant.simulate(3000)[:, :1]), plant.simulate(1500, 1)[:, :1])
    assert ratios[0] < 0.85


def test_a_hundred_channels():
    def wide(rows, seed):
        columns = np.column_stack([plant.simulate(rows, seed + n) for n in range(25)])
        return columns[:, np.random.default_rng(0).permutation(100)]

    ratios, covered = versus_line(fit(wide(1500, 0), 10), wide(500, 100))
    assert np.median(ratios) < 0.85
    assert covered > 0.8


def test_many_series_of_different_scale_share_a_model():
    rng = np.random.default_rng(0)
    fleet = [plant.simulate(600, n) * 10 ** rng.uniform(-2, 3, 4) for n in range(8)]
    ratios, covered = versus_line(fit(fleet, 20), plant.simulate(1500, 9) * [1e4, 1e-3, 5, 0.2])
    assert ratios.max() < 0.9
    assert covered > 0.82
