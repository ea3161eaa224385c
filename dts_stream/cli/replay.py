"""`dts-stream replay`: a file to the input topic."""

import math
from pathlib import Path

import click

from dts_stream.cli.options import FILE, file_options, progress, read
from dts_stream.config import load_config
from dts_stream.formats.files.options import ReadOptions

_POSITIVE = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("file", type=FILE)
@click.option("--bootstrap-servers", metavar="HOST:PORT", help="The Kafka brokers.")
@click.option("--input-topic", "--topic", metavar="TOPIC", help="[default: sensor-readings]")
@click.option("--rate", type=_POSITIVE, metavar="N", help="Send at most N messages a second.")
@click.option("--speed", type=_POSITIVE, metavar="N", help="Send at N times the file's own pace.")
@click.option(
    "--live",
    type=click.FloatRange(0.001, 86_400),
    metavar="SECONDS",
    help="Send a step every SECONDS, with the present as its time, after 256 steps of history.",
)
@click.option(
    "--gaps",
    type=click.FloatRange(0, 0.9),
    default=0.0,
    metavar="SHARE",
    help="Hide about this share of the values, such as 0.1, in single gaps and outages.",
)
@click.option(
    "--copies",
    type=click.IntRange(1, 100_000),
    default=1,
    metavar="N",
    help="Send each series N times, as NAME-1 to NAME-N, each with its own gaps.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds the gaps.")
@click.option("--config", "config_path", type=FILE, help="The TOML file; its [kafka] applies.")
@file_options
def command(
    file: Path,
    bootstrap_servers: str | None,
    input_topic: str | None,
    rate: float | None,
    speed: float | None,
    live: float | None,
    gaps: float,
    copies: int,
    seed: int,
    config_path: Path | None,
    reading: ReadOptions,
) -> None:
    """Send FILE to the input topic, in order of time and keyed by series.

    A file with no key column is one series, named after the file.
    """
    config = load_config(
        config_path, kafka={"bootstrap_servers": bootstrap_servers}, input={"topic": input_topic}
    )
    if not config.kafka.bootstrap_servers:
        raise click.UsageError("Missing option '--bootstrap-servers'.")
    if live and speed:
        raise click.UsageError("Give --live or --speed, not both.")

    from dts_stream.stream.replay import Plan, replay

    data, live_step_ms = read(file, reading), round((live or 0) * 1000)
    plan = Plan(gaps, copies, rate or math.inf, speed or math.inf, seed, live_step_ms)
    with progress("sending") as report:
        sent = replay(data, plan, config, report)
    click.echo(f"sent {sent:,} messages to {config.input.topic}", err=True)
