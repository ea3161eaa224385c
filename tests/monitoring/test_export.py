import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from dts_stream.config import load_config
from dts_stream.config.metrics import MetricsConfig
from dts_stream.errors import DtsError
from dts_stream.jvm.java import free_port
from dts_stream.monitoring import export, metrics
from tests.monitoring.support import eventually, prometheus, running, scrape, server, tool, values

several_processes = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares a port")

WORKER = """
import json, sys
from dts_stream.config.metrics import MetricsConfig
from dts_stream.monitoring import export, metrics
export.start(MetricsConfig(**json.loads(sys.argv[2])))
metrics.consumed(int(sys.argv[1]), 0)
metrics.latency([0.1])
print("started", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def worker():
    """Start a process that has read this many messages, and that ends when its input closes."""

    def start(messages, wait=True, **config):
        command = sys.executable, "-c", WORKER, messages, json.dumps(config)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = stack.enter_context(running(*command, **pipes))
        assert not wait or process.stdout.readline(), process.stderr.read()
        return process

    with ExitStack() as stack:
        yield start


def messages_become(port, expected):
    def check():
        assert values(scrape(port), "dts_messages_total") == expected

    eventually(check)


@several_processes
def test_one_port_counts_every_process_on_the_host(worker):
    port = free_port()
    for messages in (1, 20, 300):
        worker(messages, wait=False, port=port)
    messages_become(port, [1, 20, 300])
    families = scrape(port)
    assert values(families, "dts_window_latency_seconds_count") == [1, 1, 1]
    assert len({family.name for family in families}) == len(families)
    assert {s.labels["worker"] for family in families for s in family.samples} == {"0", "1", "2"}


@several_processes
def test_a_killed_process_hands_on_the_port_and_leaves_no_numbers(worker):
    port = free_port()
    first = worker(1, port=port)
    worker(20, port=port)
    first.kill()
    messages_become(port, [20])
    worker(300, port=port)
    assert values(scrape(port), "dts_messages_total", worker="0") == [300]


@several_processes
def test_pipelines_that_share_a_port_stay_apart(worker):
    port = free_port()
    worker(7, port=port)
    export.start(MetricsConfig(port=port), "other")
    assert values(scrape(port), "dts_messages_total", group="dts-stream") == [7]
    assert values(scrape(port), "dts_messages_total", group="other") == [0]


def test_every_process_refuses_a_port_that_another_program_holds(worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for process in [worker(1, wait=False, port=port) for _ in range(3)]:
            assert f"cannot serve metrics on 127.0.0.1:{port}" in process.communicate()[1]
        with pytest.raises(DtsError, match="--metrics-port"):
            export.start(MetricsConfig(port=port))
    export.start(MetricsConfig(port=port))
    assert values(scrape(port), "dts_messages_total", worker="0") == [0]


def test_starting_again_keeps_a_run_but_a_new_run_starts_from_zero():
    config = MetricsConfig(port=free_port())
    export.start(config)
    metrics.consumed(5, 9)
    export.start(config)
    assert values(scrape(config.port), "dts_messages_total") == [5]
    export.stop()
    export.start(config)
    assert values(scrape(config.port), "dts_messages_total") == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_the_port_binds_to_one_loopback_address_unless_configured():
    export.start(MetricsConfig(port=(port := free_port())))
    # This would clash with a port bound to every interface.
    socket.create_server(("127.0.0.2", port)).close()
    assert scrape(port)


@pytest.mark.parametrize(
    "setting",
    [
        {"port": 70000},
        {"host": ""},
        {"audit_share": 2},
        {"push_interval_s": 0},
        {"push_url": "gateway:9091"},
        {"push_url": "http://gateway:port"},
        {"push_url": "http://user:hunter2@gateway:9091"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(DtsError, match=next(iter(setting))) as error:
        load_config(metrics=setting)
    assert "hunter2" not in str(error.value)


def test_an_absent_gateway_is_logged_and_stops_nothing(caplog):
    config = MetricsConfig(port=free_port(), push_url=f"http://127.0.0.1:{free_port()}")
    export.start(config)

    def logged():
        assert "cannot push metrics" in caplog.text

    eventually(logged)
    assert scrape(config.port)


@several_processes
@pytest.mark.monitoring
def test_prometheus_follows_pushing_workers_as_they_come_and_go(worker, tmp_path):
    def becomes(expected):
        assert query("sum(dts_messages_total) or vector(0)") == [expected]

    program = tool("pushgateway", "prometheus-pushgateway")
    with (
        server(program, "--persistence.file=") as gateway,
        prometheus(tmp_path, gateway, honor_labels=True) as query,
    ):
        push = {"port": 0, "push_url": f"http://{gateway}", "push_interval_s": 0.2}
        stays, dies = worker(1, **push), worker(20, **push)
        eventually(lambda: becomes(21))
        dies.kill()
        eventually(lambda: becomes(1))
        stays.communicate()
        eventually(lambda: becomes(0))
