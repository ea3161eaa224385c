"""`dts-stream fleet`: the kinds of device that a job has found."""

import json
from pathlib import Path
from typing import Any

import click

from dts_stream.cli.run import group_option, stream_config, stream_options
from dts_stream.errors import DtsError

_SHOWN_CHANNELS = 8


@click.command()
@stream_options
@group_option
@click.option("--export", metavar="KIND", help="Write this kind's learned model to --out.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FOLDER")
@click.option("--json", "as_json", is_flag=True, help="A JSON object a line, with every channel.")
def command(
    model: tuple[str, ...], export: str | None, out: Path | None, as_json: bool, **given: Any
) -> None:
    """List the kinds of device that a job has found, or export the model learned for one.

    Give the job's own models and settings. The error is the self-audit's latest, as a share of a
    straight line's.
    """
    from dts_stream.fleet.survey import survey
    from dts_stream.formats.files.step import format_step
    from dts_stream.model import folder

    if bool(export) != bool(out):
        raise click.UsageError("--export and --out go together.")
    found = survey(stream_config(given), model)
    if export and out:
        if not (files := next((each.learned for each in found if each.kind.id == export), None)):
            learned = ", ".join(each.kind.id for each in found if each.learned) or "none yet"
            raise DtsError(f"{export} is no kind with a learned model; those are: {learned}")
        folder.write_folder(out, folder.read_info(export, files.reader), files.weights)
        return
    if not as_json:
        click.echo(f"{'KIND':10}{'STEP':>8}{'SERIES':>9}{'ERROR':>7}  {'MODEL':18}CHANNELS")
    for kind, series, name, error, _ in found:
        step_ms, channels = kind.schema
        if as_json:
            fields = {"kind": kind.id, "step_ms": step_ms, "channels": channels, "series": series}
            click.echo(json.dumps(fields | {"model": name, "error": error}))
            continue
        # Quoted, since a name from a message could hold anything that a terminal obeys.
        shown = ", ".join(map(repr, channels[:_SHOWN_CHANNELS]))
        shown += f" and {len(channels) - _SHOWN_CHANNELS} more" * (len(channels) > _SHOWN_CHANNELS)
        audited = "" if error is None else f"{error:.2f}"
        click.echo(
            f"{kind.id:10}{format_step(step_ms):>8}{series:>9,}{audited:>7}  {name:17} {shown}"
        )
