import logging
import pickle
import subprocess
from contextlib import closing
from pathlib import Path
from shutil import which

import pytest
from kafka import KafkaAdminClient

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.jvm.java import free_port
from dts_stream.stream import clients
from tests.services import unavailable
from tests.stream.checks import Topics, given, measurements, messages

PASSWORD = "made-up-for-this-test"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_MS", 4000)


def certificate(folder: Path, name):
    """A self-signed certificate for loopback, and a file of it with its key."""
    if not which("openssl"):
        unavailable("no openssl to make a certificate with")
    cert, key, both = (folder / f"{name}.{kind}" for kind in ("crt", "key", "pem"))
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 2 -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    both.write_text(key.read_text() + cert.read_text())
    return str(cert), str(both)


@pytest.mark.kafka
def test_tls_with_sasl_works_refuses_strangers_and_keeps_the_password_out_of_sight(
    private_kafka, until_end, tmp_path, monkeypatch, caplog
):
    cert, keystore = certificate(tmp_path, "broker")
    module, listener = "org.apache.kafka.common.security", "listener.name.sasl_ssl"
    broker = private_kafka(
        protocols=["SASL_SSL"],
        format_args=["--add-scram", f"SCRAM-SHA-512=[name=dts,password={PASSWORD}]"],
        properties={
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            f"{listener}.plain.sasl.jaas.config": (
                f'{module}.plain.PlainLoginModule required user_dts="{PASSWORD}";'
            ),
            f"{listener}.scram-sha-512.sasl.jaas.config": (
                f"{module}.scram.ScramLoginModule required;"
            ),
        },
    )
    topics, sent = Topics(broker.address, lambda _, name: name), messages("a", range(20))
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.create_topics([topics.input], wait_for_metadata=True)
    monkeypatch.setenv("KAFKA_PASSWORD", PASSWORD)
    monkeypatch.setenv("WRONG_PASSWORD", "another")
    (tmp_path / "password").write_text(PASSWORD + "\n")
    secure = {
        "bootstrap_servers": broker.addresses["SASL_SSL"],
        "security_protocol": "SASL_SSL",
        "ca_file": cert,
        "username": "dts",
        "password": {"env": "KAFKA_PASSWORD"},
    }
    scram = {"sasl_mechanism": "SCRAM-SHA-512", "password": {"file": str(tmp_path / "password")}}
    caplog.set_level(logging.DEBUG)
    for part, change in ((sent[:10], {}), (sent[10:], scram)):
        topics.send(part)
        config = topics.config(kafka=secure | change)
        until_end(config)
        assert PASSWORD.encode() not in pickle.dumps(config)
    assert measurements(topics.windows()) == given(sent)

    for change, cause in (
        ({"password": {"env": "WRONG_PASSWORD"}}, "username and password"),
        ({"ca_file": certificate(tmp_path, "stranger")[0]}, "certificate verify failed"),
    ):
        with pytest.raises(DtsError, match=cause):
            until_end(topics.config(kafka=secure | change))
    assert "kafka" in caplog.text and PASSWORD not in caplog.text


def test_a_password_written_into_the_config_is_refused_and_not_quoted():
    with pytest.raises(DtsError, match="password") as refusal:
        load_config(kafka={"security_protocol": "SASL_SSL", "username": "a", "password": PASSWORD})
    assert PASSWORD not in str(refusal.value)


def test_a_broker_that_does_not_answer_gives_one_line(caplog):
    config = load_config(kafka={"bootstrap_servers": f"127.0.0.1:{free_port()}"})
    with pytest.raises(DtsError, match=config.kafka.bootstrap_servers):
        clients.check_topics(config.kafka)
    assert not caplog.records
