"""The five public sensor records that accuracy is measured on, and the gaps cut in them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from dts_stream.config.channels import ChannelConfig
from dts_stream.formats.files.dataset import read_file
from dts_stream.formats.files.options import ReadOptions
from dts_stream.model.kinds import straighten

HORIZON = 12
_TRAINED, _TESTED_FROM, _MOST_TESTED = 0.6, 0.8, 3456
_ORIGINS, _BEFORE_ORIGIN = 64, 512

# By the start of its publisher's file name: how each record is read, and how many rows are used.
# Any other table is read whole.
PUBLISHED: dict[str, tuple[ReadOptions, int]] = {
    "ETTh1": (ReadOptions(), 17_420),
    "PRSA_Data": (
        ReadOptions(
            channel=(
                *("PM2.5", "PM10", "SO2", "NO2", "CO", "O3"),
                *("TEMP", "PRES", "DEWP", "RAIN", "WSPM"),
            )
        ),
        35_064,
    ),
    "datat": (ReadOptions(channel=("Temperature", "Humidity", "Light", "CO2")), 9752),
    "mpi_roof": (
        ReadOptions(
            missing=("-9999",),
            channel=(
                *("p (mbar)", "T (degC)", "rh (%)", "wv (m/s)", "max. wv (m/s)", "rain (mm)"),
                *("SWDR (W/m²)", "PAR (µmol/m²/s)", "Tlog (degC)", "CO2 (ppm)"),
            ),
        ),
        19_132,
    ),
    "Condat": (
        ReadOptions(
            channel=(
                "Solar_Flow_rate (FT110.1)",
                "T_in_SF (TT140.6)",
                "T_out_SF (TT140.2)",
                "T_out_SF_West (TT140.7)",
                "Sol1_Pri_ExhOut (TT140.1)",
                "Sol1_Sek_ExhIn (TT240.2)",
                "Sol1_Sek_ExhOut (TT240.1",
                "Process_Flow_rate (FT210.1)",
                "T_outdoor_1 (TT140.4)",
                "Solar_GTI_irradiation_1 (SS175.2)",
            )
        ),
        44_640,
    ),
}


def read(path: Path) -> pd.DataFrame:
    """A row for each step. Of a published file that is longer than the record, its last rows."""
    known = (how for name, how in PUBLISHED.items() if path.name.startswith(name))
    options, rows = next(known, (ReadOptions(), 0))
    data = read_file(path, options)
    grid = data.grid
    # Unwrapped, so that 359 degrees is near 1 for the line and in the scores too.
    angles = [data.kinds.get(name, ChannelConfig()) for name in data.channels]
    angles = [kind if kind.kind == "angle" else ChannelConfig() for kind in angles]
    values = straighten(grid.values[None], angles)[0]
    frame = pd.DataFrame(values, pd.to_datetime(grid.time_ms, unit="ms"), list(data.channels))
    return frame.asfreq(pd.Timedelta(milliseconds=grid.step_ms)).rename_axis("time")[-rows:]


@dataclass(frozen=True)
class Trial:
    """The history ends well before the tested rows, so that the data has had time to drift."""

    history: pd.DataFrame
    tested: pd.DataFrame
    hidden: dict[str, np.ndarray]  # for each pattern, True where a value is withheld
    pasts: pd.DataFrame  # what each forecast knows, as the series `origin`
    futures: np.ndarray  # (origin * HORIZON, channel)

    @classmethod
    def of(cls, frame: pd.DataFrame, seed: int) -> "Trial":
        rng, first = np.random.default_rng(seed), int(_TESTED_FROM * len(frame))
        tested = frame[first : first + _MOST_TESTED]
        rows, channels = tested.shape
        hidden = {
            "10% scattered": rng.random(tested.shape) < 0.1,
            "50% scattered": rng.random(tested.shape) < 0.5,
            "outages": _runs(rng, rows, channels, 6, 24),
            "blackouts": _runs(rng, rows, 1, 3, 12).repeat(channels, axis=1),
        }
        alive = np.flatnonzero(tested[:-HORIZON].notna().any(axis=1))
        origins = first + 1 + np.sort(rng.choice(alive, _ORIGINS, replace=False))
        pasts = {n: frame[max(row - _BEFORE_ORIGIN, 0) : row] for n, row in enumerate(origins)}
        futures = frame.to_numpy()[origins[:, None] + np.arange(HORIZON)].reshape(-1, channels)
        inner = (np.arange(rows) % (rows - 1) > 0)[:, None]  # the ends stay, so a line has two
        return cls(
            frame[: int(_TRAINED * len(frame))],
            tested,
            {pattern: mask & inner for pattern, mask in hidden.items()},
            pd.concat(pasts, names=["origin"]),
            futures,
        )


def _runs(rng: np.random.Generator, rows: int, columns: int, least: int, most: int) -> np.ndarray:
    """Runs of `least` to `most` steps, one to five times `most` apart: a sixth of the rows."""
    shape = columns, rows // most + 1
    pauses, runs = rng.integers(most, 5 * most, shape), rng.integers(least, most + 1, shape)
    lengths = np.stack([pauses, runs], axis=2).reshape(columns, -1)
    return np.column_stack([(np.arange(len(own)) % 2 == 1).repeat(own)[:rows] for own in lengths])
