"""The Python interface: load or train a model, then DataFrames in and out."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from dts_stream.config import Config, load_config
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.model import BUDGET_S
from dts_stream.config.windows import WindowConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files import results
from dts_stream.formats.files.cells import quoted
from dts_stream.formats.files.dataset import Dataset, read_file, read_frame
from dts_stream.formats.files.frames import shaped_like
from dts_stream.formats.files.interchange import from_pandas, is_table, to_pandas
from dts_stream.formats.files.kinds import common_kinds
from dts_stream.formats.files.matching import with_estimates, with_other_columns
from dts_stream.formats.files.options import ReadOptions
from dts_stream.formats.files.step import format_step
from dts_stream.formats.files.writing import check_target, write_table
from dts_stream.model.folder import BASE, ModelInfo

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

# A pandas DataFrame or Series, a Polars DataFrame or an Arrow table. A result is of the same kind.
Frame: TypeAlias = Any
Settings: TypeAlias = Config | str | Path | None
WINDOW_KEYWORDS = ("window", "lookahead", "max_gap")
_INFERRED = ReadOptions()


@dataclass(frozen=True)
class Model:
    """A model. Its methods take the options of the file commands as keywords: `time`,
    `key`, `step`, `timezone`, `missing` and so on; `max_gap`, `window` and `lookahead`; and
    `config`, a stream's settings or the path of their file.
    """

    imputer: "Imputer"

    @classmethod
    def load(cls, path: str | Path = BASE, device: str | None = None) -> "Model":
        """Load a model folder, or the pretrained model, which serves any channels at any step.

        It goes on CUDA if there is one, unless `device` says otherwise.
        """
        from dts_stream.model.imputer import Imputer

        return cls(Imputer.load(str(path), device=device))

    def save(self, path: str | Path) -> None:
        self.imputer.save(path)

    @property
    def channels(self) -> tuple[str, ...]:
        return self.imputer.info.channels

    @property
    def step(self) -> pd.Timedelta | None:
        """None for a pretrained model, which has no channels either."""
        return pd.Timedelta(milliseconds=self.imputer.info.step_ms) if self.channels else None

    def __repr__(self) -> str:
        info = self.imputer.info
        if not info.channels:
            return f"<Model {info.id}: pretrained, for any channels and step>"
        return f"<Model {info.id}: {quoted(info.channels)}, every {format_step(info.step_ms)}>"

    def fill(
        self, frame: Frame, *, parts: bool = False, keep_columns: bool = False, **options: Any
    ) -> Frame:
        """A row for each step, with `c`, `c__flag`, `c__lo`, `c__hi` and `c__suspect` for each `c`.

        `parts` adds `c__trend`, `c__season` and `c__residual`. `keep_columns` adds the columns that
        are not filled, which are empty at the steps that had no row.
        """
        imputer, source, data, windows = self._read(frame, options)
        result = _whole(results.fill_tables(imputer, data, windows, parts))
        if keep_columns:
            result = with_other_columns(source, data, result)
        return _like(frame, source, data, result)

    def fill_cells(self, frame: Frame, **options: Any) -> Frame:
        """A copy with the same rows and columns, and estimates in the channels' empty cells."""
        imputer, source, data, windows = self._read(frame, options)
        result = _whole(results.fill_tables(imputer, data, windows))
        return from_pandas(with_estimates(source, data, result), frame)

    def forecast(self, frame: Frame, horizon: int, **options: Any) -> Frame:
        """The `horizon` steps after each series' last row, with `c`, `c__lo` and `c__hi`."""
        imputer, source, data, windows = self._read(frame, options)
        ahead = results.forecast_tables(imputer, data, horizon, windows)
        return _like(frame, source, data, _whole(ahead))

    def paths(self, frame: Frame, start: Any, steps: int, count: int = 20, **options: Any) -> Frame:
        """`count` joint draws of the `steps` steps from the time `start`, numbered in `path`.

        A draw keeps each measurement and runs plausibly through the gaps, so a sum or a peak
        over each one shows how uncertain that sum or peak is.
        """
        imputer, source, data, windows = self._read(frame, options)
        drawn = results.path_tables(imputer, data, data.steps(start), steps, count, windows)
        return _like(frame, source, data, _whole(drawn))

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
        windows: WindowConfig | None = None,
        config: Settings = None,
    ) -> None:
        """What `dts-stream fill` does: the output is written in chunks and never held whole."""
        check_target(Path(out), Path(source))
        settings = _settings(config)
        info = schema(self.imputer.info, settings)
        data = read_file(source, reading, info, settings.input, declared=settings.channels)
        imputer = serving(self.imputer, data, settings)
        log.info("%s: %s", source, data.summary)
        write_table(Path(out), results.fill_tables(imputer, data, windows or settings.windows))

    def _read(
        self, frame: Frame, options: dict[str, Any]
    ) -> tuple["Imputer", pd.DataFrame, Dataset, WindowConfig]:
        source, config = to_pandas(frame), _settings(options.pop("config", None))
        given = {
            key: value for key in WINDOW_KEYWORDS if (value := options.pop(key, None)) is not None
        }
        if "max_gap" in given:
            given["max_gap"] = _lengths(given["max_gap"])
        windows = load_config(windows=msgspec.structs.asdict(config.windows) | given).windows
        info = schema(self.imputer.info, config)
        data = read_frame(
            source, ReadOptions(**options), info, settings=config.input, declared=config.channels
        )
        _tell(data)
        return serving(self.imputer, data, config), source, data, windows


