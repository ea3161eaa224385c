"""The job, run from each built image. `__main__` starts these; the quick tests leave them out."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.beam.support import gappy
from tests.beam.test_dataflow import CLOUD
from tests.deploy.images.store import Store
from tests.stream.checks import Topics, eventually, given, measurements

POOL = 50000  # the port of `--worker_pool`


@pytest.fixture(scope="module")
def image():
    """Call it with an image's name, for the function that makes its command lines."""
    store = Store(os.environ["DTS_IMAGES"])
    with ExitStack() as mounted:
        yield lambda name: mounted.enter_context(store.runner(f"localhost/{name}"))


@pytest.fixture
def job(kafka, new_topic):
    """The arguments of a run with no model, whose output is checked after the test."""
    topics, sent = Topics(kafka, new_topic, 2), gappy(["a", "b"], range(200))
    topics.send(sent)
    yield "run", *topics.options, "--until-end"
    windows = topics.windows()
    flags = {flag for w in windows for cells in w["channels"].values() for flag in cells["flags"]}
    assert measurements(windows) == given(sent)
    assert "imputed" in flags and "fallback" not in flags
    assert topics.has_committed_all()


def run(command):
    return subprocess.run(command, capture_output=True, text=True)


def succeed(command):
    done = run(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("name", "user"),
    [("worker", 10001), ("flink-client", 10001), ("reports", 10001), ("dataflow", 0)],
)
def test_an_image_runs_as_its_user_on_a_read_only_root(image, name, user):
    done = run(image(name)("-c", "id -u && touch /tmp/a /var/tmp/a", entrypoint="sh"))
    assert int(done.stdout) == user
    assert done.stderr == "touch: cannot touch '/var/tmp/a': Read-only file system\n"


def test_the_worker_has_the_extras_and_nothing_for_reports_or_tests(image):
    wanted = ["aws_msk_iam_sasl_signer", "fastavro", "google.cloud.storage", "google.protobuf"]
    unwanted = ["dts_stream.jvm.broker", "hypothesis", "matplotlib", "pytest", "sklearn", "uv"]
    script = "import sys, importlib.util as u; print(*filter(u.find_spec, sys.argv[1:]))"
    command = image("worker")("-c", script, *wanted, *unwanted, entrypoint="python")
    assert succeed(command).split() == wanted


@pytest.mark.parametrize("name", ["worker", "reports"])
def test_the_embedded_job(image, job, name):
    succeed(image(name)(*job))


@pytest.mark.parametrize("name", ["worker", "dataflow"])
def test_the_flink_client_runs_the_job_on_workers_that_beams_boot_starts(image, job, name):
    flink = (
        "--runner=flink",
        "--environment_type=EXTERNAL",
        f"--environment_config=127.0.0.1:{POOL}",
    )
    with subprocess.Popen(image(name)("--worker_pool")) as pool:
        try:
            eventually(lambda: is_listening(POOL))
            succeed(image("flink-client")(*job, *flink))
        finally:
            pool.kill()
    eventually(lambda: not is_listening(POOL))


def test_a_job_that_asks_for_a_gpu_fails_without_one(image, kafka, new_topic):
    done = run(image("worker")("run", *Topics(kafka, new_topic).options, "--device=cuda"))
    assert done.returncode and done.stderr.startswith("error: the device cuda cannot be used")


def test_only_the_reports_image_writes_a_report(image, tmp_path):
    rows = gappy(["a"], range(600))
    lines = ["time,flow", *(f"{row['time']},{row.get('flow') or ''}" for row in rows)]
    (tmp_path / "data.csv").write_text("\n".join(lines))
    tmp_path.chmod(0o755)
    evaluate = "evaluate", "/mnt/data.csv", "--budget=0"
    report = *evaluate, "--report=/tmp/report.html"
    succeed(image("reports")(*report, data=tmp_path))
    succeed(image("worker")(*evaluate, data=tmp_path))
    assert "target reports" in run(image("worker")(*report, data=tmp_path)).stderr


def test_the_template_builds_its_job(image):
    launcher = "/opt/google/dataflow/python_template_launcher"
    parameters = "--bootstrap_servers=kafka.invalid:9092", "--sdk_container_image=dts-stream"
    arguments = "NO_GCE_CHECK=true", launcher, "--runner=DataflowRunner", "--dry_run", *CLOUD
    printed = succeed(image("dataflow")(*arguments, *parameters, entrypoint="env"))
    assert json.loads(printed)["type"] == "JOB_TYPE_STREAMING"
