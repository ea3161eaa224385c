"""What is refused before a job starts, and the programs that users copy."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from dts_stream import DtsError, Model, plant
from dts_stream.beam.flink import root_cause
from dts_stream.beam.launch import Launch
from dts_stream.cli.demo import command as demo
from tests.beam.support import gappy
from tests.stream.checks import cli, given, measurements

PIPELINES = Path(__file__).parents[2] / "pipelines"


@pytest.fixture
def program(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(PIPELINES / name), run_name="__main__")

    return run


@pytest.mark.parametrize(
    ("given_name", "name"),
    [
        ("direct", "direct"),
        ("DirectRunner", "direct"),
        ("FLINK", "flink"),
        ("FlinkRunner", "flink"),
    ],
)
def test_runners_go_by_the_names_that_users_type(given_name, name):
    assert Launch(given_name, endless=False).runner == name


@pytest.mark.parametrize(
    ("runner", "args", "complaint"),
    [
        ("direct", [], "--until-end"),
        ("fink", [], "must be embedded, direct, flink"),
        ("flink", ["--paralelism=4"], "has --paralelism"),
        ("flink", ["--dry_run"], "needs --runner dataflow"),
        ("prism", [], "not on the PATH"),
        ("portable", [], "--job_endpoint"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(runner, args, complaint, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DtsError, match=complaint):
        Launch(runner, args, endless=True)


def test_a_flink_failure_is_told_by_its_root_cause():
    java = "a.Outer: failed\n\tat a.B\nCaused by: a.Middle: no\n\tat a.C\nCaused by: a.Root: full\n"
    python = (
        "a.Outer: Traceback (most recent call last):\n  File 'x'\n    f()\n"
        "dts_stream.errors.DtsError: no such model\n\n\tat a.B\n"
    )
    assert (root_cause(java), root_cause(python)) == ("a.Root: full", "no such model")


def test_the_demo_says_that_its_plant_is_simulated_and_changes_no_measurement():
    result = subprocess.run(cli("demo", "--budget", 2), capture_output=True, text=True)
    assert result.returncode == 0 and result.stderr.endswith("through Beam ...\n"), result.stderr
    assert "simulated" in result.stdout and "measured values, 0 changed" in result.stdout
    assert "imputed" in result.stdout and "vs linear" in result.stdout


def test_the_demo_takes_a_file_with_awkward_names_and_dates(tmp_path):
    times = pd.date_range("1965-03-01 00:07", periods=600, freq="h", name="Date")
    frame = pd.DataFrame(plant.simulate(600), times, ["series", "a.b", "T (°C)", "power"])
    frame.to_csv(tmp_path / "old.csv")
    arguments = [str(tmp_path / "old.csv"), "--budget", "1"]
    result = CliRunner().invoke(demo, arguments, catch_exceptions=False)
    assert "measured values, 0 changed" in result.stdout and "1965-03-" in result.stdout
    assert all(repr(name) in result.stdout.rpartition("Mean absolute")[2] for name in frame)


def test_the_manuals_example_runs(model_dir, tmp_path, monkeypatch, capsys):
    manual = (PIPELINES.parent / "docs" / "beam.md").read_text()
    (tmp_path / "model").symlink_to(model_dir)
    monkeypatch.chdir(tmp_path)
    exec(manual.split("```python")[1].split("```")[0], {})
    assert "'measured', 'imputed', 'measured'" in capsys.readouterr().out


def test_the_example_with_a_source_of_ones_own(program, model_dir, tmp_path, capsys):
    lines = [json.dumps(message) for message in gappy(["a"], range(64))]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, "junk"]))
    program("own_source.py", model_dir, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    estimates = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert len(estimates) and estimates["values"].between(estimates.lo, estimates.hi).all()
    assert "bad_json" in capsys.readouterr().out


def test_the_backfill_fills_each_file_and_names_the_one_that_fails(program, model_dir, tmp_path):
    for name in "ab":
        frame = pd.DataFrame(gappy([name], range(100))).drop(columns="series")
        frame["time"] = pd.to_datetime(frame["time"], unit="ms")
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "junk.csv").write_text("no,table\n")
    out = tmp_path / "filled"
    with pytest.raises(SystemExit, match="1 of 3 files failed"):
        program(
            "backfill_files.py", "--model", model_dir, "--input", tmp_path / "*.csv", "--out", out
        )
    assert {file.name for file in out.iterdir()} == {"a.csv.parquet", "b.csv.parquet", "failed.txt"}
    assert "junk.csv" in (out / "failed.txt").read_text()
    Model.load(model_dir).fill_file(tmp_path / "b.csv", tmp_path / "b.parquet")
    filled = pd.read_parquet(out / "b.csv.parquet")
    pd.testing.assert_frame_equal(filled, pd.read_parquet(tmp_path / "b.parquet"))


@pytest.mark.kafka
def test_the_kafka_example(program, model_dir, topics, tmp_path):
    topics, sent, settings = topics(), gappy(["a"], range(64)), tmp_path / "settings.toml"
    topics.send(sent)
    settings.write_text(
        f"kafka = {{ bootstrap_servers = '{topics.address}', group = '{topics.group}' }}\n"
        f"input.topic = '{topics.input}'\noutput.topic = '{topics.output}'\nmetrics.port = 0\n"
    )
    options = "--config", settings, "--runner", "direct", "--until-end"
    program("kafka_to_kafka.py", "--model", model_dir, *options)
    assert measurements(topics.windows()) == given(sent)


HOST_PROGRAM = """
import logging, threading

def settings():
    names = "", "apache_beam", "apache_beam.runners.common", "kafka.net.selector"
    loggers = map(logging.getLogger, names)
    return threading.excepthook, [(l.level, l.handlers[:], l.filters[:]) for l in loggers]

before = settings()
from dts_stream.beam.launch import Launch
import apache_beam as beam

assert settings() == before, settings()
with Launch("direct", endless=False).pipeline() as pipeline:
    pipeline | beam.Create([1])
assert settings() == before, settings()
"""


def test_importing_and_launching_leave_the_host_programs_logging_alone():
    done = subprocess.run([sys.executable, "-c", HOST_PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
