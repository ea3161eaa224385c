"""Secrets and certificates. They are read on the worker that needs them, and go no further."""

import math
import os
import ssl
import tempfile
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from dts_stream import clouds
from dts_stream.config.secret import Secret
from dts_stream.errors import DtsError
from dts_stream.leases import Lease

# A job makes new clients every few seconds, and a service counts and bills each read.
REMOTE_KEPT_S = 300.0
FILE_TIMEOUT_S = 30.0  # the first read also loads a cloud's library and logs in


def reveal(secret: str | Secret | None) -> str | None:
    """The value that a `Secret` points to. Plain text and None pass through."""
    if not isinstance(secret, Secret):
        return secret
    try:
        value = _read(secret).decode()
    except UnicodeError:
        raise DtsError(f"the secret in {secret} is not UTF-8 text") from None
    return value if secret.env else value.rstrip("\r\n")


def tls_context(
    ca_file: str | Secret | None,
    cert_file: str | Secret | None,
    key_file: str | Secret | None,
    key_password: Secret | None,
) -> ssl.SSLContext:
    """A client's context, which checks the server against `ca_file` or the system's authorities."""
    try:
        with ExitStack() as copies:
            ca, cert, key = (_as_file(each, copies) for each in (ca_file, cert_file, key_file))
            context = ssl.create_default_context(cafile=ca)
            if cert:
                # With no password given, OpenSSL would ask at the terminal.
                context.load_cert_chain(cert, key, reveal(key_password) or "")
    except OSError as error:
        files = ", ".join(str(each) for each in (ca_file, cert_file, key_file) if each)
        raise DtsError(f"cannot load the TLS files {files}: {error}") from None
    return context


def _as_file(source: str | Secret | None, copies: ExitStack) -> str | None:
    """OpenSSL takes keys from files only. A copy is its owner's alone, and lasts for the load."""
    if not source:
        return None
    secret = source if isinstance(source, Secret) else Secret(file=source)
    if secret.file and secret.is_local:
        return secret.file
    content = _read(secret)
    copy = Path(copies.enter_context(tempfile.TemporaryDirectory(prefix="dts-tls-")), "pem")
    copy.write_bytes(content)
    return str(copy)


def _read(secret: Secret) -> bytes:
    if not secret.is_local:
        return _remote(secret).get()
    if secret.env:
        if not (value := os.environ.get(secret.env)):
            raise DtsError(f"the environment variable {secret.env} is not set")
        return os.fsencode(value)
    try:
        return Path(secret.file).read_bytes()
    except OSError as error:
        raise DtsError(f"cannot read a secret from {secret}: {type(error).__name__}") from None


@cache
def _remote(secret: Secret) -> Lease[bytes]:
    name = secret.secret_manager
    read = partial(clouds.read_secret_manager, name) if name else _RemoteFile(secret.file).read
    return Lease(lambda: (read(), math.inf), REMOTE_KEPT_S)


class _RemoteFile:
    """In an outage Beam's filesystems try again for hours, so they do that on a thread."""

    def __init__(self, path: str) -> None:
        from dts_stream.beam.worker import read_bytes  # Beam takes a second to import

        self._path, self._read_bytes = path, read_bytes
        self._reading: Future[bytes] | None = None

    def read(self) -> bytes:
        wait_s = 0.0
        if not self._reading:
            self._reading, wait_s = Future(), FILE_TIMEOUT_S
            threading.Thread(target=self._fill, args=(self._reading,), daemon=True).start()
        if not wait([self._reading], wait_s).done:
            raise DtsError(f"cannot read a secret from {self._path}: no answer yet")
        done, self._reading = self._reading, None
        return done.result()

    def _fill(self, future: Future[bytes]) -> None:
        clouds.keep_quiet()
        try:
            future.set_result(self._read_bytes(self._path))
        except OSError as error:
            future.set_exception(DtsError(f"cannot read a secret from {self._path}: {error}"))
