"""Secrets and certificates. They are read on the worker that needs them, and go no further."""

import os
import ssl
from pathlib import Path

from dts_stream.config.kafka import Secret
from dts_stream.errors import DtsError


def reveal(secret: str | Secret | None) -> str | None:
    """The value that a `Secret` points to. Plain text and None pass through."""
    if not isinstance(secret, Secret):
        return secret
    if secret.env:
        if not (value := os.environ.get(secret.env)):
            raise DtsError(f"the environment variable {secret.env} is not set")
        return value
    try:
        return Path(secret.file).read_text("utf-8").rstrip("\r\n")
    except (OSError, UnicodeError) as error:
        raise DtsError(f"cannot read a secret from {secret.file}: {type(error).__name__}") from None


def tls_context(
    ca_file: str | None, cert_file: str | None, key_file: str | None, key_password: Secret | None
) -> ssl.SSLContext:
    """A client's context, which checks the server against `ca_file` or the system's authorities."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            # With no password given, OpenSSL would ask at the terminal.
            context.load_cert_chain(cert_file, key_file, reveal(key_password) or "")
    except OSError as error:
        files = ", ".join(filter(None, (ca_file, cert_file, key_file)))
        raise DtsError(f"cannot load the TLS files {files}: {error}") from None
    return context
