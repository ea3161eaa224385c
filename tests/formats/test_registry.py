"""The registry's login and TLS, and what a call does when it gets no schema."""

import base64
import logging
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.formats.registry import Registry, waiting_until
from tests.formats.registry import LocalRegistry
from tests.stream.checks import eventually
from tests.stream.test_security import certificate

SECRET = "made-up-for-this-test"


def client(registry, **settings):
    return Registry(load_config(registry={"url": registry.url, **settings}).registry)


@pytest.mark.parametrize("how", ["password", "token"])
def test_a_login_is_sent_and_a_wrong_one_is_an_error_that_does_not_show_it(
    how, monkeypatch, caplog
):
    basic = base64.b64encode(f"dts:{SECRET}".encode()).decode()
    settings = {how: {"env": "SECRET"}} | ({"username": "dts"} if how == "password" else {})
    caplog.set_level(logging.DEBUG)
    with closing(
        LocalRegistry(f"Bearer {SECRET}" if how == "token" else f"Basic {basic}")
    ) as local:
        local.add('"long"')
        monkeypatch.setenv("SECRET", SECRET)
        assert client(local, **settings).schema(1).text == '"long"'
        for wrong in (f"{SECRET}!", f"{SECRET}\nX-Header: 1"):
            monkeypatch.setenv("SECRET", wrong)
            with pytest.raises(DtsError, match="registry") as caught:
                client(local, **settings).schema(1)
            assert SECRET not in str(caught.value) + caplog.text


def test_tls_checks_the_server_and_shows_a_client_certificate(tmp_path):
    (server, server_pair), (own, own_pair) = (certificate(tmp_path, n) for n in ("server", "own"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=own)
    tls.load_cert_chain(server_pair)
    tls.verify_mode = ssl.CERT_REQUIRED
    with closing(LocalRegistry(tls=tls)) as local:
        assert client(local, ca_file=server, cert_file=own_pair).register("s", '"long"') == 1
        with pytest.raises(DtsError, match="is not trusted"):
            client(local, cert_file=own_pair).schema(1)


FAULTS = [
    (503, b""),
    (500, {"error_code": 50001}),
    (429, b""),
    (404, b"<html>no such backend</html>"),
    (200, b"<html>back soon</html>"),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_registrys_own_word_makes_a_schema_unknown(registry, fault):
    registry.add('"long"')
    asking = client(registry)
    asking.schema(1)
    registry.fault = fault
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(asking.schema, 1)
        try:
            eventually(lambda: len(registry.calls) > 2 or answer.done())
        finally:
            registry.fault = None
        assert answer.result().text == '"long"'


@pytest.mark.parametrize("fault", [(404, {"error_code": 404}), (200, b"<html>"), (302, b"")])
def test_a_url_that_is_no_registry_is_an_error_and_no_redirect_is_followed(registry, fault):
    registry.fault = fault
    with pytest.raises(DtsError, match=r"check registry\.url"):
        client(registry).schema(1)
    assert len(registry.calls) == 1


def test_a_stop_ends_the_wait(registry):
    registry.fault, stop = (503, b""), threading.Event()
    stop.set()
    with waiting_until(stop):
        client(registry).schema(1)
        pytest.fail("the block went on")


def test_a_subject_that_takes_no_such_schema_is_an_error(registry):
    client(registry).register("out-value", '"long"')
    with pytest.raises(DtsError, match=r"refused the schema for subjects/out-value.*incompatible"):
        client(registry).register("out-value", '"string"')
