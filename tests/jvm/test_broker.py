import subprocess
import sys
from contextlib import closing

import pytest
from kafka import KafkaProducer

from dts_stream.errors import DtsError
from dts_stream.jvm import broker
from dts_stream.jvm.java import fetch, free_port, missing_tools
from tests.services import unavailable


@pytest.mark.kafka
def test_the_throwaway_broker_serves_and_leaves_nothing_behind(tmp_path, monkeypatch):
    if missing := missing_tools(broker.ARTIFACTS):
        unavailable(missing)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    port = free_port()
    command = [sys.executable, "-m", "dts_stream.jvm.broker", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"127.0.0.1:{port}" in process.stdout.readline()
            with closing(KafkaProducer(bootstrap_servers=f"127.0.0.1:{port}")) as producer:
                assert producer.send("readings", b"{}").get(60).offset == 0
            second = subprocess.run(command, capture_output=True, text=True)
            assert second.returncode == 1 and "is in use" in second.stderr
        finally:
            process.terminate()
    assert process.returncode == 0 and not list(tmp_path.iterdir())


def test_a_machine_without_java_is_told_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DtsError, match="install Java"):
        fetch(broker.ARTIFACTS)
