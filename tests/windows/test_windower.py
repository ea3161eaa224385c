"""Steps are seconds. A window is 4 steps, and sees 2 ahead and 6 back."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.windows import intervals
from dts_stream.windows.readings import Heading, Schema
from tests.windows.support import NAN, Run, at


def test_a_window_closes_when_its_series_passes_the_lookahead():
    run = Run()
    run.add(at(0, 1, 2, 3, 4, 5))
    assert run.take() == []
    run.add(at(6))
    assert run.take() == [(0, 8)]


def test_late_readings_revise_every_window_that_they_touch_once():
    run = Run()
    run.add(at(0, 1, 2, 3, 6, 7, 8, 9, 10))
    assert run.take() == [(0, 8), (4, 4)]
    first = run.top["a", 0][0]
    for step in (5, 4):
        assert run.add(at(step)) == []
        assert run.take() == []
    assert run.wait(1) == [(0, 8), (4, 8)]
    assert run.top["a", 0][0] > first


def test_an_exact_repeat_changes_nothing_and_a_correction_raises_the_revision():
    run = Run()
    run.add(at(*range(7)))
    run.take()
    run.add(at(2, 2, 5))
    assert run.take(revisions=True) == []
    run.add([("a", 2, 7.5, NAN)])
    assert run.take(revisions=True) == [(0, 13)], "the step's repeats now count too"
    assert run.row(2) == [7.5, -2]


@given(
    st.data(),
    st.lists(st.tuples(st.sampled_from([1, 1.1, 2]), *[st.sampled_from([NAN, 5, 6])] * 2)),
)
def test_a_revision_does_not_depend_on_the_order_of_repeats_and_corrections(data, readings):
    revisions = set()
    for order in (readings, data.draw(st.permutations(readings))):
        run = Run()
        run.add(at(0, *range(3, 12)))
        for reading in order:
            run.add([("a", *reading)])
            run.take(revisions=data.draw(st.booleans()))
        run.take(flush=True)
        revisions.add(run.top["a", 0][0])
    assert len(revisions) == 1


def test_the_reading_nearest_its_step_wins_each_channel_and_the_others_are_counted():
    run = Run()
    run.add([("a", 1.3, 1, 1), ("a", 0.9, 2, NAN), ("a", 0.6, 3, 3)])
    run.take(flush=True)
    assert run.row(1) == [2, 1] and run.windower.roster.rejected == {("shared_step", ""): 3}


def test_silence_yields_windows_up_to_max_gap_and_then_expires():
    run = Run(expire_s=30)
    run.add(at(0, 1, 2))
    assert run.wait(4) == []
    assert run.wait(1) == [(0, 6)]
    assert run.windower.census() == (0, 1)
    assert run.wait(24) == [(4, 0), (8, 0)]
    assert len(run.windower) == 1
    assert run.wait(1) == []
    assert len(run.windower) == 0 and run.windower.next_due_ms() is None


def test_a_backlog_is_not_silence():
    run = Run()
    run.add(at(0, 1, 2))
    assert run.wait(100, caught_up=False) == []
    assert run.wait(4) == []


def test_readings_win_over_the_windows_that_silence_sent():
    run = Run()
    run.add(at(0, 1, 2))
    run.wait(20)
    assert run.add(at(3, 4, 9)) == []
    run.wait(1)
    assert run.lacks([2, 3, 4, 9]) == []


def test_a_gateway_that_repeats_itself_does_not_withhold_the_open_window():
    run = Run()
    run.add(at(0, 1, 2))
    for _ in range(40):
        run.add(at(1, 2))
        run.wait(1)
        run.save()
    assert run.lacks([0, 1, 2]) == [] and run.count == 3


def test_a_logger_that_uploads_in_bursts_loses_nothing_to_expiry():
    run = Run(expire_s=20)
    for first in range(0, 1000, 101):
        assert run.add(at(*range(first, first + 101))) == []
        run.wait(30)
        run.restart()
        assert len(run.windower) == 0
    assert run.lacks(range(1010)) == []


def test_many_readings_in_each_step_leave_none_unmeasured_and_take_no_memory():
    run = Run(step_ms=3_600_000)
    for step in range(12):
        assert run.add([("a", step + n / 18_000, step, -step) for n in range(-8999, 9000)]) == []
        run.take()
    run.take(flush=True)
    assert run.lacks(range(12)) == [] and run.phases == {"a": 0}
    assert run.windower.roster.active["a"].size < 1000


def test_a_timer_set_for_the_next_due_time_misses_nothing():
    ticking, timed = Run(expire_s=30), Run(expire_s=30)
    for run in (ticking, timed):
        run.add(at(0, 1, 2) + at(7, series="b"))
    sent = []
    while (due_ms := timed.windower.next_due_ms()) is not None:
        timed.skip(min(due_ms - timed.now_ms, 5000) / 1000)
        sent += timed.take()
    assert sorted(sent) == sorted(ticking.wait(40))


def test_a_new_series_past_the_limit_is_refused():
    assert Run(series=2).add(at(0) + at(0, series="b") + at(0, series="c")) == ["too_many_series"]


def test_series_beyond_the_memory_go_to_the_store_and_lose_nothing():
    run, names = Run(windows={}, context=152, memory_mb=1), [f"s{n}" for n in range(300)]
    for first in range(0, 300, 50):
        run.add([row for name in names for row in at(*range(first, first + 50), series=name)])
        run.take()
        run.save()
        assert sum(track.size for track in run.windower.roster.active.values()) <= 1 << 20
    run.take(flush=True)
    assert not any(run.lacks(range(300), name) for name in names)


def test_a_failed_window_is_tried_again_ever_more_seldom_and_after_a_restart():
    run, tries = Run(expire_s=20), []
    run.add(at(*range(7)))
    run.take()
    run.windower.retry([Heading("a", 0, 0, 0, 0)])
    run.restart()
    for second in range(1, 300):
        run.skip(1)
        failed = [h for ready in run.windower.ready() for h in ready.headings if h.window == 0]
        tries += [second] * len(failed)
        run.windower.retry(failed)
    assert tries == [10, 50, 210]


def test_state_keeps_channels_by_name_whatever_the_models_order():
    run = Run()
    run.add(at(*range(300)))
    run.take()
    run.top.clear()
    run.restart(Schema(1000, ("z", "y")))
    run.add([("a", 300, 7, -300), ("a", 2, 8, NAN)])
    run.take(flush=True)
    assert [run.row(300), run.row(2)] == [[7, -300], [8, -2]]
    run.top.clear()
    run.restart(Schema(1000, ("y", "x")))
    run.add([("a", 301, -301, 301)])
    run.take(flush=True)
    assert [run.row(301), run.row(299)] == [[-301, 301], [-299, 299]]


def test_what_is_in_memory_goes_out_again_under_another_window_or_step():
    run = Run()
    run.add(at(*range(30)))
    run.take()
    run.top.clear()
    run.restart(window=7)
    run.take(flush=True)
    assert run.lacks(range(30)) == []
    run.top.clear()
    run.restart(Schema(2000, ("x", "y")))
    run.take(flush=True)
    assert [run.row(step)[0] for step in range(15)] == list(range(0, 30, 2))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))), st.integers(0, 30))
def test_intervals_are_a_set(runs, start):
    edges, numbers = [], set()
    for first, stop in runs:
        intervals.add(edges, first, stop)
        numbers.update(range(first, stop))
    assert edges == sorted(set(edges))
    assert set(np.flatnonzero(intervals.holds(edges, np.arange(31)))) == numbers
    assert intervals.overlaps(edges, start, start + 3) == bool(
        numbers & set(range(start, start + 3))
    )
    assert intervals.reach(edges) == min(set(range(32)) - numbers)
