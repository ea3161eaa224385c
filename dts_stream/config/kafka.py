"""The `[kafka]` section."""

from typing import Annotated, Literal

from msgspec import Meta

from dts_stream.config.base import Section
from dts_stream.config.stream import Seconds, check_topic
from dts_stream.errors import DtsError


class Secret(Section, frozen=True):
    """Where a worker finds a secret. The secret itself is never part of the config."""

    env: str = ""
    file: str = ""

    def __post_init__(self) -> None:
        if bool(self.env) == bool(self.file):
            raise DtsError('give either { env = "NAME" } or { file = "PATH" }')


class KafkaConfig(Section, frozen=True):
    bootstrap_servers: str = ""
    group: str = "dts-stream"
    state_topic: str = ""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: Secret | None = None
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    username: str | Secret | None = None
    password: Secret | None = None
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "lz4"
    commit_s: Seconds = 5.0
    session_timeout_s: Annotated[float, Meta(ge=1, le=120)] = 10.0

    def __post_init__(self) -> None:
        if not self.group:
            raise DtsError("group is empty, but must name a consumer group")
        if self.state_topic:
            check_topic(self.state_topic)
        sasl, login = "SASL" in self.security_protocol, (self.username, self.password)
        if sasl and not all(login):
            raise DtsError(f"{self.security_protocol} needs a username and a password")
        if any(login) and not sasl:
            raise DtsError('username and password need security_protocol = "SASL_SSL"')
        if (self.ca_file or self.cert_file) and "SSL" not in self.security_protocol:
            raise DtsError('ca_file and cert_file need security_protocol = "SSL" or "SASL_SSL"')
