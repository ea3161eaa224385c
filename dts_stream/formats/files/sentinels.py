"""Values that only pretend to be measurements."""

import re
from collections.abc import Sequence

import numpy as np

from dts_stream.errors import DtsError

_CODE = re.compile(
    r"-?9{4,}(\.9+)?|-?999\.9+|-999|-99\.9+|-?[67]999|-?3276[78]|65535|4294967295|-?214748364[78]"
)
_WEAK_CODE = re.compile(r"-?999?|99\.99?|-\d+00")


def refuse_sentinels(name: str, values: np.ndarray, keep: Sequence[float]) -> None:
    values = values[~np.isnan(values)]
    for extreme in {values.min(), values.max()} - set(keep) if len(values) else ():
        if _is_sentinel(extreme, values):
            code = spelt(extreme)
            raise DtsError(
                f"channel {name!r} holds {code} in {np.sum(values == extreme):,} rows, "
                f"far from its other values; give --missing {code} if that means no reading, "
                f"--missing {f'{name}={code}'!r} if only in this channel, "
                f"or --keep {code} if it is real"
            )


def spelt(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _is_sentinel(extreme: float, values: np.ndarray) -> bool:
    """Whether a channel's extreme is a logger's code for `no reading`, far from the real values."""
    spellings = f"{extreme:.7g}", f"{extreme:.15g}"  # it may have passed through float32
    strong = abs(extreme) >= 1e30 or any(map(_CODE.fullmatch, spellings))
    if not (strong or _WEAK_CODE.fullmatch(spellings[0])):
        return False
    rest = values[values != extreme]
    apart = np.abs(rest - extreme).min(initial=np.inf) / abs(extreme)
    if strong:
        return apart > 0.5 and (len(rest) > 0 or extreme < 0)
    # Such a number may be a set point or one spike, so it has to recur among varied readings.
    return apart > 0.6 and len(values) - len(rest) > 2 and len(np.unique(rest[:10_000])) > 10