load = Model.load


def train(
    history: Frame | Sequence[Frame],
    *,
    budget: float = BUDGET_S,
    kinds: Mapping[str, str | Mapping[str, Any]] | None = None,
    preset: str = "default",
    seed: int = 0,
    base: str | Path = BASE,
    device: str | None = None,
    config: Settings = None,
    **options: Any,
) -> Model:
    """Learn from one DataFrame or several, gaps and all, in at most `budget` seconds.

    With a budget of 0 the pretrained network, or that in the folder `base`, stays as it is, and
    only the closed-form fit is made.

    `kinds` declares channels: `{"wind": "angle", "rain": {"min": 0}}`.
    """
    frames = [history] if is_table(history) or not isinstance(history, Iterable) else list(history)
    if not frames or not all(map(is_table, frames)):
        raise DtsError("the history must be a DataFrame, or a list of them")
    reading, settings, datasets = ReadOptions(**options), _settings(config), []
    declared = {n: {"kind": k} if isinstance(k, str) else k for n, k in (kinds or {}).items()}
    channels = settings.channels | load_config(channels=declared).channels
    for frame in map(to_pandas, frames):
        data = read_frame(frame, reading, settings=settings.input, alone=False, declared=channels)
        datasets.append(data)
        _tell(data)
    given = {
        "preset": preset,
        "seed": seed,
        "base": base,
        "device": device or settings.model.device,
    }
    return Model(train_on(datasets, channels, budget_s=budget, **given))


def train_on(
    history: Sequence[Dataset], kinds: Mapping[str, ChannelConfig], **settings: Any
) -> "Imputer":
    """Train on every channel that any of the datasets has measured."""
    from dts_stream.model import training

    steps = [format_step(ms) for ms in sorted({data.grid.step_ms for data in history})]
    if len(steps) != 1:
        raise DtsError(f"the history needs one step, but has {quoted(steps)}; choose with --step")
    channels = list(dict.fromkeys(name for data in history for name in data.channels))
    _check_declared(kinds, channels)
    for name, fault in history[0].unmet.items():
        if all(name in data.unmet for data in history):
            raise DtsError(fault)
    kinds = common_kinds([(data.channels, data.grid, data.kinds) for data in history]) | dict(kinds)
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


def serving(imputer: "Imputer", data: Dataset, config: Config) -> "Imputer":
    """The model for this data: a trained one as it is, and a pretrained one given its channels."""
    if imputer.info.channels:
        return imputer
    _check_declared(config.channels, data.channels)
    return imputer.bound(data.channels, data.grid.step_ms, {**data.kinds, **config.channels})


def schema(info: ModelInfo, config: Config) -> ModelInfo | None:
    """What data must be read as, or None for a pretrained model.

    Settings for a channel that differ from those that the model was trained with are refused.
    """
    columns = {column.name: column for column in info.columns}
    if not columns:
        return None
    for name, channel in config.channels.items():
        if name not in columns:
            raise DtsError(
                f"channels.{name} is declared, but the model has {quoted(info.channels)}"
            )
        for key in ChannelConfig.__struct_fields__:
            if (given := getattr(channel, key)) != (kept := getattr(columns[name], key)):
                raise DtsError(
                    f"channels.{name}.{key} is {given}, but the model was trained with {kept}; "
                    "train again with this config, or remove the setting"
                )
    return info


def _check_declared(kinds: Mapping[str, ChannelConfig], channels: Sequence[str]) -> None:
    if unknown := [name for name in kinds if name not in channels]:
        raise DtsError(f"{quoted(unknown)} is declared, but the channels are {quoted([*channels])}")


def _lengths(max_gap: Any) -> Any:
    """As the config spells it."""
    if isinstance(max_gap, Mapping):
        return {name: _lengths(length) for name, length in max_gap.items()}
    return (
        f"{max_gap // timedelta(milliseconds=1)}ms" if isinstance(max_gap, timedelta) else max_gap
    )


def _settings(config: Settings) -> Config:
    return config if isinstance(config, Config) else load_config(config)


def _tell(data: Dataset) -> None:
    """Log what was inferred; loudly if readings had to share a step."""
    log.log(logging.WARNING if data.grid.shared else logging.INFO, "%s", data.summary)


def _whole(tables: Iterable[pa.Table]) -> pd.DataFrame:
    return pa.concat_tables(tables).to_pandas()


def _like(given: Frame, source: pd.DataFrame, data: Dataset, result: pd.DataFrame) -> Frame:
    return from_pandas(shaped_like(source, result, [data.time_name, *data.labels]), given)
