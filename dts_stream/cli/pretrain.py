"""`dts-stream pretrain`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dts_stream.cli import options
from dts_stream.errors import DtsError

if TYPE_CHECKING:
    from dts_stream.model.pretraining.tasks import Table


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=options.PATH, required=True, help="The model folder to write.")
@click.option(
    "--budget",
    type=click.FloatRange(0, min_open=True),
    default=4 * 3600.0,
    show_default=True,
    metavar="SECONDS",
    help="The time to train for, over all runs that share the checkpoint.",
)
@click.option(
    "--stop-after",
    type=click.FloatRange(0, min_open=True),
    default=float("inf"),
    metavar="SECONDS",
    help="End this run early, to go on later.",
)
@click.option("--checkpoint", type=options.PATH, help="[default: OUT.checkpoint]")
@click.option(
    "--hold-out",
    metavar="NAME",
    multiple=True,
    help="Score on the table of this name, and do not train on it. May be repeated.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds every random choice."
)
@options.device_option
def command(
    folder: Path,
    out: Path,
    budget: float,
    stop_after: float,
    checkpoint: Path | None,
    hold_out: tuple[str, ...],
    seed: int,
    device: str | None,
) -> None:
    """Pretrain a base model on the tables in FOLDER, and on synthetic series.

    Run it again to go on from the checkpoint, which is written every minute.
    """
    from dts_stream.model.devices import pick_device
    from dts_stream.model.folder import check_target
    from dts_stream.model.pretraining.loop import pretrain

    check_target(out)
    target, tables = pick_device(device), list(_read(folder))
    if unknown := set(hold_out) - {table.name for table in tables}:
        raise DtsError(f"--hold-out names {min(unknown)!r}, but {folder} has no such table")
    corpus = [table for table in tables if table.name not in hold_out]
    held_out = [table for table in tables if table.name in hold_out]
    if not corpus:
        raise DtsError(f"{folder} has no table to train on")
    click.echo(f"{len(corpus)} series to train on, {len(held_out)} held out, on {target}", err=True)
    logging.getLogger("dts_stream").setLevel(logging.INFO)
    checkpoint = checkpoint or out.with_name(f"{out.name}.checkpoint")
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    model = pretrain(corpus, held_out, checkpoint, budget, target, seed, stop_after)
    model.save(out)
    click.echo(f"wrote model {model.info.id} to {out}", err=True)


def _read(folder: Path) -> "Iterator[Table]":
    """Each series of each file, with its angles unwrapped."""
    import numpy as np

    from dts_stream.config.channels import ChannelConfig
    from dts_stream.formats.files.dataset import read_file
    from dts_stream.formats.files.options import ReadOptions
    from dts_stream.model.kinds import straighten
    from dts_stream.model.pretraining.tasks import MIN_ROWS, Table

    for path in sorted(filter(Path.is_file, folder.iterdir())):
        try:
            data = read_file(path, ReadOptions())
        except DtsError as error:
            click.echo(f"left out {error}", err=True)
            continue
        grid, name = data.grid, path.name.partition(".")[0]
        kinds = [data.kinds.get(c, ChannelConfig()) for c in data.channels]
        first, last = grid.runs(MIN_ROWS)  # a longer hole starts a new table
        for series, start, stop in zip(
            grid.series[first], grid.step[first], grid.step[last] + 1, strict=True
        ):
            if stop - start >= MIN_ROWS:
                values = straighten(grid.take(np.r_[series], np.r_[start], stop - start), kinds)[0]
                yield Table(name, values, int(start), grid.step_ms)
