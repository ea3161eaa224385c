import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.errors import DtsError
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.step import infer_step, parse_step

START = 1_700_006_400_000  # a midnight


def one_series(time_ms):
    return np.zeros(len(time_ms), np.int64), time_ms, np.ones((len(time_ms), 1))


@pytest.mark.parametrize("step_ms", [100, 15_000, 60_000, 600_000, 86_400_000])
@pytest.mark.parametrize("jitter", [0, 0.02, 0.15])
@pytest.mark.parametrize("lost", [0, 0.5])
def test_the_step_is_found_through_jitter_and_gaps(step_ms, jitter, lost):
    rng = np.random.default_rng(0)
    steps = np.flatnonzero(rng.random(600) >= lost)
    time_ms = START + ((steps + rng.uniform(-jitter, jitter, len(steps))) * step_ms).astype(int)
    assert infer_step(*one_series(time_ms)) == step_ms
    grid = Grid.of(["a"], *one_series(time_ms), step_ms)
    np.testing.assert_array_equal(grid.time_ms, START + steps * step_ms)


def test_rows_that_each_bring_one_channel_do_not_shorten_the_step():
    time_ms = START + np.arange(300) // 3 * 60_000 + np.arange(300) % 3 * 5
    values = np.where(np.tile(np.eye(3), (100, 1)), 1, np.nan)
    assert infer_step(np.zeros(300, int), time_ms, values) == 60_000


@pytest.mark.parametrize("step_ms", [60_000, 3_600_000])
def test_a_step_that_is_not_the_models_is_refused(step_ms):
    with pytest.raises(DtsError, match="the model's step is 10min"):
        infer_step(*one_series(START + np.arange(50) * step_ms), 600_000)


def test_jitter_about_half_a_step_loses_no_reading():
    aimed = START + 1_800_000 + np.arange(200) * 3_600_000
    time_ms = aimed + np.random.default_rng(0).integers(-5000, 5000, 200)
    np.testing.assert_array_equal(Grid.of(["a"], *one_series(time_ms), 3_600_000).time_ms, aimed)


@pytest.mark.parametrize("text", ["0s", "-1h", "soon", "1us", "", "nan"])
def test_a_step_must_be_a_positive_length(text):
    with pytest.raises(DtsError, match="--step"):
        parse_step(text)


def test_steps_are_spelt_as_people_spell_them():
    assert [parse_step(text) for text in ("60", "10min", "1h", "1d")] == [6e4, 6e5, 3.6e6, 8.64e7]


@given(
    st.dictionaries(st.tuples(st.integers(0, 2), st.integers(-20, 20)), st.floats(-9, 9)),
    st.integers(-30, 30),
    st.integers(1, 30),
)
def test_take_gives_a_series_own_readings_and_no_neighbours(readings, start, length):
    readings |= {(series, 0): 1.0 for series in range(3)}
    series, step = np.array(list(readings)).T
    grid = Grid.of("abc", series, step * 1000, np.array(list(readings.values()))[:, None], 1000)
    expected = [[readings.get((s, start + i), np.nan) for i in range(length)] for s in range(3)]
    np.testing.assert_array_equal(
        grid.take(np.arange(3), np.full(3, start), length)[..., 0], expected
    )


def test_training_stretches_leave_out_huge_holes():
    grid = Grid.of(["a"], *one_series(np.array([0, START, START + 2000])), 1000)
    assert [(s.start, len(s.values)) for s in grid.stretches()] == [(0, 1), (START // 1000, 3)]
