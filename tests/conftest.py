import os
from pathlib import Path

import pytest
from hypothesis import settings

from dts_stream import plant
from dts_stream.windows.batch import Series

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["tests.services", "tests.stream.released"]


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """A real model of the simulated plant, fine-tuned briefly. DTS_TEST_MODEL names a ready one."""
    if ready := os.environ.get("DTS_TEST_MODEL"):
        return Path(ready)
    from dts_stream.model.training import train

    history = [Series("pump", plant.FIRST_STEP, plant.simulate(4000))]
    folder = tmp_path_factory.mktemp("model") / "plant"
    train(history, plant.CHANNELS, plant.STEP_MS, max_steps=40, budget_s=600).save(folder)
    return folder


@pytest.fixture(scope="session")
def imputer(model_dir):
    from dts_stream.model.imputer import Imputer

    return Imputer.load(model_dir)
