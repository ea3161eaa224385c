"""The Flex Template's entry point: its parameters become the options of `dts-stream run`."""

import sys
import tempfile
from pathlib import Path

from dts_stream.beam.worker import read_bytes
from dts_stream.cli.main import main
from dts_stream.cli.run import command

OURS = {name.replace("-", "_"): name for option in command.params for name in option.opts}


def translate(argument: str, scratch: str) -> list[str]:
    name, equals, value = argument.partition("=")
    if name == "--gpu":
        accelerator = f"type:{value};count:1;install-nvidia-driver"
        return [f"--dataflow_service_options=worker_accelerator={accelerator}"]
    if name == "--config":
        local = Path(scratch, "config.toml")
        local.write_bytes(read_bytes(value))
        value = str(local)
    return [OURS.get(name.replace("-", "_"), name) + equals + value]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.argv[1:] = [
            "run",
            *(each for given in sys.argv[1:] for each in translate(given, folder)),
        ]
        main()
