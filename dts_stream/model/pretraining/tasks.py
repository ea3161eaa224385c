"""Tasks to pretrain on: a prior fitted to some history, or to none, and later rows to fill."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from dts_stream.model.pretraining import synthetic
from dts_stream.model.pretraining.synthetic import log_uniform
from dts_stream.model.prior import statistics
from dts_stream.model.prior.statistics import Record, Statistics
from dts_stream.model.span import SPAN
from dts_stream.windows.gaps import straight_line

LATER = 1536  # rows to draw spans from
MIN_ROWS = 3 * SPAN
_LONGEST_HISTORY, _FITTED_ROWS = 6656, 4096  # with LATER, the first makes a quick FFT
# The share of real tasks. The rest keep the network from learning a small corpus by heart.
_REAL = 0.55
_STRIDES = (1, 1, 1, 1, 1, 1, 2, 2, 3, 4, 6, 12)


class Table(NamedTuple):
    name: str
    values: np.ndarray  # (row, channel), NaN for gaps
    start: int
    step_ms: int


class Task(NamedTuple):
    prior: Statistics
    values: np.ndarray  # (channel, LATER), NaN for gaps and past `rows`
    start: int
    rows: int


def draw(rng: Generator, corpus: Sequence[Table], channels: int) -> Task:
    """A quarter have no history, and a third all that they can."""
    kind = rng.random()
    history = 0 if kind < 0.25 else int(log_uniform(rng, 24, _FITTED_ROWS))
    history = _LONGEST_HISTORY if kind > 0.65 else history
    if corpus and rng.random() < _REAL:
        table = _varied(rng, corpus, channels)
    else:
        rows = 1 << (history + LATER - 1).bit_length()
        values, step_ms = synthetic.table(rng, rows, channels)
        table = Table("", values, int(rng.integers(10**6)), step_ms)
    return split(rng, table, history, drifting=True)


def split(rng: Generator, table: Table, history: int, drifting: bool) -> Task:
    """Fit to so many rows, or as many as there are, and keep some that come after them."""
    values, total = table.values, len(table.values)
    rows = min(LATER, total // 3)
    history = min(history, total - rows)
    # Time may pass between the two, as it does for users.
    pause = int((total - rows - history) * rng.random() ** 3)
    first = int(rng.integers(total - rows - history - pause + 1))
    begin = first + history + pause
    past, later = values[first : first + history], values[begin : begin + rows].copy()
    if drifting:
        past, later = _drifted(rng, past, later)
        # Routines change, so the network must learn to check the profile against the span.
        begin += int(rng.integers(10_000)) * (rng.random() < 0.04)
    padded = np.pad(later, ((0, LATER - rows), (0, 0)), constant_values=np.nan)
    return Task(
        _prior(past, table.start + first, table.step_ms), padded.T, table.start + begin, rows
    )


def _prior(past: np.ndarray, start: int, step_ms: int) -> Statistics:
    if (~np.isnan(past)).sum(axis=0).min() < 8:
        return statistics.blank(past.shape[1], step_ms)
    scale, zeros = np.nanstd(past, axis=0), np.zeros(len(past), int)
    scale[np.nanmax(past, axis=0) == np.nanmin(past, axis=0)] = 1
    record = Record(past, start + np.arange(len(past)), zeros, zeros, zeros == 0)
    return statistics.fit(record, np.nanmedian(past, axis=0), scale, step_ms, _FITTED_ROWS)


def _drifted(rng: Generator, past: np.ndarray, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ties break, sensors age or are swapped, and models meet data unlike their history."""
    kind, channels = rng.random(), later.shape[1]
    chosen = np.flatnonzero(rng.random(channels) < 0.35)
    if kind < 0.03 and len(past):
        other = synthetic.table(rng, 1 << len(past).bit_length(), channels)[0][: len(past)]
        plain = _plain(later)
        past = (other - other.mean(axis=0)) / (other.std(axis=0) + 1e-9) * plain.std(axis=0)
        past += plain.mean(axis=0)
    elif kind < 0.06:
        plain = _plain(later)
        walk = rng.standard_t(rng.uniform(3, 20), later.shape).cumsum(axis=0)
        later = plain[0] + walk * np.abs(np.diff(plain, axis=0)).mean(axis=0)
    elif kind < 0.1:
        later[:, chosen] = np.roll(later[:, chosen], rng.integers(len(later)), axis=0)
    elif kind < 0.16:
        for channel in chosen:
            error, size = (
                synthetic.noise(rng, len(later)),
                synthetic.pace(_plain(later)[:, channel]),
            )
            later[:, channel] += error / synthetic.pace(error) * size * log_uniform(rng, 0.3, 5)
    elif kind < 0.2:
        later[:, chosen] *= 10 ** rng.normal(0, 1, len(chosen))
    return past, later


def _varied(rng: Generator, corpus: Sequence[Table], channels: int) -> Table:
    """Some channels of a real table, at its own step or a coarser, topped up with made-up ones."""
    # Large tables are drawn a little more often, and narrow ones seldom for wide tasks.
    odds = [t.values.size**0.3 * min(t.values.shape[1] / channels, 1) ** 1.5 for t in corpus]
    name, values, start, step_ms = corpus[rng.choice(len(corpus), p=np.divide(odds, sum(odds)))]
    values = values[:, rng.permutation(values.shape[1])[:channels]]
    stride = min(int(rng.choice(_STRIDES)), len(values) // MIN_ROWS)
    values = values[rng.integers(stride) :]
    blocks = values[: len(values) // stride * stride].reshape(-1, stride, values.shape[1])
    values = blocks[:, 0] if rng.random() < 0.5 else blocks.mean(axis=1)
    first = int(rng.integers(max(len(values) - 2 * _LONGEST_HISTORY, 0) + 1))
    values = values[first : first + 2 * _LONGEST_HISTORY]
    values = values[::-1] if rng.random() < 0.05 else values
    columns = [_disguised(rng, column) for column in values.T]
    causes = list(_plain(values).T) if len(columns) < channels else []
    while len(columns) < channels:
        other = np.roll(causes[rng.integers(len(causes))], rng.integers(len(values)))
        if rng.random() < 0.6:
            signal = synthetic.effect(rng, causes)
            size = synthetic.pace(signal) / synthetic.pace(other) * log_uniform(rng, 0.05, 1)
            other = synthetic.sense(rng, signal + size * other)
        columns.append(other)
    values = np.column_stack(columns)[:, rng.permutation(channels)]
    return Table(name, values, start // stride + first, step_ms * stride)


def _disguised(rng: Generator, column: np.ndarray) -> np.ndarray:
    kind = rng.random()
    if kind < 0.06:
        return (
            column / synthetic.pace(_plain(column[:, None])[:, 0]) / rng.uniform(0.3, 5)
        ).round()
    return -column if kind < 0.16 else column


def _plain(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(straight_line(values[None])[0])
