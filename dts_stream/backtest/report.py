"""The report: one page that loads nothing. Users' names appear only as escaped text."""

import base64
import io
from collections.abc import Sequence

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dts_stream import plotting
from dts_stream.backtest.baselines import season_steps
from dts_stream.backtest.next_steps import CONFIG_FILE, NextSteps
from dts_stream.backtest.scores import LOSS, METHODS, WIN, Scores
from dts_stream.backtest.trial import Trial
from dts_stream.formats.files.dataset import Dataset
from dts_stream.formats.files.step import format_step
from dts_stream.model.estimate import PART_NAMES

_COLOURS = {
    "model": plotting.BLUE,
    "linear": plotting.INK,
    "last": plotting.GREY,
    "seasonal": plotting.ORANGE,
}
_SHOWN_STEPS = 300
_SHOWN_CHANNELS = 8


def render(
    name: str, data: Dataset, trial: Trial, scores: Scores, steps: NextSteps, trained_here: bool
) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("dts_stream.backtest", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["outcome"] = lambda ratio: (
        "win" if ratio < WIN else "loss" if ratio > LOSS else "draw"
    )
    # From the best channel to the worst, so that the pictures flatter no more than the figures.
    ranked = list(scores.by_channel["ratio"].sort_values().index)
    places = np.unique(np.linspace(0, len(ranked) - 1, _SHOWN_CHANNELS).round().astype(int))
    shown = [ranked[place] for place in places]
    times = data.times(trial.example.series, trial.example.step)[:_SHOWN_STEPS]
    return pages.get_template("report.html").render(
        name=name,
        data=data,
        step=format_step(data.grid.step_ms),
        season=format_step(season_steps(data.grid.step_ms) * data.grid.step_ms),
        scores=scores,
        methods=METHODS,
        trained_here=trained_here,
        example_key=data.grid.keys[trial.example.series[0]] if data.labels.size else None,
        example_start=times[0],
        fills={name: _fill_picture(trial, times, data.channels.index(name)) for name in shown},
        parts={name: _parts_picture(trial, times, data.channels.index(name)) for name in shown},
        gap_picture=_error_picture(scores.by_gap, list(METHODS), "gap length, in steps"),
        horizon_picture=_error_picture(
            scores.by_horizon, ["model", "last", "seasonal"], "steps ahead"
        ),
        steps=steps,
        config_file=CONFIG_FILE,
    )


def _fill_picture(trial: Trial, times: pd.Index, channel: int) -> str:
    figure, rows = Figure((10, 1.9), layout="constrained"), trial.example
    value, lo, hi, truth = (
        cells[: len(times), channel]
        for cells in (rows.value, rows.lo, rows.hi, trial.example_truth)
    )
    plotting.draw_fill(figure.subplots(), times, value, lo, hi, truth=truth)
    return _embedded(figure)


def _parts_picture(trial: Trial, times: pd.Index, channel: int) -> str:
    figure = Figure((10, 3.4), layout="constrained")
    parts = np.asarray(trial.example.parts)[: len(times), channel].T
    for axes, name, part in zip(figure.subplots(3, sharex=True), PART_NAMES, parts, strict=True):
        axes.plot(plotting.clock(axes, times), part, color=plotting.BLUE, lw=1)
        axes.set_ylabel(name)
    figure.align_ylabels()
    return _embedded(figure)


def _error_picture(table: pd.DataFrame, methods: Sequence[str], label: str) -> str:
    figure = Figure((10, 2.8), layout="constrained")
    axes = figure.subplots()
    for method in methods:
        width = 2.2 if method == "model" else 1.2
        axes.plot(
            list(table.index),
            table[method],
            ".-",
            color=_COLOURS[method],
            lw=width,
            label=METHODS[method],
        )
    plotting.tidy(axes)
    if table.index.dtype.kind == "i":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=label, ylabel="error, in standard deviations", ylim=(0, None))
    figure.legend(loc="outside right upper", frameon=False)
    return _embedded(figure)


def _embedded(figure: Figure) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
