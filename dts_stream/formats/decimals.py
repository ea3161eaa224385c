"""The decimals of Avro and Protobuf: a big-endian integer and a power of ten."""

import math
from decimal import Decimal

_MOST_BYTES = 128  # 308 digits, a float's whole range. Converting takes quadratic time.
_MOST_SCALE = 1000


def from_unscaled(digits: bytes, scale: int) -> int | float:
    """A whole number stays one, so that it is never rounded unseen. Infinity is no measurement."""
    if len(digits) > _MOST_BYTES or abs(scale) > _MOST_SCALE:
        return math.inf
    unscaled = int.from_bytes(digits, signed=True)
    return float(Decimal(f"{unscaled}E{-scale}")) if scale else unscaled
