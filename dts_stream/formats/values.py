"""Which values are measurements: the one set of rules for streams and files."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dts_stream.config.stream import InputConfig

# What devices write for 0 and 1. They count only in a state: on a gauge, OPEN is a broken wire.
STATE_PAIRS = (
    ("off", "on"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("closed", "open"),
    ("close", "open"),
    ("closed", "opened"),
    ("low", "high"),
    ("down", "up"),
    ("stop", "run"),
    ("stop", "start"),
    ("stopped", "running"),
    ("idle", "running"),
    ("idle", "active"),
    ("inactive", "active"),
    ("disabled", "enabled"),
    ("offline", "online"),
    ("disconnected", "connected"),
    ("unlocked", "locked"),
    ("unoccupied", "occupied"),
    ("vacant", "occupied"),
    ("absent", "present"),
    ("clear", "detected"),
    ("dry", "wet"),
    ("normal", "alarm"),
    ("aus", "ein"),
    ("aus", "an"),
    ("zu", "auf"),
    ("nein", "ja"),
    ("falsch", "wahr"),
    ("non", "oui"),
    ("faux", "vrai"),
)
STATE_WORDS = {word: float(bit) for pair in STATE_PAIRS for bit, word in enumerate(pair)}
EXACT_INTEGERS = 2.0**53  # from here on, float64 skips some whole numbers


class ValueRules:
    """`input.missing` and `input.valid`, for these channels."""

    def __init__(self, source: InputConfig, channels: Sequence[str]) -> None:
        codes = [source.missing_in(channel) for channel in channels]
        # (code, channel), padded with NaN, which equals nothing
        self._codes = np.full((max(map(len, codes), default=0), len(channels)), np.nan)
        for column, own in enumerate(codes):
            self._codes[: len(own), column] = own
        ranges = [source.valid.get(channel, (-math.inf, math.inf)) for channel in channels]
        self._range = np.array(ranges, float).reshape(-1, 2).T if source.valid else None

    def apply(self, values: np.ndarray, gaps: Counter[str]) -> None:
        """Blank what is no measurement in `values` (reading, channel), and count it by reason."""

        def drop(reason: str, bad: np.ndarray) -> None:
            gaps[reason] += int(np.count_nonzero(bad))
            values[bad] = np.nan

        drop("not_a_number", np.isinf(values))
        for codes in self._codes:
            drop("sentinel", values == codes)
        if self._range is not None:
            drop("range", (values < self._range[0]) | (values > self._range[1]))


def is_bad_quality(code: object, source: InputConfig) -> bool:
    """A value with no code is good. A code counts the same as a number and as its text."""
    good = source.good_quality
    if code is None or code in good:
        return False
    return _spelling(code) not in map(_spelling, good)


def is_rounded(cell: Any, value: float) -> bool:
    """Whether the cell is an integer that `value`, its float, does not equal."""
    try:
        return int(cell) != value
    except (ValueError, OverflowError):
        return False


def _spelling(code: object) -> str:
    text = str(code).removesuffix(".0")
    return {"true": "1", "false": "0"}.get(text.lower(), text)
