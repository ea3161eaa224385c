"""Windows that are filled before they close must be what they would have been after."""

from contextlib import closing

import numpy as np
import pytest

from dts_stream import plant
from dts_stream.config import load_config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.models import Models
from dts_stream.monitoring import metrics
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import anticipation, steps
from dts_stream.stream.anticipation import Anticipator
from dts_stream.windows.readings import Readings
from dts_stream.windows.windower import Windower
from tests.monitoring.support import values
from tests.stream.checks import FIRST_MS, eventually, given, highest, measurements, messages
from tests.windows.support import NOW_MS

CLOSES = 32 + 32 + 16  # the second window's step


class Worker:
    """A series that is one step short of closing its second window, which has a gap at step 40."""

    def __init__(self, models, model_dir, config):
        self.models, self.config = models, config
        self.windower = Windower(config, Catalogue.of(config, [str(model_dir)]), MemoryStore())
        self.windower.roster.clock.advance(NOW_MS, NOW_MS)
        self.windower.roster.nearing = {}
        self.early = Anticipator(models, config)
        for stretch in (range(40), range(41, 60), range(60, CLOSES)):
            self.add(*stretch)
            list(self.windower.ready())

    def add(self, *at):
        times, rows = FIRST_MS + np.array(at) * plant.STEP_MS, np.arange(len(at))
        found = plant.simulate(200)[list(at)]
        self.windower.add(Readings(["a"] * len(at), times, found, rows, times), 1)

    def close_window(self):
        """Checks what goes out against the plain way. Returns how many windows it had to fill."""
        self.add(CLOSES)
        (ready,) = self.windower.ready()
        before = count("dts_batch_windows_sum"), count("dts_windows_total")
        sent = self.early.process(ready)
        filled = count("dts_batch_windows_sum") - before[0]
        assert count("dts_windows_total") - before[1] == len(ready)
        assert sent == steps.process(self.models, ready, self.config)
        return filled


def count(name):
    return sum(values(metrics.collect(), name))


@pytest.fixture
def worker(model_dir):
    config = load_config(metrics={"audit_share": 0})
    with closing(Models(config, [str(model_dir)])) as models:
        worker = Worker(models, model_dir, config)
        before = count("dts_windows_total")
        worker.early.prepare(worker.windower.upcoming())
        assert count("dts_windows_total") == before
        yield worker


def test_a_window_that_has_not_changed_is_not_filled_again(worker):
    assert not list(worker.windower.ready())
    assert worker.close_window() == 0


def test_a_late_reading_is_not_missed(worker):
    worker.add(40)
    assert worker.close_window() == 2  # it lies in the first window's lookahead too


def test_a_new_model_fills_the_window_again(worker, imputer, monkeypatch):
    other = imputer.load().bound(plant.CHANNELS, plant.STEP_MS, {})
    monkeypatch.setattr(worker.models, "serving", lambda _: other)
    assert worker.close_window() == 1


def test_it_pauses_where_the_work_is_wasted(worker, monkeypatch):
    monkeypatch.setattr(anticipation, "MOST_WASTED", 0)
    worker.add(40)
    assert worker.early.has_room()
    worker.close_window()
    assert not worker.early.has_room()


def test_what_is_kept_is_bounded_in_size_and_age(worker, monkeypatch):
    monkeypatch.setattr(anticipation, "MOST_BYTES", 100)
    assert not worker.early.has_room()
    monkeypatch.setattr(anticipation.time, "monotonic", lambda: 1e12)
    assert worker.early.has_room()


@pytest.mark.kafka
def test_an_idle_worker_fills_early_and_sends_nothing_early(topics, running):
    sent, own = messages("a", range(CLOSES + 1)), topics()
    with running(own.config(metrics={"audit_share": 0})):
        own.send(sent[:60])
        eventually(own.windows)
        before = count("dts_batch_windows_sum")
        own.send(sent[60:-1])
        eventually(lambda: count("dts_batch_windows_sum") == before + 1)
        assert len(own.windows()) == 1
        own.send(sent[-1:])
        eventually(lambda: len(highest(own.windows())) == 2)
        assert count("dts_batch_windows_sum") == before + 1
    assert measurements(own.windows()) == given(sent[:64])
