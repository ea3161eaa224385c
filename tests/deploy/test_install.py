"""What an install fetches, and what a worker imports."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.beam.support import gappy
from tests.monitoring.support import DEPLOY, tool
from tests.stream.checks import Topics, given, measurements

# Beam itself imports pandas and Arrow where they are installed.
NOT_FOR_WORKERS = [
    *("bs4", "matplotlib", "openpyxl", "polars", "pytest", "python_calamine", "sklearn"),
    *("dts_stream.backtest", "dts_stream.formats.files.tables", "dts_stream.jvm.broker"),
    "dts_stream.plotting",
]
WORKER = """
import atexit, sys
from dts_stream.cli.main import main

atexit.register(lambda: print(*sys.modules))
main()
"""


@pytest.mark.kafka
@pytest.mark.parametrize(
    ("runner", "more"), [("embedded", ["pandas", "apache_beam"]), ("direct", [])]
)
def test_a_worker_imports_nothing_for_files_reports_or_tests(kafka, new_topic, runner, more):
    topics, sent = Topics(kafka, new_topic), gappy(["a"], range(64))
    topics.send(sent)
    run = "run", *topics.options, "--metrics-port=0", "--until-end", f"--runner={runner}"
    imported = subprocess.check_output([sys.executable, "-c", WORKER, *run], text=True).split()
    assert measurements(topics.windows()) == given(sent) and "torch" in imported
    assert not {*NOT_FOR_WORKERS, *more}.intersection(imported)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("system", "driver", "uv_status", "tries_cpu"),
    [
        ("Linux", False, 0, True),
        ("Linux", False, 2, True),
        ("Linux", True, 0, False),
        ("Darwin", False, 0, False),
    ],
)
def test_make_asks_for_the_cpu_build_where_it_helps_and_goes_on_without(
    tmp_path, system, driver, uv_status, tries_cpu
):
    """The installers only note their arguments, so nothing is fetched."""
    script(tmp_path / ".venv/bin/python", 'echo "$@" >> calls')
    script(tmp_path / ".venv/bin/uv", f'echo "$@" >> calls; exit {uv_status}')
    script(tmp_path / "bin/uname", f"echo {system}")
    if driver:
        script(tmp_path / "bin/nvidia-smi", "")
    (tmp_path / "bin/touch").symlink_to(tool("touch"))
    (tmp_path / "pyproject.toml").touch()
    make = tool("make"), "-f", DEPLOY.parent / "Makefile", ".venv/.installed"
    subprocess.run(make, cwd=tmp_path, env={"PATH": str(tmp_path / "bin")}, check=True)
    *before, last = Path(tmp_path, "calls").read_text().splitlines()
    assert any("--torch-backend cpu" in call for call in before) == tries_cpu
    assert last == "-m pip install --editable ."
