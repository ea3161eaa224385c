import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dts_stream.stream.worker import run_worker
from tests.stream.checks import Topics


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
    def run(config):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(run_worker, str(model_dir), config, False, stop)
            try:
                yield worker
            finally:
                stop.set()
        worker.result()

    return run
