"""Users keep their model folders. `released/` has some as earlier releases wrote them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dts_stream import plant
from dts_stream.errors import DtsError
from dts_stream.model import folder
from dts_stream.model.imputer import Imputer
from tests.model.support import fill, versus_line, with_gaps

RELEASED = Path(__file__).with_name("released")
TRUTH = plant.simulate(3000, 5)
# What 0.1.0 gave: each channel's error over the line's, and two rows of a generated window.
ERRORS = [0.2946, 0.2549, 0.3170, 0.6542]
GENERATED = [[39.3882, 4.7985, 11.3624, 45.1907], [39.3426, 4.7937, 11.4022, 45.2098]]


def test_a_default_model_of_format_1_fills_as_well_as_it_did():
    model = Imputer.load(RELEASED / "format-1")
    ratios, covered = versus_line(model, TRUTH)
    assert ratios.mean() < 1.01 * np.mean(ERRORS)
    assert 0.87 < covered < 0.95
    old = folder.read_info(RELEASED / "format-1")
    assert (model.info.columns, model.info.context) == (old.columns, old.context)


def test_a_paper_model_of_format_1_is_unchanged():
    windows = Imputer.load(RELEASED / "format-1-paper").generate(1, seed=0)
    np.testing.assert_allclose(windows[0, [0, 20]], GENERATED, atol=1e-3)


@pytest.mark.parametrize("name", ["format-1", "format-1-paper"])
def test_a_migrated_model_is_saved_in_the_present_format(name, tmp_path):
    model, gappy = Imputer.load(RELEASED / name), with_gaps(TRUTH[:300])
    model.save(tmp_path)
    assert folder.read_info(tmp_path).format == folder.FORMAT
    np.testing.assert_array_equal(fill(Imputer.load(tmp_path), gappy).hi, fill(model, gappy).hi)


def test_an_edited_folder_of_format_1_is_still_refused(tmp_path):
    info = shutil.copytree(RELEASED / "format-1", tmp_path / "copy") / folder.INFO
    info.write_text(info.read_text().replace("600000", "60000"))
    with pytest.raises(DtsError, match="edited"):
        Imputer.load(info.parent)
