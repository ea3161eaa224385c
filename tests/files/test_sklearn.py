import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from dts_stream import DtsError, plant
from dts_stream.model import training
from dts_stream.sklearn import GapFiller

TIMES = pd.date_range("2026-01-01", periods=200, freq="10min", name="time")
WHOLE = pd.DataFrame(plant.simulate(200, 1), TIMES, list(plant.CHANNELS))
GAPPY = WHOLE.mask((np.arange(200)[:, None] + np.arange(4)) % 9 == 5)


@pytest.mark.parametrize("shape", [pd.DataFrame, pd.DataFrame.to_numpy, pl.from_pandas])
def test_it_trains_fills_and_pickles_in_a_pipeline(shape, monkeypatch):
    monkeypatch.setattr(training, "train", partial(training.train, max_steps=2))
    given, target = shape(GAPPY), WHOLE["power"]
    pipeline = clone(make_pipeline(GapFiller(options={"max_gap": 9}), Ridge())).fit(given, target)
    assert pipeline.score(given, target) > 0.8
    filled = pickle.loads(pickle.dumps(pipeline))[0].transform(given)
    assert type(filled) is type(given)
    np.testing.assert_array_equal(np.where(GAPPY.isna(), np.nan, np.asarray(filled)), GAPPY)


def test_rows_keep_their_order_and_other_columns(model_dir):
    fleet = pd.concat({"a": GAPPY, "b": GAPPY * 2}, names=["series"]).reset_index()
    given = fleet.assign(note="x").sample(frac=0.9, random_state=0)
    filler = GapFiller(model_dir).fit(given)
    filled = filler.transform(given)
    pd.testing.assert_frame_equal(filled.where(given.notna()), given, check_exact=True)
    assert filled.notna().all(axis=None)
    assert list(filler.get_feature_names_out()) == list(given)


def test_a_loaded_model_fills_an_array(model_dir):
    assert not np.isnan(GapFiller(model_dir).fit_transform(GAPPY.to_numpy())).any()


def test_misuse_is_named(model_dir):
    with pytest.raises(NotFittedError):
        GapFiller(model_dir).transform(GAPPY)
    with pytest.raises(DtsError, match="share a step"):
        GapFiller(model_dir).fit_transform(pd.concat([WHOLE, WHOLE[:3] + 1]))
