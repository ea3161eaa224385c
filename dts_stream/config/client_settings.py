"""Settings that go straight to the Kafka clients, by kafka-python's names or with Java's dots."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, Literal

import msgspec

from dts_stream.config.secret import Secret
from dts_stream.errors import DtsError

Role = Literal["consumer", "producer", "admin"]
Table = Literal["client", "consumer", "producer"]

_REFUSALS = {
    "could lose messages": (
        "acks allow_auto_create_topics auto_commit_interval_ms auto_offset_reset check_crcs "
        "enable_auto_commit isolation_level"
    ),
    "could reorder or stop the output": (
        "enable_idempotence max_in_flight_requests_per_connection transaction_timeout_ms "
        "transactional_id"
    ),
    "would upset how workers share a group": "group_instance_id partition_assignment_strategy",
    "is set by kafka.bootstrap_servers": "bootstrap_servers",
    "is set by kafka.compression": "compression_type",
    "is set by kafka.group": "group_id",
    "is set by kafka.security_protocol": "security_protocol",
    "is set by kafka.session_timeout_s": "session_timeout_ms",
    "is now proxy_url": "socks5_proxy",
    "is a Python object, which settings cannot hold": (
        "default_offset_commit_callback kafka_client key_deserializer key_serializer "
        "metric_reporters partitioner selector value_deserializer value_serializer"
    ),
}
_REFUSED = {name: why for why, names in _REFUSALS.items() for name in names.split()}
_LEAST_REQUEST_BYTES = 300_000  # a record of the state topic, with room for its headers
_SECRET_KEYS = set(Secret.__struct_fields__)


def known(role: Role) -> dict[str, Any]:
    """The client's settings, with its own defaults."""
    import kafka

    kinds = {"consumer": kafka.KafkaConsumer, "producer": kafka.KafkaProducer}
    return kinds.get(role, kafka.KafkaAdminClient).DEFAULT_CONFIG


def parse(table: Table, given: dict[str, Any]) -> dict[str, Any]:
    """Checked, by kafka-python's names. No error quotes a value, as it may be a secret."""
    if not given:
        return {}
    roles: tuple[Role, ...] = ("consumer", "producer", "admin") if table == "client" else (table,)
    defaults = {name: value for role in roles for name, value in known(role).items()}
    parsed = {}
    for name, value in _flattened(given):
        key = f"{table}.{name}"
        if name.startswith(("sasl_", "ssl_")):
            raise DtsError(f"{key} is refused: TLS and logins have keys of their own in [kafka]")
        if name in _REFUSED:
            raise DtsError(f"{key} is refused: it {_REFUSED[name]}")
        if name not in defaults:
            near = get_close_matches(name, defaults.keys() - _REFUSED.keys(), 1)
            hint = f" (is it {near[0]}?)" if near else ""
            raise DtsError(f"{key} is no setting of kafka-python's {table}{hint}")
        parsed[name] = _checked(key, value, defaults[name])
    return parsed


def _flattened(given: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `client.rack = "a"` as a table within a table."""
    for key, value in given.items():
        name = prefix + key.replace(".", "_")
        if isinstance(value, dict) and not value.keys() <= _SECRET_KEYS:
            yield from _flattened(value, f"{name}_")
        else:
            yield name, value


def _checked(key: str, value: Any, default: Any) -> Any:
    kind: Any = str | Secret
    wanted = "text or a secret"
    if isinstance(default, bool):
        kind, wanted = bool, "true or false"
    elif isinstance(default, int | float) or key.endswith("_bytes"):
        kind, wanted = int, "a whole number"
    elif isinstance(default, list):
        kind, wanted = list[tuple[int, int, int]], "a list of [level, option, value]"
    try:
        value = msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise DtsError(f"{key} must be {wanted}") from None
    least = _LEAST_REQUEST_BYTES if key.endswith("max_request_size") else 0
    if kind is int and not least <= value < 2**31:
        raise DtsError(f"{key} must be from {least:,} to {2**31 - 1:,}")
    if key.endswith("proxy_url") and isinstance(value, str) and "@" in value:
        raise DtsError(f"{key} holds a password, so give it as a secret")
    return value
