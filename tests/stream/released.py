"""Release 0.1.0 itself, from the repository's history, for the tests of upgrading from it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dts_stream import plant

COMMIT = "6eca125"
MODEL = Path(__file__).parents[1] / "model/released/format-1"
NAMES = {f"c{number}": name for number, name in enumerate(plant.CHANNELS)}
FIELDS = "".join(f'input.fields.{channel} = "{name}"\n' for channel, name in NAMES.items())


def extract(folder):
    command = ["git", "-C", Path(__file__).parents[2], "archive", COMMIT, "dts_stream"]
    archive = subprocess.run(command, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The options with which a process imports that release, and not this one."""
    folder = tmp_path_factory.mktemp("release")
    try:
        extract(folder)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this checkout lacks the commit {COMMIT}")
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}}
    subprocess.run([sys.executable, "-c", "import dts_stream.stream.ledger"], check=True, **options)
    return options


def measured(windows):
    """As `measurements`, under the plant's names for the model's channels."""
    from tests.stream.checks import measurements

    return {(*cell[:2], NAMES[cell[2]]): value for cell, value in measurements(windows).items()}
