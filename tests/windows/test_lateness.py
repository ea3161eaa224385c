"""Backlogs, wrong clocks and phases, at the default settings."""

import random

import numpy as np
import pytest

from dts_stream.formats.files.grid import Grid
from dts_stream.windows.grid import DAY_MS, HOUR_MS
from tests.windows.support import NOW_MS, Run, at

MINUTE_MS = 60_000


def default_run(step_ms=MINUTE_MS):
    """The run, and the step that it is at."""
    return Run(step_ms, {}, 152), NOW_MS // step_ms


def live(run, steps, every=1, shift=0):
    """Send these steps at their own pace. `shift` is how far the device's clock is off."""
    refused = []
    for first in range(0, len(steps), every):
        part = steps[first : first + every]
        refused += run.add([("a", n + shift, n, -n) for n in part], punctual=not shift)
        run.take()
        seconds = len(part) * run.step_ms // 1000
        run.wait(seconds) if seconds <= 10 else run.skip(seconds)
        if every > 1 or not first % 50:
            run.save()
    return refused


ORDERS = {
    "oldest first": list,
    "newest first": lambda steps: steps[::-1],
    "shuffled": lambda steps: random.Random(0).sample(steps, len(steps)),
    "evens first": lambda steps: [*steps[::2], *steps[1::2]],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("when", ["before", "among", "days after"])
def test_a_weeks_backlog_is_taken_whole(order, when):
    run, now = default_run(20_000)
    week = 7 * DAY_MS // run.step_ms
    live(run, range(now, now + 300), 50)
    for _ in range(200):
        run.skip(10)
        run.take()
    run.skip(7 * 86_400 - 2000)
    run.restart()
    backlog, back = ORDERS[order](range(now + 300, now + 300 + week)), now + 300 + week
    if when == "days after":
        live(run, range(back, back := back + week // 2), 1000)
    for first in range(0, week, 5000):
        if when == "among":
            live(run, range(back, back := back + 3))
        assert run.add(at(*backlog[first : first + 5000])) == []
        run.take()
        run.restart()
    live(run, range(back, back + 50), 50)
    run.take(revisions=True)
    assert run.lacks(range(now, back)) == []


@pytest.mark.parametrize(("step_ms", "steps"), [(1000, 10_000), (HOUR_MS, 168), (DAY_MS, 48)])
def test_any_other_reading_is_taken_within_the_lateness_and_refused_well_beyond(step_ms, steps):
    run, now = default_run(step_ms)
    lost = [now + 300, now + 1000 + steps]
    live(run, [step for step in range(now, now + 1000 + 2 * steps) if step not in lost], 40)
    assert run.add(at(lost[0])) == ["late"] and run.add(at(lost[1])) == []
    run.take(flush=True)
    assert run.lacks(range(now, now + 1000 + 2 * steps)) == lost[:1]


def test_the_store_stops_growing_and_a_series_that_has_gone_leaves_nothing_in_it():
    (run, now), sizes = default_run(HOUR_MS), []
    for first in range(now, now + 4000, 500):
        live(run, range(first, first + 500), 50)
        sizes.append(len(run.windower.roster.active["a"].index))
    assert max(sizes) <= 5
    run.windower.roster.clock.silence_ms += 30 * DAY_MS
    for _ in range(2):
        run.take()
        run.skip(30 * 86_400)
        run.save()
    assert set(run.store.blobs) == set(run.journal.entries)
    run.restart()
    assert run.add(at(now + 3999, now + 5000)) == ["late"]


@pytest.mark.parametrize("count", [1, 2, 300])
@pytest.mark.parametrize("shift", [200, 23 * 3600, 10**8, -200, -30 * 86_400])
def test_a_clock_that_jumps_costs_no_right_reading_and_the_series_goes_on(shift, count):
    run, now = default_run(1000)
    right = [*range(now, now + 300), *range(now + 300 + count, now + 800 + count)]
    live(run, right[:300])
    live(run, range(now + 300, now + 300 + count), shift=shift)
    assert live(run, right[300:400]) == []
    assert run.lacks(right[:350]) == []
    before = run.count
    assert live(run, right[400:]) == []
    assert run.lacks(right[:-48]) == []
    assert abs(shift) == 200 or run.count - before <= 13, "one message for each window"


def test_a_clock_that_is_set_back_for_good_is_followed():
    run, now = default_run(1000)
    month = 30 * 86_400
    live(run, range(now, now + 300))
    before = run.count
    assert live(run, range(now - month, now - month + 320)) == []
    assert run.lacks([*range(now, now + 300), *range(now - month, now - month + 270)]) == []
    assert run.count - before < 30


def test_one_reading_ahead_and_a_pause_send_no_window_between():
    run, now = default_run(50)
    run.add(at(*range(now, now + 960), now + 72_000))
    run.wait(60)
    assert run.lacks([*range(now, now + 960), now + 72_000]) == []
    assert run.count <= 36


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("phase_ms", [0, 30 * MINUTE_MS, 20 * MINUTE_MS, -7 * MINUTE_MS])
def test_a_series_keeps_the_phase_that_a_file_gives_it(phase_ms, seed):
    (run, now), rng = default_run(HOUR_MS), np.random.default_rng(seed)
    steps = np.arange(now + seed, now + 200)
    time_ms = steps * HOUR_MS + phase_ms + rng.integers(-1000, 1001, len(steps))
    for step, at_ms in zip(steps.tolist(), time_ms.tolist(), strict=True):
        run.add([("a", at_ms / HOUR_MS, step, -step)])
        run.take()
    run.take(flush=True)
    grid = Grid.of(["a"], steps * 0, time_ms, steps[:, None] * 1.0, HOUR_MS)
    assert run.phases["a"] == grid.phase_ms[0] == phase_ms
    assert run.lacks(steps.tolist()) == []


def test_a_logger_that_restarts_half_a_step_off_keeps_its_readings_apart():
    (run, now), rng = default_run(HOUR_MS), np.random.default_rng(0)
    for step in range(now, now + 400):
        run.add([("a", step + (step >= now + 100) / 2 + rng.uniform(-1, 1) / 3600, step, -step)])
        run.take()
    run.take(flush=True)
    assert {run.row(step)[0] for step in range(now, now + 401)} >= set(range(now, now + 400))
