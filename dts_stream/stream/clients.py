"""Kafka clients. Secrets are read here, on the worker, and go no further than the client."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from logging.handlers import BufferingHandler
from typing import Any, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource
from kafka.errors import (
    KafkaError,
    KafkaTimeoutError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
)

from dts_stream.config.kafka import KafkaConfig
from dts_stream.errors import DtsError
from dts_stream.secrets import reveal, tls_context

log = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_MS = 10_000
DELIVERY_MS = 900_000
# Kafka compacts only closed segments, and by default closes one a week.
STATE_SETTINGS = {"cleanup.policy": "compact", "segment.ms": "600000", "segment.bytes": "134217728"}


def consumer(config: KafkaConfig, **options: Any) -> KafkaConsumer:
    """A consumer that starts at the earliest offset and commits only when told."""
    defaults = {
        "metrics_enabled": False,
        "auto_offset_reset": "earliest",
        "enable_auto_commit": False,
        "isolation_level": "read_committed",
        "fetch_max_bytes": 4 << 20,
        "metadata_max_age_ms": 10_000,
        # Every series of a large fleet can fall due between two polls.
        "max_poll_interval_ms": 1_800_000,
        "session_timeout_ms": int(config.session_timeout_s * 1000),
        "heartbeat_interval_ms": int(config.session_timeout_s * 100),
    }
    return _connect(KafkaConsumer, _options(config) | defaults | options)


class _Producer(KafkaProducer):
    def flush(self, timeout: float | None = None) -> None:
        """The futures say what was delivered. The client's own flush also raises when it splits a
        batch, and by raising at a timeout it keeps `close` from closing."""
        with suppress(KafkaError):
            super().flush(timeout)


def producer(config: KafkaConfig, **options: Any) -> KafkaProducer:
    """A producer that keeps order and waits for every in-sync replica."""
    defaults = {
        "metrics_enabled": False,
        "compression_type": None if config.compression == "none" else config.compression,
        # An idempotent producer fails for good once the broker refuses one record as too large.
        "enable_idempotence": False,
        "max_in_flight_requests_per_connection": 1,
        "acks": "all",
        "batch_size": 512 << 10,
        "linger_ms": 20,
        "max_request_size": 128 << 20,
        "delivery_timeout_ms": DELIVERY_MS,
    }
    return _Producer(**_options(config) | defaults | options)


def admin(config: KafkaConfig) -> KafkaAdminClient:
    return _connect(KafkaAdminClient, _options(config))


def retried(ask: Callable[[], T]) -> T:
    """The admin client, unlike the others, gives up when a coordinator is still being chosen."""
    give_up_at = time.monotonic() + CONNECT_MS / 1000
    while True:
        try:
            return ask()
        except KafkaError as error:
            if not error.retriable or time.monotonic() > give_up_at:
                raise
            time.sleep(0.1)


def identify(client: KafkaAdminClient, topic: str) -> tuple[str, int]:
    """The topic's id, which tells it from an earlier one of its name, and its partition count."""
    (found,) = client.describe_topics([topic])
    if found["error_code"] or not found["partitions"]:
        raise UnknownTopicOrPartitionError(topic)
    return str(found.get("topic_id") or "-"), len(found["partitions"])


def cleanup_policy(client: KafkaAdminClient, topic: str) -> set[str]:
    """Empty if the broker will not say."""
    try:
        found = client.describe_configs([ConfigResource("topic", topic)], config_filter="all")
        return {
            word.strip() for word in found["topic"][topic]["cleanup.policy"]["value"].split(",")
        }
    except (KafkaError, KeyError):
        log.warning("may not read the settings of %s, so its cleanup.policy is unchecked", topic)
        return set()


def end_offsets(client: KafkaConsumer, topic: str) -> dict[TopicPartition, int]:
    partitions = [TopicPartition(topic, number) for number in client.partitions_for_topic(topic)]
    return client.end_offsets(partitions, CONNECT_MS)


def position(client: KafkaConsumer, partition: TopicPartition) -> int:
    if (offset := client.position(partition, CONNECT_MS)) is None:
        raise KafkaTimeoutError(f"no position in {partition.topic}")
    return offset


