"""The kind of each channel that is no plain gauge, judged by its values."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from dts_stream.config.channels import ChannelConfig
from dts_stream.formats.files.grid import Grid
from dts_stream.model.counters import find_schedule

_ANGLE = re.compile(r"(?i)(?<![a-z])wd(?![a-z])|dir(?![a-z])|direction|azimut|heading|bearing")
_HEAD_ROWS = 2000  # enough to rule most gauges out, with no pass over a large table
# Over fewer readings than these, many a gauge takes two values, or only rises.
_FEWEST_OF_A_STATE, _FEWEST_OF_A_COUNTER, _FEWEST_RISES = 12, 32, 4
_RISES_A_RESET = 50  # rain also falls to zero, but about as often as it rises


def infer_kinds(channels: Sequence[str], grid: Grid) -> dict[str, ChannelConfig]:
    kinds = {}
    for name, column in zip(channels, grid.values.T, strict=True):
        head = column[:_HEAD_ROWS], grid.series[:_HEAD_ROWS]
        if _ANGLE.search(name) and _passes_north(column):
            kinds[name] = ChannelConfig("angle")
        elif len(_levels(head[0])) <= 2 and _is_state(column):
            kinds[name] = ChannelConfig("state")
        elif _moves(*head)[1] == 0 and _is_counter(column, grid):
            kinds[name] = ChannelConfig("counter")
    return kinds


def common_kinds(
    tables: Sequence[tuple[Sequence[str], Grid, Mapping[str, ChannelConfig]]],
) -> dict[str, ChannelConfig]:
    """Of the kinds inferred from several tables' channels, those that no table's values belie."""
    kinds = {name: kind for _, _, inferred in tables for name, kind in inferred.items()}
    for channels, grid, inferred in tables:
        for name, column in zip(channels, grid.values.T, strict=True):
            kind = kinds[name].kind if name in kinds and kinds[name] != inferred.get(name) else None
            if (kind == "state" and len(_levels(column)) > 2) or (
                kind == "counter" and _moves(column, grid.series)[1]
            ):
                del kinds[name]
    return kinds


def _levels(column: np.ndarray) -> np.ndarray:
    return np.unique(column[~np.isnan(column)])


def _passes_north(column: np.ndarray) -> bool:
    degrees = column[~np.isnan(column)]
    return bool(
        (np.abs(np.diff(degrees)) > 300).any() and 0 <= degrees.min() <= degrees.max() <= 360
    )


def _is_state(column: np.ndarray) -> bool:
    return len(_levels(column)) == 2 and np.sum(~np.isnan(column)) >= _FEWEST_OF_A_STATE


def _is_counter(column: np.ndarray, grid: Grid) -> bool:
    rises, falls, resets = _moves(column, grid.series)
    if (
        not falls
        and rises >= _FEWEST_RISES * resets
        and find_schedule(column, grid.step, grid.series, grid.step_ms)
    ):
        resets = 0
    enough = np.sum(~np.isnan(column)) >= _FEWEST_OF_A_COUNTER and not (column < 0).any()
    return bool(enough and not falls and rises >= max(_FEWEST_RISES, _RISES_A_RESET * resets))


def _moves(column: np.ndarray, series: np.ndarray) -> tuple[int, int, int]:
    """How often it rises; falls by less than half; and falls by more, as at a counter's reset."""
    rows = ~np.isnan(column)
    same = np.diff(series[rows]) == 0
    before, after = column[rows][:-1][same], column[rows][1:][same]
    falls = after < before
    resets = int(np.sum(falls & (after <= before / 2)))
    return int(np.sum(after > before)), int(falls.sum()) - resets, resets
