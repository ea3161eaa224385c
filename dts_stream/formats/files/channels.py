"""A table's channels as measurements, by the rules that a stream has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import NAMELESS, is_text, quoted, spread
from dts_stream.formats.files.numbers import NumberReader
from dts_stream.formats.files.options import ReadOptions, listed, numbers_in
from dts_stream.formats.files.roles import Roles, find_roles
from dts_stream.formats.files.sentinels import refuse_sentinels
from dts_stream.formats.files.settings import quality_columns, unmet, with_missing
from dts_stream.formats.files.times import calendar_columns
from dts_stream.formats.values import ValueRules, is_bad_quality

MAX_CHANNELS = 1000


@dataclass(frozen=True)
class Measurements:
    names: tuple[str, ...]
    values: np.ndarray  # (row, channel), or (row, 1) for a narrow table
    channel: np.ndarray | None  # (row,) in a narrow table, an index into names
    other_tags: list[str]  # those of a narrow table that are not wanted
    gaps: Counter[str]  # cells that were dropped, by a stream's reasons
    unmet: dict[str, str]  # see settings.unmet

    def rows(self, wanted: np.ndarray) -> "Measurements":
        channel = None if self.channel is None else self.channel[wanted]
        return replace(self, values=self.values[wanted], channel=channel)


def read_columns(
    frame: pd.DataFrame,
    time_ms: np.ndarray,
    options: ReadOptions,
    wanted: Sequence[str],
    settings: InputConfig,
) -> tuple[Roles, Measurements, list[str]]:
    """The roles of the columns beside the time, the channels' values, and what is left out."""
    numbers, named = NumberReader(frame, options), [*wanted, *listed(options.key), options.tag]
    quality = quality_columns(frame, settings)
    aside = [name for name in {*calendar_columns(frame), *quality} if name not in named]
    numeric = [name for name in frame if name not in aside and numbers.is_numeric(name)]
    roles = find_roles(frame.drop(columns=aside), numeric, time_ms, options, wanted)
    unused = [name for name in frame if name not in (*roles.read, *quality)]
    unused = [n for n in unused if not re.fullmatch(NAMELESS, n) or len(spread(frame[n]))]
    for name in unused if not (wanted or roles.tag) else ():
        if is_text(frame[name]) and name not in aside:
            numbers.refuse_mixed_units(frame[name], name)
    read = _read_channels(frame, roles, numbers, wanted, options, settings)
    return roles, read, unused + read.other_tags


def _read_channels(
    frame: pd.DataFrame,
    roles: Roles,
    numbers: NumberReader,
    wanted: Sequence[str],
    options: ReadOptions,
    source: InputConfig,
) -> Measurements:
    tags = frame[roles.tag].astype("string").fillna("") if roles.tag else None
    present = list(frame if tags is None else tags.unique())
    names = tuple(wanted or (roles.values if tags is None else present))
    _check_names(names, present)
    channel = None if tags is None else pd.Index(names).get_indexer(tags)
    values, gaps = np.full((len(frame), len(roles.values)), np.nan), Counter[str]()
    rules, has_quality = with_missing(source, options), False
    for name, (column, rows) in zip(names, _places(len(names), channel), strict=True):
        cells = frame[roles.values[column]].iloc[rows]
        if source.quality and (path := source.quality_path(name)) in frame:
            cells, has_quality = _of_good_quality(cells, frame[path].iloc[rows], source, gaps), True
        own = numbers.read(cells, name, gaps)
        ValueRules(rules, [name]).apply(own[:, None], gaps)
        refuse_sentinels(name, own, numbers_in(options.keep))
        values[rows, column] = own
    if tags is None or channel is None:
        others = []
    else:
        others, channel = list(tags[channel < 0].unique()), channel.clip(0)
    return Measurements(
        names, values, channel, others, gaps, unmet(source, options, present, has_quality)
    )


def _check_names(names: tuple[str, ...], present: list[str]) -> None:
    if not names:
        raise DtsError("no column beside the time holds numbers")
    if len(names) > MAX_CHANNELS:
        raise DtsError(
            f"it has {len(names):,} channels, but the limit is {MAX_CHANNELS:,}; "
            "choose some with --channel, or name the column of series with --key"
        )
    if absent := [name for name in names if name not in present]:
        raise DtsError(
            f"it lacks the channels {quoted(absent)} and has {quoted(present)}; "
            "rename them, or train a model on this data"
        )


def _places(count: int, channel: np.ndarray | None) -> Iterator[tuple[int, slice | np.ndarray]]:
    """The column and the rows of each channel's cells."""
    if channel is None:
        return ((i, slice(None)) for i in range(count))
    rows = pd.Series(channel).groupby(channel).indices
    return ((0, rows[i]) for i in range(count))


def _of_good_quality(
    cells: pd.Series, codes: pd.Series, source: InputConfig, gaps: Counter[str]
) -> pd.Series:
    distinct = codes.dropna().unique().tolist()
    bad = codes.isin([code for code in distinct if code != "" and is_bad_quality(code, source)])
    gaps["quality"] += int(bad.sum())
    # Integers and booleans have to be able to hold a gap.
    return (cells.convert_dtypes() if cells.dtype.kind in "biu" else cells).mask(bad)
