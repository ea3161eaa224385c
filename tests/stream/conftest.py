import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dts_stream import plant
from dts_stream.stream.worker import run_worker
from dts_stream.windows.batch import Series
from tests.stream import live
from tests.stream.checks import QUICK_STEP_MS, Topics


@pytest.fixture
def topics(kafka, new_topic):
    return lambda partitions=1: Topics(kafka, new_topic, partitions)


@pytest.fixture
def until_end(model_dir):
    return lambda config: run_worker(str(model_dir), config, True, threading.Event())


@pytest.fixture
def running(model_dir):
    """A worker on a thread, for the length of a `with` block."""

    @contextmanager
    def run(config, model=model_dir):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(
                run_worker, model if model == [] else str(model), config, False, stop
            )
            try:
                yield worker
            finally:
                stop.set()
        worker.result()

    return run


@pytest.fixture(scope="session")
def quick_model(tmp_path_factory):
    """The plant at a step of 50 ms, so that a silence is over in seconds."""
    from dts_stream.model.training import train

    folder = tmp_path_factory.mktemp("quick") / "model"
    history = [Series("pump", 0, plant.simulate(1500))]
    train(history, plant.CHANNELS, QUICK_STEP_MS, max_steps=5).save(folder)
    return folder


@pytest.fixture(scope="session")
def live_model(tmp_path_factory):
    """The plant at a step that a test can keep in real time."""
    from dts_stream.model.training import train

    folder = tmp_path_factory.mktemp("live") / "model"
    history = [Series("pump", 0, plant.simulate(1500))]
    train(history, plant.CHANNELS, live.STEP_MS, budget_s=0).save(folder)
    return folder
