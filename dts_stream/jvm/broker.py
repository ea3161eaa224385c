"""A real single-node Kafka on loopback. `python -m dts_stream.jvm.broker` runs a throwaway one."""

import base64
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from dts_stream.errors import DtsError
from dts_stream.jvm.java import LOGGER, Jvm, fetch, free_port

ARTIFACTS = ("org.apache.kafka:kafka_2.13:4.1.1", *LOGGER)
_JVM_OPTIONS = (
    "-Xmx768m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)
_SINGLE_NODE = {
    "node.id": 1,
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    # After a kill, the node may register again only when its old session has lapsed.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}


class Broker:
    """Can be stopped and started again on the same storage and ports.

    `protocols` such as SASL_SSL each get a listener beside the plain one; see `addresses`.
    `properties` override the server's settings. `format_args` go to Kafka's storage tool.
    With `joins`, it is the second node of that broker's cluster.
    """

    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        properties: Mapping[str, object] | None = None,
        protocols: Sequence[str] = (),
        format_args: Sequence[str] = (),
        jvm_options: Sequence[str] = (),
        joins: "Broker | None" = None,
    ) -> None:
        self.folder, self.port, self._format_args = folder, port or free_port(), format_args
        self._jvm_options = *_JVM_OPTIONS, *jvm_options
        new_cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._cluster: str = joins._cluster if joins else new_cluster
        self.address = f"127.0.0.1:{self.port}"
        self.addresses = {"PLAINTEXT": self.address}
        self.addresses |= {protocol: f"127.0.0.1:{free_port()}" for protocol in protocols}
        controller = f"127.0.0.1:{free_port()}"
        listeners = ",".join(f"{name}://{address}" for name, address in self.addresses.items())
        self.properties: dict[str, object] = {
            **_SINGLE_NODE,
            "log.dirs": folder / "data",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in self.addresses)]
            ),
            "controller.quorum.voters": f"1@{controller}",
        }
        if joins:
            voters = {"controller.quorum.voters": joins.properties["controller.quorum.voters"]}
            self.properties |= {"node.id": 2, "process.roles": "broker", "listeners": listeners}
            self.properties |= voters
        self.properties |= properties or {}
        self.jvm: Jvm | None = None

    def start(self) -> Self:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", self.port))
            except OSError:
                raise DtsError(f"{self.address} is in use: is a broker running already?") from None
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = self.folder / "server.properties"
        settings.write_text("".join(f"{key}={value}\n" for key, value in self.properties.items()))
        if not (self.folder / "data" / "meta.properties").exists():
            arguments = [
                f"--cluster-id={self._cluster}",
                f"--config={settings}",
                *self._format_args,
            ]
            tool = self._java("kafka.tools.StorageTool", "format", *arguments)
            failed = tool.process.wait()
            tool.stop()
            if failed:
                raise DtsError(f"Kafka could not format its storage: {tool.cause()}")
        self.jvm = self._java("kafka.Kafka", str(settings))
        self.jvm.wait_for_port(self.port, "Kafka")
        return self

    def stop(self, kill: bool = False) -> None:
        if self.jvm:
            self.jvm.stop(grace_s=0 if kill else 30)
            self.jvm = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop(kill=True)

    def _java(self, *arguments: str) -> Jvm:
        return Jvm([fetch(ARTIFACTS)], [*self._jvm_options, *arguments], self.folder / "kafka.log")


def main(port: int = 9092) -> None:
    for name in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.default_int_handler)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="dts-kafka-") as folder,
            Broker(Path(folder), port) as broker,
        ):
            print(
                f"Kafka is on {broker.address}. Ctrl-C stops it and deletes its data.", flush=True
            )
            assert broker.jvm
            broker.jvm.process.wait()
            raise DtsError(f"Kafka stopped: {broker.jvm.cause()}")
    except KeyboardInterrupt:
        pass
    except DtsError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
