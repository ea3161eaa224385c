"""A table's rows as readings: each has a time, a series and values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import NAMELESS, quoted
from dts_stream.formats.files.channels import Measurements, read_columns
from dts_stream.formats.files.dates import milliseconds, written_offsets
from dts_stream.formats.files.frames import OUTPUT_SUFFIXES, drop_remarks, flatten, index_names
from dts_stream.formats.files.keys import codes
from dts_stream.formats.files.options import ReadOptions
from dts_stream.formats.files.settings import renamed, with_settings
from dts_stream.formats.files.times import find_time, parse_time
from dts_stream.formats.files.totals import find_totals

_GAPS = {
    "sentinel": "cells marked missing",
    "range": "cells outside input.valid taken as gaps",
    "quality": "cells of bad quality taken as gaps",
    "not_a_number": "cells that are not numbers taken as gaps",
    "inexact_integer": "integers too long to keep exactly taken as gaps",
}


class Source(NamedTuple):
    """What was read of the table, by its `named_columns`."""

    rows: pd.Index  # positions; `Grid.landed` follows these
    columns: list[str]
    narrow: bool


@dataclass(frozen=True)
class TableReadings:
    times: pd.Series  # (row,) as written
    offset_ms: np.ndarray | None  # (row,) their UTC offsets, if those differ
    series: np.ndarray  # (row,) an index into labels
    sensor: np.ndarray  # (row,) the series or, in a narrow table, its channel: what keeps a clock
    measured: Measurements
    time_name: str
    labels: pd.DataFrame  # the key columns, with one row for each series
    source: Source
    notes: list[str]


def read_rows(
    frame: pd.DataFrame, options: ReadOptions, wanted: Sequence[str], settings: InputConfig
) -> TableReadings:
    """`wanted` are the channels, if they are known."""
    if isinstance(frame.index, pd.DatetimeIndex) and not options.time:
        options = replace(options, time=index_names(frame))
    frame = flatten(frame)
    options, for_messages = with_settings(frame, options, settings)
    time_names = find_time(frame, options)
    frame, remarks = drop_remarks(frame, time_names[0])
    times = parse_time(frame, time_names, options, settings)
    if timeless := len(frame) - len(times):
        frame = frame.loc[times.index]
    offset_ms = written_offsets(frame[time_names[-1]])
    frame = renamed(frame.drop(columns=time_names), settings)

    roles, measured, unused = read_columns(frame, milliseconds(times), options, wanted, settings)
    series, channel = codes(frame, roles.keys), measured.channel
    labels = frame[roles.keys].iloc[np.unique(series, return_index=True)[1]].reset_index(drop=True)
    sensor = series if channel is None else series * len(measured.names) + channel
    beside = frame[[name for name in frame if name in unused]]
    totals = find_totals(beside, times, sensor, measured.values, options)
    if totals.any():
        kept = ~totals
        times, series, sensor = times[kept], series[kept], sensor[kept]
        measured, offset_ms = measured.rows(kept), None if offset_ms is None else offset_ms[kept]

    notes = {
        f"time built from {quoted(time_names)}": len(time_names) > 1,
        f"one row a reading, named by {roles.tag!r}": roles.tag,
        f"left out {quoted(unused)}": unused,
        f"no column for {', '.join(for_messages)}, so that applies to messages only": for_messages,
        f"{remarks:,} rows of remarks skipped": remarks,
        f"{totals.sum():,} rows that total others skipped": totals.any(),
        f"{timeless:,} rows with an impossible time skipped": timeless,
        **{f"{measured.gaps[why]:,} {words}": measured.gaps[why] for why, words in _GAPS.items()},
    }
    nameless = len(time_names) > 2 or re.fullmatch(NAMELESS, time_names[0])
    time_name = "time" if nameless and "time" not in measured.names else time_names[0]
    _refuse_clash([time_name, *roles.keys], measured.names)
    source = Source(times.index, [*time_names, *roles.read], roles.tag is not None)
    return TableReadings(
        times, offset_ms, series, sensor, measured, time_name, labels, source, applying(notes)
    )


def applying(notes: Mapping[str, object]) -> list[str]:
    return [note for note, applies in notes.items() if applies]


def _refuse_clash(labels: list[str], channels: Sequence[str]) -> None:
    names = pd.Index(labels + [c + suffix for c in channels for suffix in ("", *OUTPUT_SUFFIXES)])
    if names.has_duplicates:
        raise DtsError(
            f"the output would have two columns {names[names.duplicated()][0]!r}; rename one"
        )
