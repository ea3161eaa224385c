"""A shortcut for the commonest message: flat JSON of a series, a time and a model's numbers.

The parser checks it against a type, in a third of the time that `documents` takes. Any other
message, and any fault, is left to that.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec

from dts_stream.config import Config

Plain = Callable[[Any], tuple[Any, ...] | None]  # gives the series, the raw time, and the cells


def plain_reader(config: Config, channels: Sequence[str]) -> Plain | None:
    """None where the settings need more than the shortcut does."""
    source, limits = config.input, config.limits
    series = source.series or "series"
    paths = [series, source.time or "time", *(source.fields.get(name, name) for name in channels)]
    flat = all(isinstance(path, str) and "." not in path and path.isprintable() for path in paths)
    simple = source.format == "json" and not (source.quality or source.narrow)
    simple &= len(paths) <= limits.channels
    if not (channels and simple and flat and len(set(paths)) == len(paths)):
        return None
    pattern = None if config.output.encoding == "json" else r"\A[^\0]*\Z"
    longest = limits.series_bytes // 4  # a character takes at most four bytes
    name = Annotated[str, msgspec.Meta(min_length=1, max_length=longest, pattern=pattern)]
    cells = [(f"c{number}", float | int | None, None) for number in range(len(channels))]
    fields: list[Any] = [("series", name), ("time", str | int | float), *cells]
    rename = {field[0]: str(path) for field, path in zip(fields, paths, strict=True)}
    try:
        kind = msgspec.defstruct(
            "Plain", fields, rename=rename, forbid_unknown_fields=True, gc=False
        )
    except ValueError:  # a name with a quote or a backslash
        return None
    decode, astuple, most = (
        msgspec.json.Decoder(kind).decode,
        msgspec.structs.astuple,
        limits.message_bytes,
    )

    def read(payload: Any) -> tuple[Any, ...] | None:
        try:
            return astuple(decode(payload)) if len(payload) <= most else None
        except (ValueError, TypeError, RecursionError):
            return None

    return read
