"""The commands and the config that take the evaluated data to a stream."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path

import msgspec

from dts_stream.config import Config
from dts_stream.config.channels import ChannelConfig
from dts_stream.formats.files.dataset import Dataset
from dts_stream.formats.files.options import ReadOptions, listed
from dts_stream.formats.files.settings import NO_SETTINGS, with_missing
from dts_stream.formats.files.step import format_step
from dts_stream.model.folder import Channel

CONFIG_FILE = "dts-stream.toml"


@dataclass(frozen=True)
class NextSteps:
    config: str
    commands: str


def next_steps(
    file: Path,
    model: Path | None,
    data: Dataset,
    reading: ReadOptions,
    config: Config,
    channels: Sequence[Channel],
) -> NextSteps:
    settings = ["--config", CONFIG_FILE]
    train = ["train", _word(file), "--out", "model", *settings]
    for field in fields(reading):
        if (given := getattr(reading, field.name)) is not None:
            train += [f"--{field.name.replace('_', '-')}={value}" for value in listed(given)]
    broker = ["--bootstrap-servers", "localhost:9092"]
    run = ["run", "--model", _word(model or Path("model")), *broker, *settings]
    commands = [shlex.join(["dts-stream", *words]) for words in ([run] if model else [train, run])]
    return NextSteps(_config(data, reading, config, channels), "\n".join(commands))


def _config(
    data: Dataset, reading: ReadOptions, config: Config, channels: Sequence[Channel]
) -> str:
    lines = [f"[windows]  # in steps of {format_step(data.grid.step_ms)}"]
    windows = msgspec.structs.asdict(config.windows)
    lines += [f"{key} = {_toml(value)}" for key, value in windows.items() if value is not None]
    source = with_missing(config.input, reading)
    source = msgspec.structs.replace(source, timezone=reading.timezone or source.timezone)
    lines += ["", "[input]"]
    for key, value in msgspec.structs.asdict(source).items():
        if key == "topic" or value != getattr(NO_SETTINGS, key):
            lines.append(f"{key} = {_toml(value)}")
    names: dict[str, object] = {"time": data.time_name} if data.time_name != "time" else {}
    if list(data.labels) not in ([], ["series"]):
        names["series"] = list(data.labels)
    names = {key: name for key, name in names.items() if not getattr(source, key)}
    if names:
        lines.append("# If your messages name these fields as the file does:")
        lines += [f"# {key} = {_toml(name)}" for key, name in names.items()]
    usual = msgspec.structs.asdict(ChannelConfig())
    for channel in channels:
        declared = {k: getattr(channel, k) for k in usual if getattr(channel, k) != usual[k]}
        if declared:
            lines += ["", f"[channels.{_toml(channel.name)}]"]
            lines += [f"{key} = {_toml(value)}" for key, value in declared.items()]
    return "\n".join(lines)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml(key)} = {_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float | date):
        return str(value)
    # JSON's strings, integers and truths are TOML's too, but for one character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _word(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
