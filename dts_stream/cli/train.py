"""`dts-stream train`."""

from pathlib import Path

import click

from dts_stream.cli import options
from dts_stream.config import Config
from dts_stream.formats.files.options import ReadOptions


@click.command()
@click.argument("files", nargs=-1, type=options.FILE)
@click.option("--out", type=options.PATH, required=True, help="The model folder to write.")
@click.option(
    "--preset",
    type=click.Choice(["default", "paper"]),
    default="default",
    help="`paper` is the authors' unconditional model, for `generate`.",
)
@options.config_options(options.training_options)
@options.file_options
def command(
    files: tuple[Path, ...],
    out: Path,
    preset: str,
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
    if not files:
        raise click.UsageError("give one or more files")
    history = [options.read(file, reading) for file in files]
    imputer = options.fit(history, config, budget, seed, preset=preset)
    imputer.save(out)
    click.echo(f"wrote model {imputer.info.id} to {out}", err=True)
