"""`dts-stream train`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dts_stream.cli import options
from dts_stream.config import Config
from dts_stream.formats.files.options import ReadOptions

if TYPE_CHECKING:
    from dts_stream.formats.files.dataset import Dataset


@click.command()
@click.argument("files", nargs=-1, type=options.FILE)
@click.option("--out", type=options.PATH, required=True, help="The model folder to write.")
@click.option(
    "--preset",
    type=click.Choice(["default", "paper"]),
    default="default",
    help="`paper` is the authors' unconditional model, for `generate`.",
)
@click.option(
    "--base", type=options.PATH, help="Start from this model's network, not the pretrained one."
)
@click.option(
    "--bootstrap-servers",
    metavar="HOST:PORT",
    help="With no FILES: learn from the newest messages of a topic.",
)
@click.option("--input-topic", metavar="NAME", help="That topic.  [default: sensor-readings]")
@options.config_options(options.training_options)
@options.file_options
def command(
    files: tuple[Path, ...],
    out: Path,
    preset: str,
    base: Path | None,
    budget: float,
    seed: int,
    config: Config,
    reading: ReadOptions,
) -> None:
    """Learn a model from history, which may have gaps.

    The model then serves any series that has the same channels and step.

    \b
    dts-stream train 2025.csv 2026.csv --out model
    """
    from dts_stream.model.folder import BASE, check_target

    if not files and not config.kafka.bootstrap_servers:
        raise click.UsageError("give one or more files, or --bootstrap-servers")
    check_target(out)
    rules = {"settings": config.input, "declared": config.channels, "alone": False}
    history = [options.read(file, reading, **rules) for file in files]
    history = history or [_read_topic(config, reading)]
    imputer = options.fit(history, config, budget, seed, preset=preset, base=base or BASE)
    imputer.save(out)
    click.echo(f"wrote model {imputer.info.id} to {out}", err=True)


def _read_topic(config: Config, reading: ReadOptions) -> "Dataset":
    from dts_stream.formats.files.dataset import read_frame
    from dts_stream.stream.history import read_history

    data = read_frame(read_history(config), replace(reading, time="time", key="series"))
    click.echo(f"{config.input.topic}: {data.summary}", err=True)
    return data
