"""`dts-stream evaluate`."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import click
import msgspec

from dts_stream.cli import options
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.files.options import ReadOptions


@click.command()
@click.argument("file", type=options.FILE)
@click.option("--report", type=options.PATH, help="Write the full result as one .html page.")
@click.option(
    "--json",
    "json_path",
    type=options.PATH,
    help="Write the figures as .json; - prints them in place of the table.",
)
@click.option("--model", type=options.PATH, help="Test this model, instead of training one.")
@click.option("--horizon", type=int, metavar="STEPS", help="How far to forecast.  [default: 12]")
@options.config_options(options.training_options, options.window_options)
@options.file_options
def command(
    file: Path,
    report: Path | None,
    json_path: Path | None,
    model: Path | None,
    budget: float,
    seed: int,
    config: Config,
    reading: ReadOptions,
) -> None:
    """See whether the model beats the simple methods on your data.

    Trains on the first 70% of the rows, hides measured values in the rest, and compares the fills
    with linear interpolation, the last value and the seasonal value.

    \b
    dts-stream evaluate export.csv --report report.html
    """
    from dts_stream.backtest.next_steps import next_steps
    from dts_stream.backtest.scores import Scores
    from dts_stream.backtest.trial import later_rows, run_trial
    from dts_stream.formats.files.writing import check_target, replacing

    if report and not find_spec("matplotlib"):
        raise DtsError("--report needs Matplotlib: install it, or build the image's target reports")
    print_json = json_path == Path("-")
    for path, suffixes in ((report, (".html", ".htm")), (json_path, (".json",))):
        if path and not (path is json_path and print_json):
            check_target(path, file, suffixes=suffixes)
    data = options.read_for(file, reading, config, model)
    earlier = replace(data, grid=data.grid.rows(~later_rows(data.grid)))
    imputer = (
        options.load(model, data, config) if model else options.fit([earlier], config, budget, seed)
    )
    with options.progress("testing") as progress:
        trial = run_trial(imputer, data.grid, config.windows, seed, progress)
    scores = Scores.of(trial, imputer.info.columns)
    steps = next_steps(file, model, data, reading, config, imputer.info.columns)

    figures = msgspec.json.format(msgspec.json.encode(scores.as_json() | vars(steps))).decode()
    outputs = {json_path: figures} if json_path and not print_json else {}
    if report:
        from dts_stream.backtest.report import render

        outputs[report] = render(file.name, data, trial, scores, steps, trained_here=not model)
    click.echo(figures if print_json else scores.as_text())
    for path, text in outputs.items():
        with replacing(path) as scratch:
            scratch.write_text(text, "utf-8", "replace")
        click.echo(f"wrote {path}", err=True)
