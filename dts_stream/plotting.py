"""Pictures of a fill."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import quoted

INK, BLUE, ORANGE, GREY = "#22303c", "#1668c1", "#d9640a", "#9aa5b1"


def plot(
    filled: pd.DataFrame,
    channels: str | Sequence[str] | None = None,
    truth: pd.DataFrame | None = None,
) -> Figure:
    """Draw one series from `fill` or `forecast`: measurements, estimates and their intervals.

    `truth` holds values that were hidden before filling, at the same times.
    """
    from matplotlib import pyplot

    filled = _by_time(filled)
    offered = [name for name in filled if f"{name}__lo" in filled]
    names = [channels] if isinstance(channels, str) else list(channels or offered)
    if not names or set(names) - set(offered):
        raise DtsError(f"cannot plot {quoted(names)}: the filled channels are {quoted(offered)}")
    known = pd.DataFrame() if truth is None else _by_time(truth).reindex(filled.index)
    size = 10, 0.6 + 1.9 * len(names)
    figure = pyplot.figure(figsize=size, layout="constrained")
    for axes, name in zip(
        figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], names, strict=True
    ):
        bands = (filled[name + part].to_numpy(float) for part in ("", "__lo", "__hi"))
        hidden = known[name].to_numpy(float) if name in known else None
        draw_fill(axes, filled.index, *bands, truth=hidden)
        axes.set_title(name, loc="left", fontsize=10, fontweight="bold", parse_math=False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    return figure


def draw_fill(
    axes: Axes,
    times: pd.Index,
    value: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    *,
    truth: np.ndarray | None,
) -> None:
    at, estimated = clock(axes, times), ~np.isnan(lo)
    # An estimate joins the measurements on either side of it.
    joined = estimated | np.r_[estimated[1:], False] | np.r_[False, estimated[:-1]]
    low, high = (np.where(estimated, edge, value) for edge in (lo, hi))
    axes.plot(at, np.where(estimated, np.nan, value), color=INK, lw=1, label="measured")
    axes.plot(at, np.where(joined, value, np.nan), color=BLUE, lw=1.5, label="filled", zorder=3)
    axes.fill_between(at, low, high, joined, color=BLUE, alpha=0.2, lw=0, label="90% interval")
    if truth is not None:
        hidden = np.where(estimated, truth, np.nan)
        axes.plot(at, hidden, ".", color=ORANGE, ms=3.5, label="hidden truth", zorder=4)


def clock(axes: Axes, times: pd.Index) -> Any:
    """Set the axes up for these times, as their own zone's clock shows them."""
    at = pd.DatetimeIndex(times).tz_localize(None).to_numpy()
    axes.xaxis.update_units(at)
    axes.xaxis.set_major_formatter(
        ConciseDateFormatter(axes.xaxis.get_major_locator(), show_offset=False)
    )
    axes.margins(x=0)
    tidy(axes)
    return at


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=9)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color=GREY, alpha=0.25, lw=0.6)


def _by_time(table: pd.DataFrame) -> pd.DataFrame:
    table = pd.DataFrame(table).reset_index()
    times = [name for name in table if table[name].dtype.kind == "M"]
    if not times or not table[times[0]].is_unique:
        raise DtsError("a plot needs one series with its times; select the rows of one key")
    return table.set_index(times[0]).rename(columns=str)
