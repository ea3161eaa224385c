"""`dts-stream demo`."""

from dataclasses import replace
from pathlib import Path

import click

from dts_stream.cli import options
from dts_stream.config import load_config
from dts_stream.formats.files.options import ReadOptions


@click.command()
@click.argument("file", type=options.FILE, required=False)
@options.budget_option(10.0)
@options.device_option
@options.file_options
def command(file: Path | None, budget: float, device: str | None, reading: ReadOptions) -> None:
    """See the whole pipeline work in one process, on FILE or a simulated plant.

    Trains on the first 70% of the rows, cuts gaps into the rest, streams that through the Beam
    pipeline, and compares the fills with what was cut out. Needs no broker, Java or download.
    """
    from dts_stream.backtest.trial import later_rows
    from dts_stream.beam import demo

    if file:
        data = options.read(file, reading)
    else:
        data = demo.simulated_plant()
        click.echo(f"A simulated pumping plant, not measured data: {data.summary}")
    later, config = later_rows(data.grid), load_config(model={"device": device})
    model = options.fit([replace(data, grid=data.grid.rows(~later))], config, budget, seed=0)
    click.echo("Cutting gaps into the later rows, and streaming them through Beam ...", err=True)
    click.echo(demo.stream(model, data, later).as_text())
    click.echo("\nFor a full backtest of your data: dts-stream evaluate FILE --report report.html")
