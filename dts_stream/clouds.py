"""Google's and Amazon's credentials, by their own libraries, which are extras."""

import base64
import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from functools import cache
from typing import Any, NamedTuple

from dts_stream.errors import DtsError
from dts_stream.leases import TIMEOUT_S, Lease

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
# gcloud's own name for it. It serves a Private Service Connect endpoint.
_ENDPOINT_VARIABLE = "CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER"
_TALKATIVE = "azure", "boto3", "botocore", "google.auth", "google.oauth2", "google.cloud.storage"


def keep_quiet(*loggers: str) -> None:
    """At debug level these log requests and replies, with the credentials in them."""
    for name in loggers or _TALKATIVE:
        logger = logging.getLogger(name)
        logger.setLevel(max(logger.getEffectiveLevel(), logging.INFO))


@contextmanager
def _needing(extra: str, purpose: str) -> Iterator[None]:
    keep_quiet()
    try:
        yield
    except ImportError:
        raise DtsError(
            f"{purpose} needs the {extra} extra: run pip install '.[{extra}]' in the checkout"
        ) from None


class GoogleLogin(NamedTuple):
    token: str
    expiry: float  # in seconds since the epoch
    account: str  # empty where the credentials name none, as a person's do not


def _google_transport() -> Any:
    with _needing("gcp", "logging in to Google Cloud"):
        from google.auth.transport.requests import Request

    class Impatient(Request):
        def __call__(self, *args: Any, **options: Any) -> Any:
            return super().__call__(*args, **options | {"timeout": TIMEOUT_S})

    return Impatient()


def google_login() -> tuple[GoogleLogin, float]:
    """A new access token of the Application Default Credentials, and its lifetime."""
    transport = _google_transport()
    import google.auth

    try:
        credentials: Any = google.auth.default([_GOOGLE_SCOPE], transport)[0]
        credentials.refresh(transport)
    except google.auth.exceptions.GoogleAuthError as error:
        cause = str(error.args[0] if error.args else type(error).__name__).splitlines()[0][:300]
        raise DtsError(f"cannot log in to Google Cloud: {cause}") from None
    now = time.time()
    expiry = credentials.expiry.replace(tzinfo=UTC).timestamp() if credentials.expiry else now + 60
    account = getattr(credentials, "service_account_email", None) or ""
    return GoogleLogin(credentials.token, expiry, account), expiry - now


@cache
def _google_lease() -> Lease[GoogleLogin]:
    return Lease(google_login)


def read_secret_manager(name: str) -> bytes:
    """`name` is that of a secret, for its latest version, or of one version."""
    version = name if "/versions/" in name else f"{name}/versions/latest"
    place = re.search(r"^projects/[^/]+/locations/([^/]+)/", name)
    host = f"secretmanager.{place[1]}.rep" if place else "secretmanager"
    endpoint = os.environ.get(_ENDPOINT_VARIABLE) or f"https://{host}.googleapis.com"
    headers = {"Authorization": f"Bearer {_google_lease().get().token}"}
    from google.auth.exceptions import TransportError

    try:
        reply = _google_transport()(f"{endpoint.rstrip('/')}/v1/{version}:access", headers=headers)
        if reply.status == 200:
            return base64.b64decode(json.loads(reply.data)["payload"]["data"])
        remedies = {403: ": the account needs the role Secret Accessor", 404: ": check its name"}
        cause = f"status {reply.status}{remedies.get(reply.status, '')}"
    except TransportError:
        cause = f"{endpoint} does not answer"
    except (ValueError, KeyError, TypeError):
        cause = "the reply holds no secret"
    raise DtsError(f"cannot read {name} from Secret Manager: {cause}")


def msk_token(
    region: str, key_id: str | None, key_secret: str | None, role_arn: str
) -> tuple[str, float]:
    """A signed request to connect, and its lifetime. Without a key, AWS's usual chain is asked."""
    with _needing("aws", "AWS_MSK_IAM"):
        import boto3
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        from botocore.config import Config
        from botocore.credentials import CredentialProvider
        from botocore.exceptions import BotoCoreError, ClientError

    class OfSession(CredentialProvider):
        def load(self) -> Any:
            if not (credentials := session.get_credentials()):
                raise DtsError("AWS_MSK_IAM found no credentials; set them in [kafka.aws]")
            return credentials.get_frozen_credentials()

    try:
        session = boto3.Session(key_id, key_secret, region_name=region or None)
        if not (region := session.region_name):
            raise DtsError("the brokers' names show no AWS region; set kafka.aws.region")
        if role_arn:
            once = {"total_max_attempts": 1}
            limits = Config(connect_timeout=TIMEOUT_S, read_timeout=TIMEOUT_S, retries=once)
            sts = session.client("sts", config=limits)
            role = sts.assume_role(RoleArn=role_arn, RoleSessionName="dts-stream")["Credentials"]
            session = boto3.Session(
                role["AccessKeyId"], role["SecretAccessKey"], role["SessionToken"]
            )
        sign = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider
        token, expiry_ms = sign(region, OfSession())
    except ClientError as error:  # whose text may quote the signed request
        raise DtsError(f"cannot log in to AWS: {error.response['Error'].get('Code')}") from None
    except BotoCoreError as error:
        raise DtsError(f"cannot log in to AWS: {error}") from None
    return token, expiry_ms / 1000 - time.time()
