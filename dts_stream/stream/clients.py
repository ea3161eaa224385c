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
    KafkaConfigurationError,
    KafkaError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
)
from kafka.future import Future

from dts_stream.clouds import keep_quiet
from dts_stream.config.client_settings import Role, known
from dts_stream.config.kafka import KafkaConfig
from dts_stream.config.secret import Secret
from dts_stream.errors import DtsError
from dts_stream.secrets import reveal, tls_context
from dts_stream.stream import tokens

log = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_MS = 10_000
DELIVERY_MS = 900_000
# Kafka compacts only closed segments, and by default closes one a week.
STATE_SETTINGS = {"cleanup.policy": "compact", "segment.ms": "600000", "segment.bytes": "134217728"}
REPLICAS = 3  # the usual number, and the only one that some managed services accept
# Event Hubs hangs up on a request over 1,046,528 bytes, and says nothing when it drops a
# connection that was idle for 240 s.
EVENT_HUBS = {"max_request_size": 1_000_000, "connections_max_idle_ms": 180_000}
_PROXY = r"(http|socks5h?)://([^\s/?#@\[\]]+@)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}/?"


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
    return _connect(KafkaConsumer, _options(config, "consumer", defaults | options))


class _Producer(KafkaProducer):
    def send(self, *args: Any, **options: Any) -> Any:
        """A record over `max_request_size` fails as one does that the broker finds too large."""
        try:
            return super().send(*args, **options)
        except MessageSizeTooLargeError as error:
            return Future().failure(error)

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
    settings = _options(config, "producer", defaults | options)
    settings["batch_size"] = min(settings["batch_size"], settings["max_request_size"])
    with _consistent():
        return _Producer(**settings)


def admin(config: KafkaConfig) -> KafkaAdminClient:
    return _connect(KafkaAdminClient, _options(config, "admin", {}))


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
                layout = wanted[topic] | {"replication_factor": _replicas(client)}
                client.create_topics({topic: layout}, wait_for_metadata=True)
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


def _replicas(client: KafkaAdminClient) -> int:
    """For a new topic, or -1 for the cluster's default. A stock cluster's is a single replica."""
    wanted = 0
    with suppress(KafkaError, KeyError, TypeError):  # few accounts may read a broker's settings
        brokers = [b for b in client.describe_cluster()["brokers"] if not b.get("is_fenced")]
        if (wanted := min(len(brokers), REPLICAS)) > 1:
            name = str(brokers[0]["broker_id"])
            found = client.describe_configs([ConfigResource("broker", name)], config_filter="all")
            if int(found["broker"][name]["default.replication.factor"]["value"]) > 1:
                return -1  # someone chose it
    return wanted if wanted > 1 else -1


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
        login = "what the token permits, " if config.uses_tokens else login
        raise DtsError(
            f"cannot use Kafka at {config.bootstrap_servers} over {config.security_protocol}: "
            f"{cause}; check {login}the address and the [kafka] settings"
        ) from None
    finally:
        logger.removeHandler(heard)
        with _hush_lock:  # threads end in any order, and only the last may restore it
            logger.propagate = _propagated.pop()


@contextmanager
def _consistent() -> Iterator[None]:
    """No retry mends settings that contradict each other."""
    try:
        yield
    except KafkaConfigurationError as error:
        raise DtsError(f"the Kafka client refuses its settings: {error.args[0]}") from None


def _connect(kind: Any, options: dict[str, Any]) -> Any:
    """A client that fails to reach a broker would leave its network thread trying for ever."""
    client = kind.__new__(kind)
    try:
        with _consistent():
            client.__init__(**options)
    except (KafkaError, DtsError):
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


def _options(config: KafkaConfig, role: Role, ours: dict[str, Any]) -> dict[str, Any]:
    """The user's settings go over ours. The config has refused those that would do harm."""
    keep_quiet("kafka.admin.client", "kafka.net", "kafka.protocol")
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
        **ours,
    }
    if ".servicebus." in config.bootstrap_servers:
        options |= {name: value for name, value in EVENT_HUBS.items() if name in known(role)}
    for name, value in config.settings_for(role).items():
        options[name] = reveal(value) if isinstance(value, Secret) else value
    # The client's own complaint would quote it, password and all.
    if "proxy_url" in options and not re.fullmatch(_PROXY, options["proxy_url"]):
        raise DtsError("proxy_url must look like socks5://HOST:PORT, or have socks5h or http")
    return options | _security(config)


def _security(config: KafkaConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": config.security_protocol}
    if "SSL" in config.security_protocol:
        options["ssl_context"] = tls_context(
            config.ca_file, config.cert_file, config.key_file, config.key_password
        )
    if config.uses_tokens:
        options["sasl_mechanism"] = "OAUTHBEARER"  # by which MSK takes IAM's signatures too
        options["sasl_oauth_token_provider"] = tokens.Provider(config)
    elif "SASL" in config.security_protocol:
        options["sasl_mechanism"] = config.sasl_mechanism
        options["sasl_plain_username"] = reveal(config.username)
        options["sasl_plain_password"] = reveal(config.password)
    return options
