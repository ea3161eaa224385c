"""A client of Confluent's schema registry API. While the registry is away, a call waits."""

import base64
import http.client
import logging
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from dts_stream.config.registry import RegistryConfig
from dts_stream.errors import DtsError, reason_for
from dts_stream.formats.times import Refused
from dts_stream.secrets import reveal, tls_context

log = logging.getLogger(__name__)

TIMEOUT_S = 10.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0
_WARN_S = 60.0
_MOST_BYTES = 16 << 20
_MOST_REFERENCES = 500  # a chain of so many stays within Python's limit on recursion
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_NOT_FOUND = 40401, 40402, 40403  # the API's codes for a subject, a version and a schema
_BUSY = 408, 429

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Schema(NamedTuple):
    type: str  # AVRO, PROTOBUF or JSON
    text: str
    references: dict[str, str]  # the text of all that it needs, by name, each after its own needs


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _Stored(msgspec.Struct):
    schema: str
    type: str | None = msgspec.field(default=None, name="schemaType")
    references: list[_Reference] | None = None


class _Registered(msgspec.Struct):
    id: int


class _Fault(msgspec.Struct):
    error_code: int = 0
    message: str = ""


class _Away(Exception):
    """Asking again may help."""


class _Stopped(BaseException):
    """As KeyboardInterrupt does, it passes every handler of errors on its way out."""


@contextmanager
def waiting_until(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, a call of this thread that has to wait leaves the block instead."""
    token = _stop.set(stop)
    try:
        yield
    except _Stopped:
        log.warning("stopped with the schema registry away; a restart goes on from the last commit")
    finally:
        _stop.reset(token)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the login to another host."""

    def redirect_request(self, *_: Any) -> None:
        return None


class Registry:
    """Reads no secret and opens no connection before its first call."""

    def __init__(self, config: RegistryConfig) -> None:
        if not config.url:
            raise DtsError(
                "Avro, Protobuf and JSON Schema need a schema registry: set registry.url"
            )
        self._config, self._name = config, f"the schema registry at {config.url}"
        self._has_answered = False

    def schema(self, number: int, serialized: bool = False) -> Schema:
        """Raises Refused if it is unknown. `serialized` asks for Protobuf's compiled form."""
        form = ["format=serialized"] if serialized else []
        root = self._call(f"schemas/ids/{number}", form, _Stored)
        found, seen = dict[str, str](), set[str]()

        def gather(stored: _Stored) -> None:
            for name, subject, version in map(msgspec.structs.astuple, stored.references or ()):
                if name not in seen:
                    seen.add(name)
                    if len(seen) > _MOST_REFERENCES:
                        raise Refused("unknown_schema")
                    path = f"subjects/{quote(subject, safe='')}/versions/{version}"
                    gather(needed := self._call(path, ["deleted=true", *form], _Stored))
                    found[name] = needed.schema

        gather(root)
        return Schema(root.type or "AVRO", root.schema, found)

    def register(self, subject: str, avro: str) -> int:
        """The schema's id, whether or not the subject had it."""
        path = f"subjects/{quote(subject, safe='')}/versions"
        return self._call(path, [], _Registered, msgspec.json.encode({"schema": avro})).id

    def _call(self, path: str, query: list[str], kind: type, body: bytes | None = None) -> Any:
        url = f"{self._config.url.rstrip('/')}/{path}?{'&'.join(query)}".removesuffix("?")
        stop, pause_s, warn_at = _stop.get() or threading.Event(), FIRST_PAUSE_S, 0.0
        while True:
            try:
                answer = self._understand(path, *self._ask(url, body), kind, body is None)
            except _Away as away:
                if time.monotonic() >= warn_at:
                    warn_at = time.monotonic() + _WARN_S
                    log.warning("waiting for %s: %s", self._name, away)
                if stop.wait(pause_s):
                    raise _Stopped from None
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
                continue
            if warn_at:
                log.info("%s answers again", self._name)
            self._has_answered = True
            return answer

    def _ask(self, url: str, body: bytes | None) -> tuple[int, bytes]:
        """Calls are rare, so each reads the secrets anew, which may have been rotated."""
        config, handlers = self._config, list[Any]([_NoRedirects])
        if url.startswith("https:"):
            files = config.ca_file, config.cert_file, config.key_file
            context = tls_context(*files, config.key_password)
            handlers.append(urllib.request.HTTPSHandler(context=context))
        headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        request = urllib.request.Request(url, body, headers | self._login())
        try:
            try:
                reply = urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT_S)
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                return reply.status, reply.read(_MOST_BYTES)
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise DtsError(
                    f"{self._name} is not trusted ({cause.verify_message}); check registry.ca_file"
                ) from None
            raise _Away(reason_for(cause) if isinstance(cause, Exception) else cause) from None

    def _login(self) -> dict[str, str]:
        config = self._config
        if token := (reveal(config.token) or "").strip():
            if not (token.isascii() and token.isprintable()):  # Python's own error would show it
                raise DtsError("registry.token must be one line of ASCII")
            return {"Authorization": f"Bearer {token}"}
        if not config.password:
            return {}
        pair = f"{reveal(config.username)}:{reveal(config.password)}"
        return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}

    def _understand(self, path: str, status: int, reply: bytes, kind: type, reads: bool) -> Any:
        fault = _Fault()
        with suppress(ValueError):
            if status == 200:
                return msgspec.json.decode(reply, type=kind)
            fault = msgspec.json.decode(reply, type=_Fault)
        # Only the registry's own word makes a schema unknown. A proxy's 404 does not.
        if reads and status == 404 and fault.error_code in _NOT_FOUND:
            raise Refused("unknown_schema")
        if status in (401, 403):
            raise DtsError(
                f"{self._name} denied {path} with HTTP {status}; "
                "check registry.username and password, or token, and what they may do"
            )
        if status in (409, 422) and not reads:
            raise DtsError(
                f"{self._name} refused the schema for {path} ({fault.message[:200]!r}); write to "
                "another topic, or set the subject's compatibility to NONE"
            )
        if status >= 500 or status in _BUSY or self._has_answered:
            raise _Away(f"HTTP {status}, and no schema")
        raise DtsError(f"{self._name} gave HTTP {status} and no schema; check registry.url")
