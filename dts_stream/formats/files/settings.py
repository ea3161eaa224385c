"""A stream's `[input]` settings, laid on a table."""

from dataclasses import replace

import msgspec
import pandas as pd

from dts_stream.config.stream import InputConfig
from dts_stream.errors import DtsError
from dts_stream.formats.files.cells import is_text, quoted
from dts_stream.formats.files.options import ReadOptions, listed, missing_codes

NO_SETTINGS = InputConfig()


def paths_in(source: InputConfig) -> list[str]:
    """The fields that the settings name."""
    codes = map(source.quality_path, source.fields)
    named = [source.time, *listed(source.series), source.quality, *source.fields.values(), *codes]
    return [path for path in named if path]


def with_settings(
    frame: pd.DataFrame, options: ReadOptions, source: InputConfig
) -> tuple[ReadOptions, list[str]]:
    """The options, completed from the settings; and the settings that only messages can meet.

    An export seldom has its messages' layout, so a path counts where the table has that column.
    """
    narrow = source.is_narrow
    paths = {
        ("time", "input.time"): source.time,
        ("key", "input.series"): source.series,
        ("tag", "input.tag"): source.tag if narrow else "",
        ("value", "input.value"): source.value if narrow and source.tag in frame else "",
    }
    unused = []
    for (option, key), path in paths.items():
        if path and getattr(options, option) in ((), None):
            if all(name in frame for name in listed(path)):
                options = replace(options, **{option: path})  # type: ignore[arg-type]
            else:
                unused.append(key)
    return options, unused


def local_zone(options: ReadOptions, source: InputConfig) -> str | None:
    """The zone that the user named. The settings' default says nothing of a file's clock."""
    named = None if source.timezone == NO_SETTINGS.timezone else source.timezone
    return named if options.timezone is None else options.timezone


def with_missing(source: InputConfig, options: ReadOptions) -> InputConfig:
    """The settings, with the numbers among the `--missing` codes added."""
    codes = [code for code in missing_codes(options) if code.number is not None]
    added = [{code.channel: code.number} if code.channel else code.number for code in codes]
    return msgspec.structs.replace(source, missing=(*source.missing, *added))


def renamed(frame: pd.DataFrame, source: InputConfig) -> pd.DataFrame:
    """The table with its channels' names in place of the columns or tags of `input.fields`."""
    columns = {path: channel for channel, path in source.fields.items() if path in frame}
    if clash := [name for name in columns.values() if name in frame and name not in columns]:
        raise DtsError(
            f"input.fields takes {clash[0]!r} from {source.fields[clash[0]]!r}, "
            "but the table has both columns; remove one"
        )
    frame = frame.rename(columns=columns) if columns else frame
    tags = {path: channel for channel, path in source.fields.items() if channel not in frame}
    for name in list(frame) if tags else ():
        if is_text(frame[name]) and frame[name].isin(list(tags)).any():
            frame = frame.assign(**{name: frame[name].replace(tags)})
    return frame


def quality_columns(frame: pd.DataFrame, source: InputConfig) -> list[str]:
    paths = {source.quality_path(name) for name in frame} if source.quality else set()
    return [name for name in frame if name in paths]


def unmet(
    source: InputConfig, options: ReadOptions, present: list[str], has_quality: bool
) -> dict[str, str]:
    """Each rule on values that the table gives nothing to apply to, with words for that."""
    named = {name: f"input.{key}" for name, key in source.named_channels().items()}
    named |= {code.channel: "--missing" for code in missing_codes(options) if code.channel}
    absent = {name: key for name, key in named.items() if name not in present}
    if source.quality and not has_quality:
        absent[source.quality] = "input.quality"
    return {
        name: f"{key} names {name!r}, but the table has {quoted(present)}"
        for name, key in absent.items()
    }
