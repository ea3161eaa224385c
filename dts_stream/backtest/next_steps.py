"""The commands and the config that take the evaluated data to a stream."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import msgspec

from dts_stream.config.channels import ChannelConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.formats.files.dataset import Dataset
from dts_stream.formats.files.numbers import numbers_in
from dts_stream.formats.files.options import ReadOptions, listed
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
    windows: WindowConfig,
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
    return NextSteps(_config(data, reading, windows, channels), "\n".join(commands))


def _config(
    data: Dataset, reading: ReadOptions, windows: WindowConfig, channels: Sequence[Channel]
) -> str:
    lines = [f"[windows]  # in steps of {format_step(data.grid.step_ms)}"]
    lines += [f"{key} = {value}" for key, value in msgspec.structs.asdict(windows).items()]
    lines += ["", "[input]", 'topic = "sensor-readings"']
    if missing := numbers_in(reading.missing):
        lines.append(f"missing = {missing}")
    if reading.timezone:
        lines.append(f"timezone = {_toml(reading.timezone)}")
    names: dict[str, object] = {"time": data.time_name} if data.time_name != "time" else {}
    if list(data.labels) not in ([], ["series"]):
        names["series"] = list(data.labels)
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
    """JSON's strings, numbers and arrays are TOML's too, but for one character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _word(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
