"""Secrets and certificates from a bucket and from Secret Manager, by the clouds' own libraries."""

import logging
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from dts_stream import leases, secrets
from dts_stream.config import load_config
from dts_stream.config.secret import Secret
from dts_stream.errors import DtsError
from tests.stream import cloud as stand_in
from tests.stream.checks import eventually
from tests.stream.test_security import PASSWORD, certificate

NAME = "projects/example-project/secrets/kafka"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with stand_in.running(tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("secret", "place"),
    [
        (Secret(secret_manager=NAME), f"{NAME}/versions/latest"),
        (Secret(secret_manager=f"{NAME}/versions/3"), f"{NAME}/versions/3"),
        (Secret(file="s3://bucket/password"), "bucket/password"),
        (Secret(file="gs://bucket/password"), "bucket/password"),
    ],
)
def test_a_remote_secret_is_read_once_and_never_logged(cloud, secret, place, caplog):
    caplog.set_level(logging.DEBUG)
    cloud.stored[place] = f"{PASSWORD}\n".encode()
    assert secrets.reveal(secret) == PASSWORD
    cloud.asked.clear()
    assert secrets.reveal(secret) == PASSWORD and not cloud.asked
    hidden = PASSWORD, stand_in.encoded(PASSWORD.encode())[:20], stand_in.GOOGLE_TOKEN, "Signature"
    assert not any(each in caplog.text for each in hidden)


def test_a_new_version_is_taken_up_and_an_outage_keeps_the_last(cloud, monkeypatch, caplog):
    monkeypatch.setattr(secrets, "REMOTE_KEPT_S", 0)
    secret, seen = Secret(secret_manager=NAME), []
    for cloud.stored[f"{NAME}/versions/latest"], cloud.away in (b"a", 0), (b"b", 0), (b"c", 1):
        seen.append(secrets.reveal(secret))
    assert seen == ["a", "b", "b"] and "status 503" in caplog.text


def test_a_bucket_that_does_not_answer_holds_nothing_up(cloud, monkeypatch):
    monkeypatch.setattr(secrets, "REMOTE_KEPT_S", 0)
    secret, cloud.stored["bucket/password"] = Secret(file="s3://bucket/password"), b"old"
    assert secrets.reveal(secret) == "old"
    monkeypatch.setattr(secrets, "FILE_TIMEOUT_S", 0.01)
    monkeypatch.setattr(leases, "_RETRY_S", (0, 0))
    with cloud.stall:
        cloud.stored["bucket/password"] = b"new"
        assert secrets.reveal(secret) == "old"
    eventually(lambda: secrets.reveal(secret) == "new")


@pytest.mark.parametrize(
    "secret",
    [Secret(secret_manager=NAME), Secret(file="s3://bucket/none"), Secret(file="odd://a/b")],
)
def test_a_secret_that_is_not_there_is_named(cloud, secret):
    with pytest.raises(DtsError, match=f"cannot read .*{secret}"):
        secrets.reveal(secret)


def test_remote_certificates_make_a_mutual_handshake_and_leave_no_copy(
    cloud, tmp_path, monkeypatch
):
    server_cert, server_pem = certificate(tmp_path, "server")
    cert, pem = certificate(tmp_path, "client")
    cloud.stored["bucket/ca.pem"] = Path(server_cert).read_bytes()
    cloud.stored[f"{NAME}/versions/latest"] = Path(pem).read_bytes()
    monkeypatch.setenv("CERT", Path(cert).read_text())
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    ours = secrets.tls_context(
        "s3://bucket/ca.pem", Secret(env="CERT"), Secret(secret_manager=NAME), None
    )
    assert not list(scratch.iterdir())

    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    theirs.load_cert_chain(server_pem)
    theirs.verify_mode = ssl.CERT_REQUIRED
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ours.wrap_bio(down, up, server_hostname="127.0.0.1")
    server = theirs.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    assert client.getpeercert() and server.getpeercert()


@pytest.mark.parametrize(
    "kafka",
    [
        {"key_file": f"-----BEGIN PRIVATE KEY-----\n{PASSWORD}"},
        {"key_password": {"secret_manager": PASSWORD}},
        {"key_password": {"env": "A", "file": PASSWORD}},
    ],
)
def test_a_secret_in_place_of_its_source_is_refused_and_not_quoted(kafka):
    with pytest.raises(DtsError) as refusal:
        load_config(kafka=kafka)
    assert PASSWORD not in str(refusal.value)
