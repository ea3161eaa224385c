"""`dts-stream forecast`."""

from pathlib import Path

import click

from dts_stream.cli import options
from dts_stream.config import Config
from dts_stream.formats.files.options import ReadOptions


@click.command()
@click.argument("file", type=options.FILE)
@click.option("--model", type=options.PATH, required=True, help="A model folder, from `train`.")
@click.option(
    "--horizon", type=click.IntRange(1), metavar="STEPS", help="How far to forecast.  [default: 12]"
)
@click.option("--out", type=options.PATH, required=True, help="A .csv, .tsv, .parquet or .jsonl.")
@options.config_options()
@options.file_options
def command(file: Path, model: Path, out: Path, config: Config, reading: ReadOptions) -> None:
    """Forecast the steps after each series' last row.

    Each channel c comes with its 90% interval, from c__lo to c__hi.

    \b
    dts-stream forecast export.csv --model model --horizon 12 --out next.csv
    """
    from dts_stream.formats.files.results import forecast_tables
    from dts_stream.formats.files.writing import check_target, write_table

    check_target(out, file)
    data = options.read_for(file, reading, config, model)
    with options.progress("forecasting") as report:
        write_table(
            out,
            forecast_tables(
                options.load(model, data, config),
                data,
                config.windows.horizon,
                config.windows,
                report,
            ),
        )
    click.echo(f"wrote {out}", err=True)
