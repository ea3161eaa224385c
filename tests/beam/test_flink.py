"""`dts-stream run --runner flink` on a real Flink and a real broker."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack

import psutil
import pytest

from dts_stream import DtsError
from dts_stream.beam.launch import run_pipeline
from dts_stream.jvm import flink
from dts_stream.jvm.java import fetch, free_port, missing_tools
from dts_stream.stream.worker import run_worker
from tests.beam.support import WORKER, assert_same, gappy, revisions
from tests.services import unavailable
from tests.stream import live as devices
from tests.stream.checks import (
    QUICK_STEP_MS,
    cli,
    eventually,
    given,
    highest,
    measurements,
    messages,
    own_lines,
    scrape,
)
from tests.stream.released import FIELDS, MODEL, measured

pytestmark = pytest.mark.flink

SERIES = [f"pump-{n}" for n in range(12)]


class Run:
    """The command in a process of its own, with a local Flink."""

    def __init__(self, folder, model, topics, *options, settings="", **process):
        self.log, self.rest_port, self.metrics_port = folder / "run.log", free_port(), free_port()
        (folder / "settings.toml").write_text(f"kafka.commit_s = 1\n{settings}")
        arguments = [
            *("run", "--model", model, *topics.options, "--config", folder / "settings.toml"),
            *("--metrics-port", self.metrics_port, "--runner", "flink"),
            *("--checkpointing_interval=1000", f"--flink_conf=rest.bind-port={self.rest_port}"),
        ]
        with self.log.open("w") as log:
            self.process = psutil.Popen(cli(*arguments, *options), stderr=log, **process)

    def until(self, check):
        def alive_and_done():
            assert self.process.poll() is None, self.log.read_text()
            return check()

        return eventually(alive_and_done, 240)

    def job(self, path="", post=None):
        def ask(path, body=None):
            data = body and json.dumps(body).encode()
            with urllib.request.urlopen(f"http://127.0.0.1:{self.rest_port}{path}", data) as reply:
                return json.load(reply)

        return ask(f"/jobs/{ask('/jobs')['jobs'][0]['id']}{path}", post)

    def savepoint(self, folder):
        request = self.job("/savepoints", {"target-directory": folder.as_uri()})["request-id"]
        return self.until(lambda: self.job(f"/savepoints/{request}").get("operation"))["location"]

    def end(self, how):
        """Send the signal, and see that no JVM stays behind. Gives the exit status."""
        children = self.process.children(recursive=True)
        assert any(child.name() == "java" for child in children)
        self.process.send_signal(how)
        status = self.process.wait(60)
        eventually(lambda: not any(map(_running, children)), 30)
        return status


def _running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def stack():
    with ExitStack() as running:
        yield running


@pytest.fixture
def start(tmp_path_factory, stack):
    if missing := missing_tools(flink.ARTIFACTS):
        unavailable(f"no Flink: {missing}")
    fetch(flink.ARTIFACTS)

    def run(*arguments, **options):
        started = Run(tmp_path_factory.mktemp("run"), *arguments, **options)
        stack.callback(lambda: started.process.poll() is None and started.process.kill())
        return started

    return run


def test_output_equals_the_embedded_workers_and_fill(start, fleet, topics):
    ours, theirs = topics(3), topics(3)
    fleet.send(ours)
    run = start(fleet.model, ours, "--until-end", "--parallelism=2")
    assert run.process.wait(300) == 0 and own_lines(run.log.read_text()) == []
    fleet.check(ours.windows())
    config = theirs.config(input={"topic": ours.input})
    run_worker(str(fleet.model), config, True, threading.Event())
    assert_same(ours.windows(), theirs.windows())


def test_a_timer_flushes_a_silent_series_and_its_expiry_outlasts_the_run(
    start, quick_model, topics
):
    topics, sent = topics(), messages("quiet", range(70), QUICK_STEP_MS)
    topics.send(sent)
    run = start(quick_model, topics, settings="limits.expire_s = 8")
    run.until(lambda: len(revisions(topics.windows())) == 4)
    windows = highest(topics.windows())
    assert measurements(windows.values()) == given(sent)
    flags = [f for _, w in sorted(windows.items()) for f in w["channels"]["flow"]["flags"]]
    assert flags == ["measured"] * 70 + ["imputed"] * 48 + ["missing"] * 10
    seen = scrape(run.metrics_port)
    assert seen["dts_window_latency_seconds_count"] >= 4 and seen["dts_guidance_strength_count"]
    assert {vertex["parallelism"] for vertex in run.job()["vertices"]} == {1}
    assert run.job("/checkpoints")["counts"]["completed"]
    sockets = (s for p in (run.process, *run.process.children()) for s in p.net_connections("tcp"))
    listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert len(listening) > 5 and {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}

    run.until(topics.has_committed_all)
    assert run.end(signal.SIGTERM) == 0
    assert own_lines(run.log.read_text()) == ["INFO stopping"]

    back = messages("quiet", [100, 101], QUICK_STEP_MS)
    topics.send(back)
    run_pipeline(str(quick_model), topics.config(), "direct", [], until_end=True)
    assert measurements(topics.windows()) == given(sent + back)


def test_live_rows_go_out_and_final_rows_outrank_them(start, live_model, topics):
    topics = topics(2)
    live = f"live-{topics.input}"
    run = start(live_model, topics, "--live-topic", live, settings=devices.SETTINGS)
    run.until(topics.committed)
    sent = devices.report(topics, lambda: devices.has_every_sort(devices.live_rows(topics, live)))
    run.until(lambda: devices.is_settled(devices.live_rows(topics, live), topics.windows()))
    run.until(topics.has_committed_all)
    assert scrape(run.metrics_port)["dts_live_wait_seconds_count"]
    assert run.end(signal.SIGTERM) == 0
    devices.check(devices.live_rows(topics, live), topics.windows(), sent)


def test_a_killed_worker_a_savepoint_and_a_killed_run_lose_nothing(
    start, stack, model_dir, topics, until_end, tmp_path
):
    parts = iter([gappy(SERIES, range(first, first + 90)) for first in range(0, 630, 90)])
    whole, topics, pool = topics(), topics(), str(free_port())

    def send():
        part = next(parts)
        topics.send(part)
        whole.send(part)

    def new_worker():
        process = subprocess.Popen([sys.executable, "-c", WORKER, pool], stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        process.stdout.readline()
        return process

    worker = new_worker()
    external = "--environment_type=EXTERNAL", f"--environment_config=127.0.0.1:{pool}"
    send()
    run = start(model_dir, topics, *external, "--parallelism=2")
    run.until(topics.has_committed_all)
    taken = run.job("/checkpoints")["counts"]["total"]
    run.until(lambda: run.job("/checkpoints")["counts"]["completed"] > taken)

    send()
    worker.kill()
    new_worker()
    send()
    run.until(topics.has_committed_all)
    assert run.job("/checkpoints")["counts"]["restored"]
    run.until(lambda: "Flink restarts the job" in run.log.read_text())

    saved = run.savepoint(tmp_path)
    send()
    run.until(topics.has_committed_all)
    assert run.end(signal.SIGTERM) == 0
    topics.delete_input()
    send()
    run = start(model_dir, topics, *external, f"--savepoint_path={saved}", "--parallelism=3")
    run.until(topics.has_committed_all)
    assert run.job("/checkpoints")["latest"]["restored"]["is_savepoint"]

    send()
    time.sleep(0.2)
    run.end(signal.SIGKILL)
    send()
    run_pipeline(str(model_dir), topics.config(), "direct", [], until_end=True)
    until_end(whole.config())
    assert_same(topics.windows(), whole.windows())
    assert not topics.dead_letters()


def test_a_savepoint_of_release_0_1_goes_on_from_the_groups_commits(
    start, release, topics, tmp_path
):
    topics, sent = topics(2), gappy(SERIES, range(700))
    topics.send(sent[: len(sent) // 2])
    run = start(MODEL, topics, settings=FIELDS, **release)
    run.until(lambda: len(topics.committed()) == 2 and len(topics.windows()) >= 12 * 10)
    saved = run.savepoint(tmp_path)
    assert run.end(signal.SIGTERM) == 0
    topics.send(sent[len(sent) // 2 :])
    run = start(MODEL, topics, f"--savepoint_path={saved}", settings=FIELDS)
    run.until(topics.has_committed_all)
    assert run.job("/checkpoints")["latest"]["restored"]["is_savepoint"]

    with topics.admin() as admin:
        admin.create_partitions({topics.input: 4})
    eventually(lambda: len(topics.ends()) == 4)
    more = gappy(SERIES, range(700, 800))
    topics.send(more)
    run.until(topics.has_committed_all)
    assert given(sent).items() <= measured(topics.windows()).items() <= given(sent + more).items()
    assert run.end(signal.SIGTERM) == 0 and not topics.dead_letters()


def test_a_job_that_cannot_work_ends_with_one_line(start, model_dir, topics, tmp_path):
    damaged = shutil.copytree(model_dir, tmp_path / "model")
    (damaged / "weights.safetensors").write_bytes(b"")
    run = start(damaged, topics(), "--checkpointing_interval=60000")
    assert run.process.wait(300) == 1
    (line,) = own_lines(run.log.read_text())
    assert line.startswith("error: ") and "damaged" in line


def test_a_cluster_that_does_not_answer_gives_one_line(model_dir, topics):
    with socket.socket() as closed, pytest.raises(DtsError, match="no Flink answers"):
        closed.bind(("127.0.0.1", 0))
        address = f"--flink_master=127.0.0.1:{closed.getsockname()[1]}"
        run_pipeline(str(model_dir), topics().config(), "flink", [address], until_end=False)
