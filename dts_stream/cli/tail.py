"""`dts-stream tail`: the output, in a terminal."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import click

from dts_stream.cli.options import FILE
from dts_stream.config import load_config


@click.command()
@click.option("--bootstrap-servers", metavar="HOST:PORT", help="The Kafka brokers.")
@click.option("--output-topic", "--topic", metavar="TOPIC", help="[default: filled-series]")
@click.option("--live-topic", metavar="TOPIC", help="Follow the live rows instead, or as well.")
@click.option("--series", default="*", metavar="PATTERN", help="Only these, such as 'pump-*'.")
@click.option(
    "--last",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="Begin with the last N messages of each partition.",
)
@click.option("--forecast", is_flag=True, help="Also show the last step of each forecast.")
@click.option("--until-end", is_flag=True, help="Exit at the present end offsets.")
@click.option("--config", "config_path", type=FILE, help="The job's settings in TOML.")
def command(
    bootstrap_servers: str | None,
    output_topic: str | None,
    live_topic: str | None,
    series: str,
    last: int,
    forecast: bool,
    until_end: bool,
    config_path: Path | None,
) -> None:
    """Follow the output, a line for each step, until Ctrl-C.

    An estimate is shown as ~VALUE ±HALF of its 90% interval, a suspect measurement ends in ?, and
    - is missing.
    """
    config = load_config(
        config_path,
        kafka={"bootstrap_servers": bootstrap_servers},
        output={"topic": output_topic, "live_topic": live_topic},
    )
    if not config.kafka.bootstrap_servers:
        raise click.UsageError("Missing option '--bootstrap-servers'.")

    from dts_stream.stream.tail import follow, lines

    named = [topic for topic in (output_topic, live_topic) if topic]
    topics = named or [config.output.live_topic or config.output.topic]
    with suppress(KeyboardInterrupt):
        for message in follow(config, topics, last, stay=not until_end):
            if fnmatchcase(message["series"], series):
                for line in lines(message, forecast):
                    click.echo(line)
