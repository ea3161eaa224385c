"""The demo: cut gaps into a table, stream it through `FillGaps`, and set fills beside the truth."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import apache_beam as beam
import msgspec
import numpy as np
import pandas as pd

from dts_stream import plant
from dts_stream.backtest.baselines import simple_fills
from dts_stream.backtest.patterns import mixed
from dts_stream.beam.fill_gaps import FillGaps
from dts_stream.beam.launch import Launch
from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats.files.dataset import Dataset, read_frame
from dts_stream.formats.files.grid import Grid
from dts_stream.formats.files.options import ReadOptions
from dts_stream.model.kinds import nearest_turn

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

HIDDEN_SHARE = 0.15
MOST_ROWS, MOST_VALUES = 5000, 40_000  # streamed, so that a large file takes no longer
SHOWN_STEPS, SITE_ROWS = 16, 1800
# Under names that no channel has, and with any date that a file may hold.
_INPUT = {"series": "\0series", "time": "\0time", "time_unit": "ms"}
_INPUT_DATES = {"time_floor": "0001-01-01", "max_ahead_s": 1e9}


def simulated_site() -> list[Dataset]:
    """Devices that differ in their steps and their channels."""
    site = []
    for name, (step_ms, channels, simulate) in plant.DEVICES.items():
        times = plant.FIRST_STEP * plant.STEP_MS + np.arange(SITE_ROWS) * step_ms
        index = pd.to_datetime(times, unit="ms").rename("time")
        frame = pd.DataFrame(simulate(SITE_ROWS), index, list(channels))
        site.append(read_frame(frame, ReadOptions(), name=f"{name}-1"))
    return site


@dataclass(frozen=True)
class Outcome:
    messages: int
    cells: pd.DataFrame  # a row for each value of each window, with its `truth` and `linear` fill
    turns: dict[str, float]

    def as_text(self) -> str:
        cells = self.cells
        measured = cells[cells["flag"] == "measured"]
        tested = cells[cells["lo"].notna() & cells["truth"].notna() & cells["linear"].notna()]
        if tested.empty:
            raise DtsError("the later rows have too few measurements in a row to cut gaps into")
        return "\n\n".join(
            [
                f"{self.messages:,} messages went in, and {cells['id'].nunique():,} windows came "
                f"out. Of {len(measured):,} measured values, "
                f"{(measured['value'] != measured['truth']).sum()} changed.",
                *_examples(cells, tested),
                _errors(tested, self.turns),
            ]
        )


def stream(site: Sequence[Dataset], model: "Imputer | None", device: str | None) -> Outcome:
    """With no model, the pipeline discovers each device for itself."""
    rng, messages = np.random.default_rng(0), []
    cut: dict[str, tuple[Dataset, Grid, Grid]] = {}
    for data in site:
        most = min(MOST_ROWS, MOST_VALUES // len(data.channels))
        truth = data.grid.rows(np.arange(len(data.grid.step))[:most])
        hidden = mixed(rng, truth.values.shape, HIDDEN_SHARE)
        gappy = replace(truth, values=np.where(hidden, np.nan, truth.values))
        cut |= dict.fromkeys(gappy.keys, (data, truth, gappy))
        messages += [
            {_INPUT["series"]: gappy.keys[series], _INPUT["time"]: step * gappy.step_ms}
            | dict(zip(data.channels, values, strict=True))
            for series, step, values in zip(gappy.series, gappy.step, gappy.values, strict=True)
            if not np.isnan(values).all()
        ]
    config = load_config(
        model={"device": device},
        fleet={"learn": False},  # so that the figures are the same each time
        input=_INPUT | _INPUT_DATES,
        metrics={"port": 0},
    )
    with tempfile.TemporaryDirectory() as scratch:
        if model:
            model.save(Path(scratch, "model"))
        with Launch("direct", endless=False).pipeline() as pipeline:
            (
                pipeline
                | beam.Create(messages)
                | FillGaps(Path(scratch, "model") if model else None, config)
                | beam.Map(lambda window: msgspec.json.encode(window))
                | beam.io.WriteToText(f"{scratch}/windows", shard_name_template="")
            )
        windows = msgspec.json.Decoder().decode_lines(Path(scratch, "windows").read_bytes())
    windows.sort(key=lambda window: (window["id"], window["revision"]))
    latest = {window["id"]: window for window in windows}.values()
    cells = pd.concat(_cells(window, *cut[window["series"]]) for window in latest)
    if model:
        return Outcome(len(messages), cells, {c.name: c.turn for c in model.info.columns})
    return Outcome(
        len(messages), cells.assign(channel=cells["series"] + " " + cells["channel"]), {}
    )


def _cells(window: dict[str, Any], data: Dataset, truth: Grid, gappy: Grid) -> pd.DataFrame:
    by_channel = [window["channels"][name] for name in data.channels]
    fields = {
        f: np.array([channel[f] for channel in by_channel], float) for f in ("values", "lo", "hi")
    }
    length = fields["values"].shape[1]
    series = np.array([truth.keys.index(window["series"])])
    start = np.array([pd.Timestamp(window["start"]).value // 10**6 // truth.step_ms])
    times = data.times(series.repeat(length), start + np.arange(length))
    return pd.DataFrame(
        {
            "id": window["id"],
            "series": window["series"],
            "channel": np.repeat(data.channels, length),
            "time": np.tile(times.tz_localize(None), len(data.channels)),
            "flag": np.ravel([channel["flags"] for channel in by_channel]),
            "value": fields["values"].ravel(),
            "lo": fields["lo"].ravel(),
            "hi": fields["hi"].ravel(),
            "truth": truth.take(series, start, length)[0].T.ravel(),
            "linear": simple_fills(gappy, series, start, length)["linear"][0].T.ravel(),
        }
    )


def _examples(cells: pd.DataFrame, tested: pd.DataFrame) -> list[str]:
    """Two stretches that are about half gaps. They are not chosen by how well they were filled."""
    counts = tested.groupby(["id", "channel"], sort=False).size().rename("gaps").reset_index()
    counts = counts.iloc[(counts["gaps"] - SHOWN_STEPS // 2).abs().argsort(kind="stable")]
    tables = []
    for name, channel, _ in counts.drop_duplicates("channel").head(2).itertuples(index=False):
        rows = cells[(cells["id"] == name) & (cells["channel"] == channel)]
        gaps = np.convolve(rows["lo"].notna(), np.ones(SHOWN_STEPS), "valid")
        first = np.flatnonzero(gaps == gaps.max())
        rows = rows.iloc[first[len(first) // 2] :][:SHOWN_STEPS].set_index("time")
        rows.loc[rows["lo"].isna(), ["truth", "linear"]] = np.nan
        shown = rows[["flag", "value", "lo", "hi", "truth", "linear"]].rename_axis(None)
        table = shown.to_string(na_rep="", float_format="{:.5g}".format)
        tables.append(f"{channel!r} in the window {name!r}\n{table}")
    return tables


def _errors(tested: pd.DataFrame, turns: dict[str, float]) -> str:
    turn = tested["channel"].map(turns).astype(float)
    truth, by_line = (nearest_turn(tested["truth"], tested[by], turn) for by in ("value", "linear"))
    each = pd.DataFrame(
        {
            "dts-stream": (tested["value"] - truth).abs(),
            "linear": (tested["linear"] - by_line).abs(),
            "in 90% band": truth.between(tested["lo"], tested["hi"]),
        }
    )
    table = each.groupby(tested["channel"].map(repr).to_numpy(), sort=False).mean()
    table.insert(2, "vs linear", table["dts-stream"] / table["linear"].where(table["linear"] > 0))
    formats = ["{:.4g}".format, "{:.4g}".format, "{:.2f}".format, "{:.0%}".format]
    return (
        f"Mean absolute error on the {len(tested):,} values that were cut out, beside linear "
        f"interpolation's\n{table.to_string(formatters=formats, na_rep='')}"
    )
