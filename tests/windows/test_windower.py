"""Steps are seconds. A window is 4 steps, sees 2 ahead and 6 back, and readings may be 5 late."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.windows.readings import Readings
from dts_stream.windows.windower import Windower

WINDOW, LOOKAHEAD, LATENESS, MAX_GAP, CONTEXT = 4, 2, 5, 6, 6
NAN = float("nan")


def new(**limits):
    windows = {"window": WINDOW, "lookahead": LOOKAHEAD, "lateness": LATENESS, "max_gap": MAX_GAP}
    config = load_config(windows=windows, limits={"expire_s": 30} | limits)
    return Windower(config, 2, 1000, CONTEXT)


def readings(rows, first_mark=0, partition=0):
    """Rows of (series, seconds, value, value)."""
    count = np.arange(len(rows))
    times = np.array([round(row[1] * 1000) for row in rows], np.int64)
    values = np.array([row[2:] for row in rows], float).reshape(-1, 2)
    keys = [row[0] for row in rows]
    return Readings(keys, times, values, count, count * 0 + partition, count + first_mark)


def at(*seconds, series="a"):
    return [(series, second, second, -second) for second in seconds]


class Run:
    """A windower, and a consumer that keeps each window's highest revision."""

    def __init__(self, **limits):
        self.windower, self.top, self.now = new(**limits), {}, 0

    def add(self, rows, **where):
        return [reason for _, reason in self.windower.add(readings(rows, **where)).refused]

    def take(self, **options):
        sent = []
        for ready in self.windower.ready(**options):
            starts = ready.spans.start.tolist()
            for *name, revision, span in zip(
                ready.series, starts, ready.revision, ready.spans.values, strict=True
            ):
                sent.append((name[1], revision))
                before = self.top.setdefault(tuple(name), (revision, span))
                if revision == before[0]:
                    np.testing.assert_array_equal(span, before[1])
                elif revision > before[0]:
                    self.top[tuple(name)] = revision, span
        return sent

    def wait(self, seconds, caught_up=True):
        sent = []
        self.windower.advance(self.now * 1000, caught_up)
        for _ in range(seconds):
            self.now += 1
            self.windower.advance(self.now * 1000, caught_up)
            sent += self.take()
        return sent

    def value(self, step, series="a"):
        return self.top[series, step - step % WINDOW][1][CONTEXT + step % WINDOW, 0]


def test_a_window_closes_when_its_series_passes_the_lookahead():
    run = Run()
    run.add(at(0, 1, 2, 3, 4, 5))
    assert run.take() == []
    run.add(at(6))
    assert run.take() == [(0, 6)]


def test_late_readings_revise_every_window_that_they_touch_once():
    run = Run()
    run.add(at(0, 1, 2, 3, 6, 7, 8, 9, 10))
    assert run.take() == [(0, 4), (4, 8)]
    for step in (5, 4):
        assert run.add(at(step)) == []
        assert run.take() == []
    assert run.wait(1, caught_up=False) == [(0, 6), (4, 10)]


def test_an_exact_repeat_changes_nothing_and_a_correction_raises_the_revision():
    run = Run()
    run.add(at(*range(7)))
    run.take()
    run.add(at(2, 2, 5))
    assert run.take(revisions=True) == []
    run.add([("a", 2, 7.5, NAN)])
    assert run.take(revisions=True) == [(0, 7)]
    assert run.value(2) == 7.5


def test_the_reading_nearest_its_step_wins_each_channel():
    run = Run()
    run.add([("a", 1.3, 1, 1), ("a", 0.9, 2, NAN), ("a", 0.6, 3, 3)])
    run.take(flush=True)
    assert list(run.top["a", 0][1][CONTEXT + 1]) == [2, 1]


def test_a_reading_too_late_is_refused_but_one_of_another_series_is_not():
    run = Run()
    assert run.add(at(*range(40)) + at(3) + at(3, 4, 5, series="b")) == ["late"]
    assert run.add(at(3), partition=1) == ["late_across_partitions"]


@pytest.mark.parametrize("before", [0, 1, 10])
def test_a_lone_jump_makes_nothing_late_and_is_not_lost(before):
    run = Run()
    steps = [*range(before), 500, 500, *range(before, 15), 900, *range(15, 20)]
    for step in steps:
        assert run.add(at(step)) == []
        run.take()
    run.take(flush=True)
    assert [run.value(step) for step in steps] == steps


def test_a_second_reading_confirms_a_jump():
    assert Run().add(at(0, 1, 2, 500, 501, 3)) == ["late"]


def test_silence_yields_windows_up_to_max_gap_and_then_expires():
    run = Run()
    run.add(at(0, 1, 2))
    assert run.wait(4) == []
    assert run.wait(1) == [(0, 3)]
    assert run.windower.census() == (0, 1)
    assert run.wait(24) == [(4, 3), (8, 1)]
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
    assert [run.value(step) for step in (2, 3, 4, 9)] == [2, 3, 4, 9]


