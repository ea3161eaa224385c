"""A scikit-learn transformer. Needs the extra: `pip install '.[sklearn]'` in the checkout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from dts_stream import api
from dts_stream.config.model import BUDGET_S
from dts_stream.formats.files.frames import flatten
from dts_stream.formats.files.interchange import from_pandas, is_table, to_pandas
from dts_stream.formats.files.times import has_time

# Rows with no times get a clock. At this step no daily cycle is found in it, and no night.
_NOMINAL_STEP = pd.Timedelta(seconds=1)


class GapFiller(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fills the gaps in the rows that it is given, and changes nothing else.

    `fit` trains as `dts_stream.train` does, unless `model` names a folder to load. `options` are
    the keywords of `Model.fill`. Rows with no time are taken as consecutive steps.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        budget: float = BUDGET_S,
        kinds: Mapping[str, str | Mapping[str, Any]] | None = None,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.budget = budget
        self.kinds = kinds
        self.seed = seed
        self.options = options

    def fit(self, X: Any, y: object = None) -> Self:
        validate_data(self, X, skip_check_array=True)
        if self.model is not None:
            self.model_ = api.load(self.model)
            return self
        reading = {k: v for k, v in (self.options or {}).items() if k not in api.WINDOW_KEYWORDS}
        frame = self._timed(self._frame(X), _NOMINAL_STEP)
        self.model_ = api.train(
            frame, budget=self.budget, kinds=self.kinds, seed=self.seed, **reading
        )
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self, "model_")
        validate_data(self, X, skip_check_array=True, reset=False)
        frame = self._frame(X)
        filled = self.model_.fill_cells(
            self._timed(frame, self.model_.step or _NOMINAL_STEP), **self.options or {}
        )
        return from_pandas(filled.set_axis(frame.index), X) if is_table(X) else filled.to_numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _frame(self, X: Any) -> pd.DataFrame:
        if is_table(X):
            return to_pandas(X)
        values = validate_data(self, X, reset=False, dtype=np.float64, ensure_all_finite=False)
        # A loaded model names the columns. Before training, they get scikit-learn's names.
        known = self.model is not None and self.model_.channels
        names = self.model_.channels if known else self.get_feature_names_out()
        return pd.DataFrame(values, columns=list(names))

    def _timed(self, frame: pd.DataFrame, step: pd.Timedelta) -> pd.DataFrame:
        if "time" in (self.options or {}) or has_time(flatten(frame)):
            return frame
        return frame.set_axis(pd.date_range("2000", periods=len(frame), freq=step))
