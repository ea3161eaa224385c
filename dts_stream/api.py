"""The Python interface: load or train a model, then DataFrames in and out."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from dts_stream.config import load_config
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files import results
from dts_stream.formats.files.cells import quoted
from dts_stream.formats.files.dataset import Dataset, read_file, read_frame
from dts_stream.formats.files.frames import shaped_like
from dts_stream.formats.files.options import ReadOptions
from dts_stream.formats.files.step import format_step
from dts_stream.formats.files.writing import check_target, write_table

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

Frame: TypeAlias = pd.DataFrame | pd.Series
_WINDOWS, _INFERRED = WindowConfig(), ReadOptions()


@dataclass(frozen=True)
class Model:
    """A trained model. Its methods take the options of the file commands as keywords: `time`,
    `key`, `step`, `timezone`, `missing` and so on, and `max_gap`, `window` and `lookahead`.
    """

    imputer: "Imputer"

    @classmethod
    def load(cls, path: str | Path, device: str | None = None) -> "Model":
        """Load a model folder: on CUDA if there is one, unless `device` says otherwise."""
        from dts_stream.model.imputer import Imputer

        return cls(Imputer.load(str(path), device=device))

    def save(self, path: str | Path) -> None:
        self.imputer.save(path)

    @property
    def channels(self) -> tuple[str, ...]:
        return self.imputer.info.channels

    @property
    def step(self) -> pd.Timedelta:
        return pd.Timedelta(milliseconds=self.imputer.info.step_ms)

    def __repr__(self) -> str:
        info = self.imputer.info
        return f"<Model {info.id}: {quoted(info.channels)}, every {format_step(info.step_ms)}>"

    def fill(self, frame: Frame, *, parts: bool = False, **options: Any) -> pd.DataFrame:
        """A row for each step, with `c`, `c__flag`, `c__lo` and `c__hi` for each channel `c`.

        `parts` adds `c__trend`, `c__season` and `c__residual`.
        """
        data, windows = self._read(frame, options)
        return _like(frame, data, results.fill_tables(self.imputer, data, windows, parts))

    def forecast(self, frame: Frame, horizon: int, **options: Any) -> pd.DataFrame:
        """The `horizon` steps after each series' last row, with `c`, `c__lo` and `c__hi`."""
        data, windows = self._read(frame, options)
        return _like(frame, data, results.forecast_tables(self.imputer, data, horizon, windows))

    def paths(
        self, frame: Frame, start: Any, steps: int, count: int = 20, **options: Any
    ) -> pd.DataFrame:
        """`count` joint draws of the `steps` steps from the time `start`, numbered in `path`.

        A draw keeps each measurement and runs plausibly through the gaps, so a sum or a peak
        over each one shows how uncertain that sum or peak is.
        """
        data, windows = self._read(frame, options)
        drawn = results.path_tables(self.imputer, data, data.steps(start), steps, count, windows)
        return _like(frame, data, drawn)

    def generate(self, count: int, seed: int = 0) -> pd.DataFrame:
        """`count` synthetic windows, as the columns `window`, `step` and the channels."""
        if count < 1:
            raise DtsError(f"count is {count}, but must be 1 or more")
        windows = self.imputer.generate(count, seed)
        index = pd.MultiIndex.from_product(map(range, windows.shape[:2]), names=["window", "step"])
        values = windows.reshape(len(index), -1)
        return pd.DataFrame(values, index, list(self.channels)).reset_index(allow_duplicates=True)

    def fill_file(
        self,
        source: str | Path,
        out: str | Path,
        reading: ReadOptions = _INFERRED,
        windows: WindowConfig = _WINDOWS,
    ) -> None:
        """What `dts-stream fill` does: the output is written in chunks and never held whole."""
        check_target(Path(out), Path(source))
        data = read_file(source, reading, self.imputer.info)
        log.info("%s: %s", source, data.summary)
        write_table(Path(out), results.fill_tables(self.imputer, data, windows))

    def _read(self, frame: Frame, options: dict[str, Any]) -> tuple[Dataset, WindowConfig]:
        windows = {key: options.pop(key, None) for key in ("window", "lookahead", "max_gap")}
        data = read_frame(pd.DataFrame(frame), ReadOptions(**options), self.imputer.info)
        _tell(data)
        return data, load_config(windows=windows).windows


load = Model.load


def train(
    history: Frame | Sequence[Frame],
    *,
    budget: float = 60.0,
    kinds: Mapping[str, str | Mapping[str, Any]] | None = None,
    preset: str = "default",
    seed: int = 0,
    **options: Any,
) -> Model:
    """Learn from one DataFrame or several, gaps and all, in at most `budget` seconds.

    `kinds` declares channels: `{"wind": "angle", "rain": {"min": 0}}`.
    """
    frames = [history] if isinstance(history, Frame) else list(history)
    if not frames or not all(isinstance(frame, Frame) for frame in frames):
        raise DtsError("the history must be a DataFrame, or a list of them")
    reading, datasets = ReadOptions(**options), []
    for frame in frames:
        datasets.append(read_frame(pd.DataFrame(frame), reading))
        _tell(datasets[-1])
    declared = {n: {"kind": k} if isinstance(k, str) else k for n, k in (kinds or {}).items()}
    channels = load_config(channels=declared).channels
    return Model(train_on(datasets, channels, budget_s=budget, preset=preset, seed=seed))


def train_on(
    history: Sequence[Dataset], kinds: Mapping[str, ChannelConfig], **settings: Any
) -> "Imputer":
    """Train on every channel that any of the datasets has measured."""
    from dts_stream.model import training

    steps = [format_step(ms) for ms in sorted({data.grid.step_ms for data in history})]
    if len(steps) != 1:
        raise DtsError(f"the history needs one step, but has {quoted(steps)}; choose with --step")
    channels = list(dict.fromkeys(name for data in history for name in data.channels))
    if unknown := [name for name in kinds if name not in channels]:
        raise DtsError(f"{quoted(unknown)} is declared, but the channels are {quoted(channels)}")
    kinds = {name: ChannelConfig("angle") for data in history for name in data.angles} | dict(kinds)
    stretches = []
    for data in history:
        grid = data.grid
        if list(data.channels) != channels:
            values = pd.DataFrame(grid.values, columns=list(data.channels)).reindex(
                columns=channels
            )
            grid = replace(grid, values=values.to_numpy(np.float64))
        stretches += grid.stretches()
    return training.train(stretches, channels, history[0].grid.step_ms, kinds=kinds, **settings)


def _tell(data: Dataset) -> None:
    """Log what was inferred; loudly if readings had to share a step."""
    log.log(logging.WARNING if data.grid.shared else logging.INFO, "%s", data.summary)


def _like(source: Frame, data: Dataset, tables: Iterable[pa.Table]) -> pd.DataFrame:
    result = pa.concat_tables(tables).to_pandas()
    return shaped_like(pd.DataFrame(source), result, [data.time_name, *data.labels])