def check_topics(
    config: KafkaConfig,
    read: Iterable[str] = (),
    write: Iterable[str] = (),
    compact: str = "",
    wait: threading.Event | None = None,
    settings: dict[str, str] | None = None,
) -> None:
    """Reach the broker and see that the topics exist, or fail with one line.

    The topics to `write` are created if they are absent, as is the one to `compact`, with these
    `settings`. Given `wait`, one to `read` is waited for until that is set: a service may start
    before its input.
    """
    wanted: dict[str, Any] = {topic: {} for topic in write}
    if compact:
        wanted[compact] = {"num_partitions": 1, "configs": STATE_SETTINGS | (settings or {})}
    with explained(config), closing(admin(config)) as client:
        present = set(client.list_topics())
        for topic in wanted.keys() - present:
            try:
                client.create_topics({topic: wanted[topic]}, wait_for_metadata=True)
            except TopicAlreadyExistsError:
                pass
            except KafkaError as error:
                cause = type(error).__name__
                raise DtsError(f"cannot create the topic {topic} ({cause}); create it") from None
        for topic in set(read) - present:
            absent = f"{config.bootstrap_servers} has no topic {topic}, or denies access"
            if not wait:
                raise DtsError(absent)
            log.warning("%s; waiting for it", absent)
            while not wait.wait(0.5) and topic not in client.list_topics():
                pass


_hush_lock, _propagated = threading.Lock(), list[bool]()


@contextmanager
def explained(config: KafkaConfig) -> Iterator[None]:
    """Turn a Kafka error into one line. The client retries and only logs why, so quote its log."""
    logger, heard = logging.getLogger("kafka"), BufferingHandler(10_000)
    heard.setLevel(logging.WARNING)
    logger.addHandler(heard)
    with _hush_lock:
        _propagated.append(logger.propagate)
        logger.propagate = False
    try:
        yield
    except KafkaError as error:
        lines = (record.getMessage() for record in heard.buffer)
        causes = (re.search(r" failed: (.*) \(backoff", line) for line in lines)
        # A broker hangs up on a wrong password, and only some attempts hear its reason first.
        cause = max((found[1] for found in causes if found), key=len, default=error)
        login = "the username and password, " if config.username else ""
        raise DtsError(
            f"cannot use Kafka at {config.bootstrap_servers} over {config.security_protocol}: "
            f"{cause}; check {login}the address and the [kafka] settings"
        ) from None
    finally:
        logger.removeHandler(heard)
        with _hush_lock:  # threads end in any order, and only the last may restore it
            logger.propagate = _propagated.pop()


def _connect(kind: Any, options: dict[str, Any]) -> Any:
    """A client that fails to reach a broker would leave its network thread trying for ever."""
    client = kind.__new__(kind)
    try:
        client.__init__(**options)
    except KafkaError:
        with suppress(AttributeError):
            client._manager.close()
            client._net.close()
        raise
    # The option of this name never gets here, so reading a deleted topic would make it again.
    client._manager.cluster.config["allow_auto_create_topics"] = False
    return client


def _is_no_abort(record: logging.LogRecord) -> bool:
    """Closing a client that is connecting is logged as an error. A real fault has a cause."""
    text = record.getMessage()
    causeless = "lost: KafkaConnectionError", "failed KafkaConnectionError", "failed Cancelled"
    return not text.endswith(("Abort (KafkaConnectionError)", *causeless))


def _options(config: KafkaConfig) -> dict[str, Any]:
    # At debug level the client logs its config and each request, a SASL password among them.
    for name in ("kafka.admin.client", "kafka.net", "kafka.protocol"):
        logger = logging.getLogger(name)
        logger.setLevel(max(logger.getEffectiveLevel(), logging.INFO))
    for name in ("kafka.cluster", "kafka.net.transport", "kafka.net.connection"):
        logging.getLogger(name).addFilter(_is_no_abort)
    servers = [server.strip() for server in config.bootstrap_servers.split(",")]
    for server in servers:
        found = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+)(?::(\d{1,5}))?", server)
        if not found or int(found[2] or 0) > 65535:
            raise DtsError("give --bootstrap-servers as HOST:PORT, with commas between several")
    options = {
        "bootstrap_servers": servers,
        "client_id": "dts-stream",
        "bootstrap_timeout_ms": CONNECT_MS,
        "reconnect_backoff_max_ms": 2000,
        "security_protocol": config.security_protocol,
    }
    if "SSL" in config.security_protocol:
        options["ssl_context"] = tls_context(
            config.ca_file, config.cert_file, config.key_file, config.key_password
        )
    if "SASL" in config.security_protocol:
        options["sasl_mechanism"] = config.sasl_mechanism
        options["sasl_plain_username"] = reveal(config.username)
        options["sasl_plain_password"] = reveal(config.password)
    return options
