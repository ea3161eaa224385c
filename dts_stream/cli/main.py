"""The entry point. Each command lives in a module of its name, which loads torch or Beam late."""

import gc
import importlib
import logging
import signal
import sys

import click

from dts_stream.errors import DtsError

COMMANDS = (
    "demo",
    "evaluate",
    "train",
    "fill",
    "forecast",
    "generate",
    "run",
    "tail",
    "fleet",
    "refill",
    "replay",
    "pretrain",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        return importlib.import_module(f"dts_stream.cli.{name}").command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dts-stream")
def cli() -> None:
    """Fill gaps in sensor streams and files, and say how sure each fill is.

    Start with `demo`, or with `evaluate` on an export of your own.
    """


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    # At its default threshold the collector runs all through imports and batches of records.
    gc.set_threshold(20_000)
    # Unwind as for Ctrl-C, so that no half-written file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        cli(prog_name="dts-stream")
    except (DtsError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    finally:
        # A last collection of torch's objects takes half a second. Triton complains without it.
        if "triton" not in sys.modules:
            gc.freeze()
