"""The Python examples of a page run in order, in a folder with the files that they name."""

import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from matplotlib import pyplot

from dts_stream import plant
from dts_stream.model import training

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page, model_dir, tmp_path, monkeypatch):
    times = pd.date_range("2026-01-01", periods=600, freq="10min", name="time")
    export = pd.DataFrame(plant.simulate(600), times, list(plant.CHANNELS))
    export.iloc[300:312, 0] = None
    export.to_csv(tmp_path / "export.csv")
    shutil.copytree(model_dir, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=2))

    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    assert examples
    names = {"__name__": "__main__"}
    for example in examples:
        exec(compile(example, page, "exec"), names)
    pyplot.close("all")
