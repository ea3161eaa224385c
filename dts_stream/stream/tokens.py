"""Tokens for SASL OAUTHBEARER: from an OAuth 2 server, from Google, or signed for Amazon MSK."""

import base64
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from functools import partial
from urllib.parse import quote_plus, urlencode

import msgspec
from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from dts_stream import clouds
from dts_stream.config.kafka import KafkaConfig, OAuthConfig
from dts_stream.errors import DtsError
from dts_stream.leases import TIMEOUT_S, Lease
from dts_stream.secrets import reveal, tls_context

_MOST_REPLY_BYTES = 1 << 20
_leases: dict[bytes, Lease[str]] = {}  # all the clients of a process share a token


class Provider(AbstractTokenProvider):
    def __init__(self, config: KafkaConfig) -> None:
        """Settings that have never given a token fail here. An outage later on is waited out."""
        source = config.sasl_mechanism, config.bootstrap_servers, config.oauth, config.aws
        lease = Lease(partial(_fetch, config))
        self._lease = _leases.setdefault(msgspec.json.encode(source), lease)
        self._extensions = config.oauth.extensions
        if not self._lease.was_granted:
            self._lease.get()

    def token(self) -> str:
        try:
            return self._lease.get()
        except DtsError as error:
            raise KafkaConnectionError(str(error)) from None  # which the client tries again

    def extensions(self) -> dict[str, str]:
        return self._extensions


def _fetch(config: KafkaConfig) -> tuple[str, float]:
    if config.sasl_mechanism == "AWS_MSK_IAM":
        aws = config.aws
        named = re.search(r"\.kafka[a-z-]*\.([a-z0-9-]+)\.amazonaws\.com", config.bootstrap_servers)
        region = aws.region or (named[1] if named else "")
        key = reveal(aws.access_key_id), reveal(aws.access_key_secret)
        return clouds.msk_token(region, *key, aws.role_arn)
    if config.oauth.provider == "google":
        return _google(config.oauth)
    return _client_credentials(config.oauth)


def _google(oauth: OAuthConfig) -> tuple[str, float]:
    """Managed Service for Apache Kafka takes a JWT with the access token for its signature."""
    login, lifetime_s = clouds.google_login()
    if not (subject := oauth.principal or login.account):
        raise DtsError("the Google credentials name no account; set kafka.oauth.principal")
    header = {"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}
    times = {"iat": int(time.time()), "exp": int(login.expiry)}
    claims = {"iss": "Google", "scope": "kafka", "sub": subject, **times}
    parts = json.dumps(header), json.dumps(claims), login.token
    encoded = (base64.urlsafe_b64encode(part.encode()).rstrip(b"=") for part in parts)
    return b".".join(encoded).decode(), lifetime_s


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 60  # a server need not say


def _client_credentials(oauth: OAuthConfig) -> tuple[str, float]:
    """RFC 6749, section 4.4."""
    client, secret = reveal(oauth.client_id) or "", reveal(oauth.client_secret) or ""
    form = {"grant_type": "client_credentials", "scope": oauth.scope, "audience": oauth.audience}
    request = urllib.request.Request(oauth.token_url, headers={"Accept": "application/json"})
    if oauth.client_auth == "post":
        form |= {"client_id": client, "client_secret": secret}
    else:
        pair = base64.b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode())
        request.add_unredirected_header("Authorization", f"Basic {pair.decode()}")
    request.data = urlencode({name: value for name, value in form.items() if value}).encode()
    context = tls_context(oauth.ca_file, None, None, None)
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_S, context=context) as reply:
            grant = msgspec.json.decode(reply.read(_MOST_REPLY_BYTES), type=_Grant, strict=False)
        if re.fullmatch(r"[!-~]+", grant.access_token) and 0 <= grant.expires_in < 1e12:
            return grant.access_token, grant.expires_in
        cause = "its reply holds no usable token"
    except urllib.error.HTTPError as refusal:
        cause = f"status {refusal.code}{_error_code(refusal)}"
    except (OSError, http.client.HTTPException) as error:
        cause = str(getattr(error, "reason", type(error).__name__))
    except (msgspec.DecodeError, UnicodeError):
        cause = "its reply holds no usable token"
    raise DtsError(f"cannot get a token from {oauth.token_url}: {cause}")


def _error_code(refusal: urllib.error.HTTPError) -> str:
    """Such as `invalid_client`. The rest of the reply may repeat what was sent."""
    try:
        with refusal:
            found = re.search(rb'"error"\s*:\s*"([a-z_]{1,40})"', refusal.read(_MOST_REPLY_BYTES))
    except (OSError, http.client.HTTPException):
        return ""
    return f", {found[1].decode()}" if found else ""
