"""`dts-stream refill`: send a time range again, with readings that came too late for the stream."""

from typing import Any
from zoneinfo import ZoneInfo

import click

from dts_stream.cli.run import group_option, stream_config, stream_options
from dts_stream.errors import DtsError
from dts_stream.formats.times import Refused, parse_time


@click.command()
@click.option("--from", "first", required=True, metavar="TIME", help="Such as 2027-01-02T10:00Z.")
@click.option("--to", "last", required=True, metavar="TIME", help="The range ends before this.")
@stream_options
@group_option
def command(first: str, last: str, model: tuple[str, ...], **given: Any) -> None:
    """Send the windows of a time range again, from all that the input topic holds.

    The times are the readings' own. Give the models and the settings of the job that wrote the
    output. That job may keep running.
    """
    config = stream_config(given)
    from_ms, to_ms = (_time(text, config.input.timezone) for text in (first, last))
    if from_ms >= to_ms:
        raise DtsError("--from must be before --to")

    from dts_stream.stream.refill import refill

    counts = refill(model, config, from_ms, to_ms)
    click.echo(f"sent {counts['sent']:,} windows to {config.output.topic}", err=True)
    if counts["skipped"]:
        raise DtsError(
            f"left out {counts['skipped']:,} windows, as a new revision might lack measurements: "
            "retention has cut both the input and the output, or the series changed its rate there"
        )


def _time(text: str, zone: str) -> int:
    try:
        return parse_time(text, "auto", ZoneInfo(zone), 0)
    except Refused:
        raise DtsError(f"{text!r} is no time; write one such as 2027-01-02T10:00Z") from None