def test_after_expiry_a_reading_wins_or_is_refused_but_is_never_hidden():
    run = Run()
    run.add(at(*range(10)))
    run.wait(31)
    assert run.add(at(10, 12)) == ["expired"]
    run.wait(31)
    assert (run.value(9), run.value(12)) == (9, 12)
    assert run.add(at(13, 16)) == ["expired"]
    run.take(flush=True)
    assert run.value(16) == 16


def test_a_timer_set_for_the_next_due_time_misses_nothing():
    ticking, timed = Run(), Run()
    for run in (ticking, timed):
        run.windower.advance(0, True)
        run.add(at(0, 1, 2) + at(7, series="b"))
    sent = []
    while (due_ms := timed.windower.next_due_ms()) is not None:
        timed.windower.advance(due_ms, True)
        sent += timed.take()
    assert sorted(sent) == sorted(ticking.wait(40))


def test_limits_refuse_new_series_and_floods_but_not_progress():
    run = Run(series=2, open_readings=200)
    assert run.add(at(0) + at(0, series="b") + at(0, series="c")) == ["too_many_series"]
    refused = []
    for n in range(1000):
        refused += run.add([("a", 1, n, n)])
        run.take()
    assert set(refused) == {"too_many_readings"} and len(refused) > 500
    for step in range(2, 40):
        refused = run.add(at(step))
        run.take()
    assert refused == []


def test_state_stays_small_and_a_change_is_smaller():
    run, sizes = Run(), []
    for step in range(2000):
        run.add(at(step), first_mark=step)
        run.take()
        sizes.append(len(run.windower.dump()))
    assert max(sizes[1000:]) <= 1.1 * max(sizes[:500])
    run.add(at(2000))
    assert len(run.windower.dump(changes=True)) < sizes[-1] / 3


def test_state_of_another_version_or_shape_is_refused():
    with pytest.raises(DtsError, match="version"):
        new().load(b"\x63" + new().dump()[1:])
    with pytest.raises(DtsError, match="other windows"):
        Windower(load_config(), 2, 1000, CONTEXT).load(new().dump())


@st.composite
def arrivals(draw):
    """Readings with gaps, jitter, repeats and single channels, each at most LATENESS behind."""
    number = st.sampled_from([NAN, 0.0, 1.5, -2.0, 1e300])
    rows = []
    for series in "ab":
        step = draw(st.integers(0, 9))
        for move in draw(st.lists(st.sampled_from([0, 0, 1, 1, 1, 2, 5, 23]), max_size=50)):
            step += move
            row = series, step + draw(st.sampled_from([0, -0.3, 0.3])), draw(number), draw(number)
            for _ in range(draw(st.sampled_from([1, 1, 2]))):
                rows.append((step + draw(st.integers(0, LATENESS)), row))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def expected(rows):
    """The contract, directly: each window from the distinct readings in its span."""
    distinct, windows = list({repr(row): row for row in rows}.values()), {}
    for series in {row[0] for row in rows}:
        own = [row for row in distinct if row[0] == series]
        for start in range(0, round(max(row[1] for row in own)) + 1, WINDOW):
            first = start - CONTEXT
            inside = [row for row in own if first <= round(row[1]) < start + WINDOW + LOOKAHEAD]
            span = np.full((CONTEXT + WINDOW + LOOKAHEAD, 2), NAN)
            for channel in (0, 1):
                cells = [(row[1], row[2 + channel]) for row in inside]
                cells = [(time == round(time), time, v) for time, v in cells if v == v]
                for _, time, value in sorted(cells):
                    span[round(time) - first, channel] = value
            if not np.isnan(span[CONTEXT - MAX_GAP : CONTEXT + WINDOW]).all():
                windows[series, start] = len(inside), span
    return windows


EVENTS = ["none", "none", "take", "take", "commit", "crash", "save", "changes", "silence"]


@given(arrivals(), st.data())
def test_any_order_within_the_lateness_and_any_restarts_give_the_same_windows(rows, data):
    run, position, needed, sent, saved = Run(expire_s=1e6), 0, 0, 0, []
    crashes = 0
    while position < len(rows):
        batch = rows[position : position + data.draw(st.integers(1, 6))]
        assert run.add(batch, first_mark=position) == []
        position += len(batch)
        event = data.draw(st.sampled_from(EVENTS))
        if event == "take":
            run.take()
        elif event == "silence":
            run.wait(data.draw(st.integers(1, 15)))
        elif event == "commit":
            run.take(revisions=True)
            needed, sent = min(run.windower.oldest_marks().values()), position
        elif event == "crash" and (crashes := crashes + 1) < 4:
            run.windower, saved, position = new(expire_s=1e6), [], sent
            run.add(rows[needed:sent], first_mark=needed)
            run.windower.skip()
        elif event in ("save", "changes"):
            whole = event == "save"
            saved = [*([] if whole else saved), run.windower.dump(changes=not whole)]
            run.windower = new(expire_s=1e6)
            for dump in saved:
                run.windower.load(dump)
    run.take(flush=True)
    wanted = expected(rows)
    for name, (revision, span) in wanted.items():
        assert run.top[name][0] == revision
        np.testing.assert_array_equal(run.top[name][1], span)
    for series, start in run.top.keys() - wanted.keys():
        assert start > max(row[1] for row in rows if row[0] == series)
