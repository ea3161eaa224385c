"""The names of a row's columns. No two channels share one, whatever they are called."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dts_stream.model.estimate import PART_NAMES

ROW_FIELDS = frozenset(("schema", "id", "revision", "series", "time", "model", "fallback"))
LIVE_FIELDS = frozenset(("offline", "forecast"))
SUFFIXES = ("__flag", "__lo", "__hi", *(f"__{part}" for part in PART_NAMES), "__suspect")

_MARK = "__value"
_POSTGRESQL_OWN = frozenset(("cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"))
_TAKEN = ROW_FIELDS | LIVE_FIELDS | _POSTGRESQL_OWN
_STEM_BYTES = 63 - max(map(len, SUFFIXES))  # PostgreSQL cuts a longer name short


def stems(channels: Sequence[str], live: bool) -> list[str]:
    """The column of each channel's value. Its other columns add one of the SUFFIXES."""
    taken, others = ROW_FIELDS | LIVE_FIELDS if live else ROW_FIELDS, set(channels)

    def is_taken(name: str) -> bool:
        owner = name.rpartition("__")[0]
        clashes = name.endswith(SUFFIXES) and (owner in others or owner.endswith(_MARK))
        return name in taken or clashes or _channel(name) != name

    return [name + _MARK if is_taken(name) else name for name in channels]


def channels_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Each channel of a row, with its stem."""
    flags = (key for key, cell in row.items() if key.endswith("__flag") and type(cell) is str)
    return {_channel(stem): stem for stem in (key.removesuffix("__flag") for key in flags)}


def safe_stem(stem: str, unsafe: re.Pattern[str]) -> str:
    """As a schema spells it: with `_xHEX_` for each `unsafe` character, and fit for a database."""
    if stem in _TAKEN or stem.endswith(SUFFIXES):
        stem += _MARK
    return safe_name(stem, unsafe)


def safe_name(name: str, unsafe: re.Pattern[str]) -> str:
    # An underscore that would pass for the start of an escape is itself escaped.
    pattern = f"_(?=x[0-9A-F])|{unsafe.pattern}"
    spelled = re.sub(pattern, lambda match: f"_x{ord(match[0]):X}_", name).encode()
    if 0 < len(spelled) <= _STEM_BYTES:
        return spelled.decode()
    digest = f"_x0{hashlib.sha256(spelled).hexdigest()[:12]}"  # which no escape looks like
    return spelled[: _STEM_BYTES - len(digest)].decode(errors="ignore") + digest


def _channel(stem: str) -> str:
    name = stem.removesuffix(_MARK)
    return name if name in _TAKEN or name.endswith((*SUFFIXES, _MARK)) else stem
