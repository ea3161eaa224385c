"""The `[kafka]` section."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from dts_stream.config import client_settings
from dts_stream.config.base import Section
from dts_stream.config.secret import Secret, check_no_pem
from dts_stream.config.stream import Seconds, check_topic
from dts_stream.errors import DtsError

_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII)
_LOOPBACK = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1\])([:/]|$)")
_BY_TOKEN = "OAUTHBEARER", "AWS_MSK_IAM"


class OAuthConfig(Section, frozen=True):
    provider: Literal["client_credentials", "google"] = "client_credentials"
    token_url: str = ""
    client_id: str | Secret | None = None
    client_secret: Secret | None = None
    client_auth: Literal["basic", "post"] = "basic"
    scope: str = ""
    audience: str = ""
    ca_file: str | Secret | None = None
    principal: str = ""
    extensions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_no_pem(ca_file=self.ca_file)
        if self.token_url and (not _URL.fullmatch(self.token_url) or "secret=" in self.token_url):
            raise DtsError("token_url must look like https://HOST/PATH, and hold no password")
        if self.provider == "google" and (self.token_url or self.client_id or self.client_secret):
            raise DtsError('provider = "google" takes no token_url, client_id or client_secret')
        for name, value in self.extensions.items():
            if name == "auth" or not re.fullmatch(r"[A-Za-z]+=[ -~]+", f"{name}={value}"):
                raise DtsError("an extension has a name of letters, not auth, and an ASCII value")


class AwsConfig(Section, frozen=True):
    region: str = ""
    role_arn: str = ""
    access_key_id: str | Secret | None = None
    access_key_secret: Secret | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9-]*", self.region):
            raise DtsError(f"region is {self.region!r}, not a name like eu-north-1")
        if bool(self.access_key_id) != bool(self.access_key_secret):
            raise DtsError("access_key_id and access_key_secret go together: set both or neither")


class KafkaConfig(Section, frozen=True):
    bootstrap_servers: str = ""
    group: str = "dts-stream"
    state_topic: str = ""
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ca_file: str | Secret | None = None
    cert_file: str | Secret | None = None
    key_file: str | Secret | None = None
    key_password: Secret | None = None
    sasl_mechanism: Literal[
        "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"
    ] = "PLAIN"
    username: str | Secret | None = None
    password: Secret | None = None
    oauth: OAuthConfig = field(default_factory=OAuthConfig)
    aws: AwsConfig = AwsConfig()
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "lz4"
    commit_s: Seconds = 5.0
    session_timeout_s: Annotated[float, Meta(ge=1, le=120)] = 10.0
    # For every client, and then for one kind: see `client_settings`.
    client: dict[str, Any] = field(default_factory=dict)
    consumer: dict[str, Any] = field(default_factory=dict)
    producer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.group:
            raise DtsError("group is empty, but must name a consumer group")
        if self.state_topic:
            check_topic(self.state_topic)
        check_no_pem(ca_file=self.ca_file, cert_file=self.cert_file, key_file=self.key_file)
        if (self.ca_file or self.cert_file) and "SSL" not in self.security_protocol:
            raise DtsError('ca_file and cert_file need security_protocol = "SSL" or "SASL_SSL"')
        if self.oauth != OAuthConfig() and self.sasl_mechanism != "OAUTHBEARER":
            raise DtsError('[kafka.oauth] needs sasl_mechanism = "OAUTHBEARER"')
        if self.aws != AwsConfig() and self.sasl_mechanism != "AWS_MSK_IAM":
            raise DtsError('[kafka.aws] needs sasl_mechanism = "AWS_MSK_IAM"')
        if self.uses_tokens:
            self._check_tokens()
        else:
            self._check_password()
        client_settings.parse("client", self.client)
        client_settings.parse("consumer", self.consumer)
        client_settings.parse("producer", self.producer)

    @property
    def uses_tokens(self) -> bool:
        return self.sasl_mechanism in _BY_TOKEN

    def settings_for(self, role: client_settings.Role) -> dict[str, Any]:
        """What the user passes to this kind of client. Secrets are still to be revealed."""
        shared, known = client_settings.parse("client", self.client), client_settings.known(role)
        own = {} if role == "admin" else client_settings.parse(role, getattr(self, role))
        return {name: value for name, value in shared.items() if name in known} | own

    def _check_password(self) -> None:
        sasl, login = "SASL" in self.security_protocol, (self.username, self.password)
        if sasl and not all(login):
            raise DtsError(f"{self.security_protocol} needs a username and a password")
        if any(login) and not sasl:
            raise DtsError('username and password need security_protocol = "SASL_SSL"')

    def _check_tokens(self) -> None:
        oauth, tls = self.oauth, self.security_protocol == "SASL_SSL"
        # A cloud's token opens more than Kafka, so it never travels in the clear.
        of_cloud = self.sasl_mechanism == "AWS_MSK_IAM" or oauth.provider == "google"
        if not tls and (of_cloud or self.security_protocol != "SASL_PLAINTEXT"):
            raise DtsError(f'{self.sasl_mechanism} needs security_protocol = "SASL_SSL"')
        if self.username or self.password:
            raise DtsError(f"{self.sasl_mechanism} takes no username or password")
        if not of_cloud and not (oauth.token_url and oauth.client_id and oauth.client_secret):
            raise DtsError(
                "OAUTHBEARER needs token_url, client_id and client_secret in [kafka.oauth], "
                'or provider = "google"'
            )
        if tls and oauth.token_url.startswith("http:") and not _LOOPBACK.match(oauth.token_url):
            raise DtsError("oauth.token_url must be https, or the secret would travel in the clear")
