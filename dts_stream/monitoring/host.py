"""One `/metrics` port for all the worker processes of a host.

Each process takes the lowest free slot, a Unix socket at which it answers with its own numbers.
The one that holds the port asks every slot at each scrape. The sockets are in Linux's abstract
namespace, which has the same reach as a port and leaves nothing behind when a process dies.
"""

import errno
import os
import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families

from dts_stream.errors import DtsError
from dts_stream.monitoring import metrics

MAX_WORKERS = 256
_ANSWER_S = 3.0
_SHARED = sys.platform == "linux"


@dataclass
class Own:
    """This process's metrics, labelled. Workers are not summed: one that ends would look like
    a reset of the whole sum, which Prometheus reads as a burst."""

    labels: dict[str, str]

    def collect(self) -> Iterator[Metric]:
        for family in metrics.collect():
            family.samples = [
                sample._replace(labels=self.labels | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family


class Member:
    """This process's place among those that share an address."""

    def __init__(self, host: str, port: int, group: str) -> None:
        self._host, self._port = host, port
        self._servers: list[socketserver.BaseServer] = []
        self._serving = not port
        self._slot = 0
        self.own = Own({"group": group, "worker": "0"})
        if _SHARED:
            self._take_slot()

    def share_port(self) -> None:
        """Serve the port, unless a fellow worker does. Call again to take over when it ends."""
        while not self._serving:
            try:
                claim = self._listen("port") if _SHARED else None
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                # The claimant answers only once it has the port, and hangs up if it cannot get it.
                with suppress(ConnectionError):
                    with suppress(TimeoutError):
                        if not self._ask("port"):
                            continue
                    return
            else:
                self._serve_port(claim)

    def collect(self) -> Iterator[Metric]:
        """The metrics of every live worker."""
        families = {family.name: family for family in self.own.collect()}
        for slot in range(MAX_WORKERS if _SHARED else 0):
            if slot != self._slot:
                with suppress(OSError, ValueError):
                    for family in text_string_to_metric_families(self._ask(slot)):
                        if families.setdefault(family.name, family) is not family:
                            families[family.name].samples += family.samples
        yield from families.values()

    def close(self) -> None:
        while self._servers:
            server = self._servers.pop(0)
            server.shutdown()
            server.server_close()

    def _take_slot(self) -> None:
        for self._slot in range(MAX_WORKERS):
            with suppress(OSError):
                server = self._listen(self._slot)
                self.own.labels["worker"] = str(self._slot)
                return self._answer(server)
        raise DtsError(f"over {MAX_WORKERS} workers share metrics port {self._port}; use another")

    def _serve_port(self, claim: socketserver.BaseServer | None) -> None:
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._servers.append(start_http_server(self._port, self._host, registry)[0])
        except (OSError, UnicodeError) as error:
            if claim:
                claim.server_close()
            raise DtsError(
                f"cannot serve metrics on {self._host}:{self._port}: {error}; "
                "choose another port with --metrics-port, or 0 for none"
            ) from None
        self._serving = True
        if claim:
            self._answer(claim)

    def _address(self, name: int | str) -> str:
        return f"\0dts-stream/{os.getuid()}/{self._host[:64]}:{self._port}/{name}"

    def _listen(self, name: int | str) -> socketserver.BaseServer:
        own = self.own

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                self.request.settimeout(_ANSWER_S)
                with suppress(OSError):
                    self.request.sendall(b"ok" if name == "port" else generate_latest(own))

        return socketserver.UnixStreamServer(self._address(name), Handler)

    def _answer(self, server: socketserver.BaseServer) -> None:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        self._servers.append(server)

    def _ask(self, name: int | str) -> str:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(_ANSWER_S)
            peer.connect(self._address(name))
            return b"".join(iter(lambda: peer.recv(1 << 16), b"")).decode()
