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
    """See the whole pipeline work in one process, on a simulated mixed fleet or on FILE.

    Cuts gaps into the readings, streams them through the Beam pipeline, and compares the fills with
    what was cut out. The fleet gets no model. For FILE, one is trained on the first 70% of the
    rows, and the rest are streamed. Needs no broker, Java or download.
    """
    from dts_stream.backtest.trial import later_rows
    from dts_stream.beam import demo

    if file:
        data, config = options.read(file, reading), load_config(model={"device": device})
        later = later_rows(data.grid)
        model = options.fit([replace(data, grid=data.grid.rows(~later))], config, budget, seed=0)
        site = [replace(data, grid=data.grid.rows(later))]
    else:
        site, model = demo.simulated_site(), None
        click.echo("A simulated site, not measured data, with no model and no training:")
        for data in site:
            click.echo(f"  {data.grid.keys[0]}: {data.summary}")
    click.echo("Cutting gaps into the readings, and streaming them through Beam ...", err=True)
    click.echo(demo.stream(site, model, device).as_text())
    click.echo("\nFor a full backtest of your data: dts-stream evaluate FILE --report report.html")
