"""`dts-stream run`: Kafka to Kafka, on the embedded worker or a Beam runner."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

import click

from dts_stream.cli.options import FILE, device_option
from dts_stream.config import Config, load_config

KAFKA_LOG_S = 10.0


_OPTIONS = (
    click.option(
        "--model",
        multiple=True,
        metavar="MODEL",
        help="A folder that `train` wrote; may be repeated. "
        "With none, each series' step and channels are discovered.",
    ),
    click.option("--bootstrap-servers", metavar="HOST:PORT", help="The Kafka brokers."),
    click.option("--input-topic", metavar="TOPIC", help="[default: sensor-readings]"),
    click.option("--output-topic", metavar="TOPIC", help="[default: filled-series]"),
    click.option("--dead-letter-topic", metavar="TOPIC", help="[default: dead-letters]"),
    click.option("--window", type=int, metavar="STEPS", help="A window's length.  [default: 32]"),
    click.option(
        "--lookahead",
        type=int,
        metavar="STEPS",
        help="How far past its end a window sees, and so waits.  [default: 16]",
    ),
    click.option(
        "--horizon",
        type=int,
        metavar="STEPS",
        help="A forecast's length; 0 for none.  [default: 12]",
    ),
    device_option,
    click.option("--config", type=FILE, help="Settings in TOML. Options override them."),
)
group_option = click.option(
    "--group", metavar="NAME", help="The consumer group.  [default: dts-stream]"
)


def stream_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def stream_config(given: dict[str, Any]) -> Config:
    output = {"topic": given["output_topic"]}
    config = load_config(
        given["config"],
        kafka={key: given.get(key) for key in ("bootstrap_servers", "group")},
        input={"topic": given["input_topic"]},
        output=output | {key: given.get(key) for key in ("dead_letter_topic", "live_topic")},
        windows={key: given.get(key) for key in ("window", "lookahead", "horizon", "lateness")},
        model={"device": given["device"]},
        metrics={"port": given.get("metrics_port")},
    )
    if not config.kafka.bootstrap_servers:
        raise click.UsageError("Missing option '--bootstrap-servers'.")
    return config


@click.command(context_settings={"ignore_unknown_options": True})
@stream_options
@group_option
@click.option(
    "--live-topic", metavar="TOPIC", help="Also write a row for each step, as soon as it is due."
)
@click.option("--metrics-port", type=int, metavar="PORT", help="0 for none.  [default: 9464]")
@click.option(
    "--lateness",
    type=int,
    metavar="STEPS",
    help="How late a reading may always be.  [default: 10,000, or 7 days if that is less]",
)
@click.option("--runner", metavar="NAME", help="Run the Beam pipeline, on flink or dataflow, say.")
@click.option("--until-end", is_flag=True, help="Read to the present end offsets, flush and exit.")
@click.argument("beam_options", nargs=-1, type=click.UNPROCESSED)
def command(
    model: tuple[str, ...],
    runner: str | None,
    until_end: bool,
    beam_options: tuple[str, ...],
    **given: Any,
) -> None:
    """Fill the gaps in a Kafka topic, and publish windows with forecasts.

    It runs in this process unless --runner names a Beam runner, which takes any further options.
    A new group starts at the earliest offset.
    """
    config = stream_config(given)
    logging.getLogger("dts_stream").setLevel(logging.INFO)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_KafkaThrottle())
    if runner and runner != "embedded":
        from dts_stream.beam.launch import run_pipeline

        run_pipeline(model, config, runner, list(beam_options), until_end)
    elif beam_options:
        name = beam_options[0].partition("=")[0]
        raise click.UsageError(f"No such option: {name}. Beam options need --runner.")
    else:
        _run_embedded(model, config, until_end)


class _KafkaThrottle(logging.Filter):
    """While a broker is away, the client logs every attempt to reach it, some with tracebacks."""

    _next_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("kafka.") or record.levelno < logging.WARNING:
            return True
        if time.monotonic() < self._next_at:
            return False
        cause = f" {type(record.exc_info[1]).__name__}" if record.exc_info else ""
        record.msg, record.args = f"Kafka client: {record.getMessage()}{cause}", ()
        self._next_at, record.exc_info = time.monotonic() + KAFKA_LOG_S, None
        return True


def _run_embedded(models: tuple[str, ...], config: Config, until_end: bool) -> None:
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)

    from dts_stream.stream.worker import run_worker

    run_worker(models, config, until_end, stop)
