"""`dts-stream fill`."""

from pathlib import Path

import click

from dts_stream.cli import options
from dts_stream.config import Config
from dts_stream.formats.files.options import ReadOptions


@click.command()
@click.argument("file", type=options.FILE)
@click.option("--out", type=options.PATH, required=True, help="A .csv, .tsv, .parquet or .jsonl.")
@click.option(
    "--model", type=options.PATH, help="A model folder. Without one, train on FILE first."
)
@click.option("--parts", is_flag=True, help="Add each channel's trend, season and residual.")
@options.config_options(options.training_options, options.window_options)
@options.file_options
def command(
    file: Path,
    out: Path,
    model: Path | None,
    parts: bool,
    budget: float,
    seed: int,
    config: Config,
    reading: ReadOptions,
) -> None:
    """Fill the gaps in a file: CSV, Excel, Parquet or JSON, compressed or not.

    The output has a row for each step. Each channel c comes with c__flag (measured, imputed,
    fallback or missing), c__suspect (a measurement that no estimate trusts) and, on estimates, the
    90% interval from c__lo to c__hi.

    \b
    dts-stream fill export.csv --out filled.csv
    """
    from dts_stream.formats.files.results import fill_tables
    from dts_stream.formats.files.writing import check_target, write_table

    check_target(out, file)
    data = options.read_for(file, reading, config, model)
    imputer = (
        options.load(model, data, config) if model else options.fit([data], config, budget, seed)
    )
    with options.progress("filling") as report:
        write_table(out, fill_tables(imputer, data, config.windows, parts, report))
    click.echo(f"wrote {out}", err=True)
