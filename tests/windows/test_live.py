"""Steps are seconds, and the clock moves in tenths. A series is offline after 6 silent steps."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.windows.rules import FIRST_REVISION
from tests.windows.support import NAN, NOW_MS, Run

T0 = NOW_MS // 1000


class Row(NamedTuple):
    at: float  # seconds after the start, as is the step
    step: int
    values: list
    revision: int
    offline: bool
    series: str
    phase_ms: int


class LiveRun(Run):
    def __init__(self, max_gap=6, live="live", **limits):
        windows = {"window": 8, "lookahead": 4, "max_gap": max_gap}
        super().__init__(windows=windows, context=64, live=live, **limits)
        self.rows, self.spans = [], {}

    def play(self, arrivals, until, level=lambda at: True):
        """Each arrival is (when, its time, x, y), and may end with a series."""
        by_tick = {}
        for when, time, x, y, *name in arrivals:
            by_tick.setdefault(round(when * 10), []).append((*(name or "a"), T0 + time, x, y))
        for tick in range(round((self.now_ms - NOW_MS) / 100), round(until * 10)):
            clock, self.now_ms = self.windower.roster.clock, NOW_MS + tick * 100
            clock.advance(self.now_ms, self.now_ms if level(tick / 10) else clock.level_ms)
            if tick in by_tick:
                self.add(by_tick[tick])
            for ready, offline in self.windower.live.due() if self.windower.live else ():
                for heading, span, off in zip(
                    ready.headings, ready.spans.values, offline, strict=True
                ):
                    step, values = heading.window - T0, [None if v != v else v for v in span[-1]]
                    self.spans[step] = span
                    fields = heading.revision, off, heading.series, heading.phase_ms
                    self.rows.append(Row(tick / 10, step, values, *fields))
            self.take()
        self.now_ms += 100
        return self.rows

    def when(self, step):
        return [row.at for row in self.rows if row.step == step]


def steady(steps, delay=0.0, shift=0.0):
    return [(step + delay, step + shift, step, -step) for step in steps]


def test_a_row_goes_out_with_its_reading_whether_or_not_it_has_every_channel():
    rows = LiveRun().play([*steady(range(3), 0.1), (3.1, 3, 3, NAN)], 4)
    assert [row[:3] for row in rows] == [
        (0.1, 0, [0, 0]),
        (1.1, 1, [1, -1]),
        (2.1, 2, [2, -2]),
        (3.1, 3, [3, None]),
    ]


def test_silence_gives_a_row_for_each_step_up_to_max_gap_and_then_one_that_says_offline():
    run = LiveRun()
    rows = run.play([*steady(range(5)), *steady([40, 41])], 42)
    assert [(row.step, row.at) for row in rows[5:12]] == [(n, n + 0.5) for n in range(5, 12)]
    assert [row.step for row in rows if row.offline] == [11]
    assert [row[:3] for row in rows[12:]] == [(40, 40, [40, -40]), (41, 41, [41, -41])]
    assert run.spans[40][-37, 0] == 4, "its readings from before are back in memory"


@pytest.mark.parametrize(("delay", "shift"), [(2.3, 0), (20, 0), (0, -30 * 86400), (0, 3600)])
def test_a_missed_step_waits_for_the_usual_delay_however_wrong_the_clock(delay, shift):
    run = LiveRun()
    run.play(steady([n for n in range(30) if n != 20], delay, shift), 30 + delay)
    for step in range(12, 30):
        assert run.when(step + shift) == [pytest.approx(step + delay + 0.5 * (step == 20))]


def test_a_clock_that_is_put_right_is_followed():
    run = LiveRun()
    run.play([*steady(range(20), shift=-86_400), *steady(n for n in range(20, 40) if n != 35)], 40)
    assert [run.when(step) for step in (20, 35)] == [[20], [35.5]]


def test_a_series_that_went_on_without_live_rows_is_not_called_offline():
    run = LiveRun()
    run.play(steady(range(10)), 10)
    with_live, run.config = run.config, LiveRun(live="").config
    run.restart()
    run.play(steady(range(30)), 30)
    run.config = with_live
    run.restart()
    rows = run.play(steady([32]), 33)
    assert rows[-1][:2] == (32, 32) and not any(row.offline for row in rows)


def test_a_logger_that_uploads_ten_steps_at_once_is_not_estimated_in_between():
    run = LiveRun(max_gap=48)
    run.play([(n - n % 10 + 9, n, n, n) for n in range(80)], 80)
    assert [row.values for row in run.rows if row.step >= 40] == [[n, n] for n in range(40, 80)]


def test_a_late_reading_outranks_its_estimate_until_the_final_row_is_out():
    run = LiveRun()
    run.play(
        [*steady(n for n in range(20) if n not in (3, 5)), (6.2, 3, 3, 3), (15.2, 5, 5, 5)], 20
    )
    estimate, measured = (row for row in run.rows if row.step == 3)
    assert (estimate.at, measured.at, measured.values) == (3.5, 6.2, [3, 3])
    assert estimate.revision < measured.revision < FIRST_REVISION
    assert run.when(5) == [5.5] and run.row(T0 + 5) == [5, 5]


def test_channels_in_separate_messages_make_one_row_once_their_spread_is_known():
    arrivals = [(n, n, n, NAN) for n in range(20)] + [(n + 0.2, n, NAN, n) for n in range(19)]
    run = LiveRun()
    run.play(arrivals, 20)
    assert run.when(0) == [0, 0.2]
    assert all(run.when(n) == [pytest.approx(n + 0.2)] for n in range(1, 19))
    assert run.rows[-1][:3] == (19.3, 19, [19, None])


def test_many_readings_in_a_step_make_two_rows_and_the_later_has_the_nearest():
    rows = LiveRun().play([(n / 10, n / 10, n, n) for n in range(300)], 30)
    assert max(Counter(row.step for row in rows if row.step > 20).values()) == 2
    first, last = (row for row in rows if row.step == 25)
    assert last.values == [250, 250] and last.revision > first.revision


def test_a_gateway_that_repeats_itself_adds_no_row_and_goes_offline():
    rows = LiveRun().play([*steady(range(3)), *((2 + n / 2, 2, 2, -2) for n in range(40))], 25)
    assert [row.step for row in rows] == list(range(10)) and rows[-1].offline


def test_a_reading_far_ahead_does_not_take_the_series_with_it():
    rows = LiveRun().play([*steady(range(20)), (7.2, 5000, 1, 1), (7.3, 5001, 1, 1)], 20)
    assert [row[:2] for row in rows] == [(n, n) for n in range(20)]


@pytest.mark.parametrize("speed", [2, 60, 10_000])
def test_a_replay_gives_no_row(speed):
    arrivals = [(n / speed, n - 86_400, n, n) for n in range(min(20 * speed, 3000))]
    assert LiveRun().play(arrivals, 40) == []


def test_history_that_runs_up_to_now_gives_rows_for_the_last_seconds_only():
    history = [(1 + n / 100, n, n, n) for n in range(-100, 0)]
    rows = LiveRun(max_gap=48).play([*history, *steady(range(1, 5), 0.1)], 5)
    assert min(row.step for row in rows) >= -5 and rows[-1][:3] == (4.1, 4, [4, -4])


def test_a_backlog_goes_out_in_turns_so_that_other_series_need_not_wait():
    run = LiveRun()
    backlog = [(3, n, n, -n, "b") for n in range(-4000, -1000)]
    run.play([*steady(range(9)), *backlog], 3.1)
    assert 0 < run.count <= 64 and run.windower.next_due_ms() <= run.now_ms
    run.restart()
    assert [row[:2] for row in run.play(steady(range(9)), 9)] == [(n, n) for n in range(9)]
    assert all(run.row(T0 + n, "b") == [n, -n] for n in range(-4000, -1020))


@pytest.mark.parametrize("speed", [1.5, 3, 50, 200])
def test_a_backlog_that_takes_its_time_is_not_taken_for_a_delay(speed):
    caught_up = int(20 + 300 * speed / (speed - 1))
    backlog = [(320 + (n - 20) / speed, n, n, n) for n in range(20, caught_up)]
    run, later = LiveRun(), [n for n in range(caught_up, caught_up + 30) if n != caught_up + 20]
    rows = run.play([*steady(range(20)), *backlog, *steady(later)], caught_up + 30)
    assert max(row.at - row.step for row in rows) <= 12
    assert run.when(caught_up + 20) == [caught_up + 20.5]


def test_no_step_is_taken_for_missed_while_the_input_is_unread():
    run = LiveRun(max_gap=48)
    late = [(30, n, n, -n) for n in range(10, 31)]
    run.play([*steady(range(10)), *late, *steady(range(31, 35))], 35, lambda at: not 9 < at < 30)
    assert all(row.values == [row.step, -row.step] for row in run.rows)
    assert [row.step for row in run.rows] == [*range(10), *range(25, 35)]


def test_a_restart_keeps_the_delay_and_goes_on_estimating():
    run = LiveRun()
    run.play(steady(range(10), 2), 12)
    run.restart()
    rows = run.play([], 30)
    assert [row[:2] for row in rows[-7:]] == [(n + 2.5, n) for n in range(10, 17)]
    assert [row.offline for row in rows].count(True) == 1


@pytest.mark.parametrize(("phase", "jitter", "first"), [(0.4, 0, 2), (0.4, 0.01, 7), (0, 0.1, 7)])
def test_rows_begin_once_the_phase_is_sure_and_have_that_of_the_final_rows(phase, jitter, first):
    times = np.arange(30) + phase + np.random.default_rng(0).uniform(-jitter, jitter, 30)
    run = LiveRun()
    rows = run.play([(time + 0.2, time, 1, 1) for time in times], 30)
    assert {row.phase_ms for row in rows} == {run.phases["a"]}
    assert run.phases["a"] == pytest.approx(phase * 1000, abs=10) and rows[0].at < first + 1


_value = st.sampled_from([NAN, 1.0, 2.0])
_arrival = st.tuples(
    st.integers(90, 300), st.sampled_from([0, 0, 0.1, -0.3, 2, 7, 40]), _value, _value
)


@given(st.lists(_arrival, max_size=60))
def test_live_rows_leave_the_final_ones_as_they_are_and_agree_with_them(extra):
    arrivals = steady(range(14)) + [(t / 10, t // 10 - late, x, y) for t, late, x, y in extra]
    with_live, without = LiveRun(), LiveRun(live="")
    for run in (with_live, without):
        run.play(arrivals, 60)
    assert with_live.top.keys() == without.top.keys()
    for name, (revision, span) in with_live.top.items():
        assert revision == without.top[name][0]
        np.testing.assert_array_equal(span, without.top[name][1])
    by_revision = {}
    for row in with_live.rows:
        assert by_revision.setdefault((row.step, row.revision), row.values) == row.values
        final = with_live.row(T0 + row.step)
        assert all(
            value is None or kept == kept for value, kept in zip(row.values, final, strict=True)
        )
