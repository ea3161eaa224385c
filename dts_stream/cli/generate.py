"""`dts-stream generate`."""

from pathlib import Path

import click

from dts_stream.cli.options import device_option


@click.command("generate")
@click.option("--model", required=True, help="The model's folder.")
@click.option("--count", required=True, type=click.IntRange(1, 1_000_000), help="How many windows.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The file to write.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**32), help="Chooses the windows.")
@device_option
def command(model: str, count: int, out: Path, seed: int, device: str | None) -> None:
    """Write synthetic windows like the model's training data, one row for each step."""
    import pyarrow as pa

    import dts_stream
    from dts_stream.formats.files.writing import check_target, write_table

    check_target(out)
    windows = dts_stream.load(model, device).generate(count, seed)
    write_table(out, [pa.Table.from_pandas(windows, preserve_index=False)])
