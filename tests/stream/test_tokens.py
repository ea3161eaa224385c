"""OAUTHBEARER against a real broker, and the clouds' tokens against what their brokers expect."""

import json
import logging
import pickle
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from kafka.net.sasl.msk import AwsMskIamClient

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.leases import Lease
from dts_stream.stream import clients, tokens
from tests.stream import cloud as stand_in
from tests.stream.checks import Topics, eventually, given, measurements, messages
from tests.stream.test_security import certificate

MSK = "b-1.plant.abc123.c2.kafka.eu-north-1.amazonaws.com:9098"  # only ever read for its region
TLS = {"security_protocol": "SASL_SSL", "sasl_mechanism": "OAUTHBEARER"}


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with stand_in.running(tmp_path, monkeypatch) as server:
        yield server


def oauth(url, **changes):
    login = {"client_id": stand_in.CLIENT, "client_secret": {"env": "CLIENT_SECRET"}}
    return TLS | {"oauth": {"token_url": f"{url}/token", **login, **changes}}


def token(kafka):
    return tokens.Provider(load_config(kafka=kafka).kafka).token()


@pytest.mark.kafka
def test_a_job_outlives_its_tokens_and_an_outage_of_their_server(
    private_kafka, cloud, running, tmp_path, monkeypatch, caplog
):
    cert, keystore = certificate(tmp_path, "broker")
    package = "org.apache.kafka.common.security.oauthbearer"
    module = f"{package}.OAuthBearer"
    listener = "listener.name.sasl_ssl.oauthbearer.sasl"
    broker = private_kafka(
        protocols=["SASL_SSL"],
        jvm_options=[f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={cloud.url}/jwks"],
        properties={
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "sasl.oauthbearer.jwks.endpoint.url": f"{cloud.url}/jwks",
            "sasl.oauthbearer.expected.audience": "kafka",
            # This release's default validator checks neither signature nor audience.
            "sasl.oauthbearer.jwt.validator.class": f"{package}.BrokerJwtValidator",
            "connections.max.reauth.ms": 3_600_000,  # so a session ends with its token
            f"{listener}.server.callback.handler.class": f"{module}ValidatorCallbackHandler",
            f"{listener}.jaas.config": f"{module}LoginModule required;",
        },
    )
    topics, sent = Topics(broker.address, lambda _, name: name), messages("a", range(192))
    with topics.admin() as admin:
        admin.create_topics([topics.input, topics.output], wait_for_metadata=True)
    stored = "projects/example-project/secrets/kafka"
    cloud.stored[f"{stored}/versions/latest"] = stand_in.CLIENT_SECRET.encode()
    reach = {"bootstrap_servers": broker.addresses["SASL_SSL"], "ca_file": cert, "commit_s": 0.2}
    login = {"client_secret": {"secret_manager": stored}, "extensions": {"logicalCluster": "a-1"}}
    config = topics.config(kafka=reach | oauth(cloud.url, **login))
    cloud.lifetime_s = 4
    caplog.set_level(logging.DEBUG)

    def has_filled(steps):
        return given(sent[:steps]).items() <= measurements(topics.windows()).items()

    with running(config) as worker:
        topics.send(sent[:96])
        eventually(lambda: worker.done() or (has_filled(64) and len(cloud.issued) > 2))
        cloud.away = True
        eventually(lambda: worker.done() or "re-authentication failed" in caplog.text)
        topics.send(sent[96:])
        cloud.away, cloud.lifetime_s = False, 3600
        eventually(lambda: worker.done() or has_filled(160))
    assert has_filled(160)

    monkeypatch.setattr(clients, "CONNECT_MS", 3000)
    with pytest.raises(DtsError, match="what the token permits"):
        clients.check_topics(load_config(kafka=reach | oauth(cloud.url, audience="other")).kafka)
    hidden = stand_in.CLIENT_SECRET, stand_in.GOOGLE_TOKEN, *cloud.issued
    assert not any(each in caplog.text or each.encode() in pickle.dumps(config) for each in hidden)


@pytest.mark.parametrize("way", ["basic", "post"])
def test_clients_share_one_token(cloud, way):
    assert {token(oauth(cloud.url, client_auth=way)) for _ in range(3)} == set(cloud.issued)
    assert len(cloud.asked) == 1


def test_a_wrong_secret_fails_at_once_and_is_not_repeated(cloud, monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", "mistyped")
    with pytest.raises(DtsError, match=r"status 401, invalid_client$"):
        token(oauth(cloud.url))


@pytest.mark.parametrize(
    "reply",
    [
        b"<html>",
        b"\xff",
        {},
        [],
        {"access_token": "a\x01b"},
        {"access_token": "a", "expires_in": -1},
    ],
)
def test_a_reply_that_is_no_grant_gives_one_line(cloud, reply):
    cloud.reply = 200, reply
    with pytest.raises(DtsError, match="no usable token"):
        token(oauth(cloud.url))


def test_a_lease_is_renewed_early_and_serves_through_an_outage_until_it_ends():
    now, asked = 0, []

    def fetch():
        asked.append(now)
        if 100 <= now < 200:
            raise DtsError("away")
        return now, 100

    lease, seen = Lease(fetch, clock=lambda: now), {}
    for now in (0, 49, 50, 100, 101, 149, 150, 200):
        try:
            seen[now] = lease.get()
        except DtsError as error:
            seen[now] = str(error)
    assert seen == {0: 0, 49: 0, 50: 50, 100: 50, 101: 50, 149: 50, 150: "away", 200: 200}
    assert 49 not in asked and 101 not in asked


def test_googles_token_wraps_the_access_token_and_names_the_account(cloud):
    header, claims, access = map(
        stand_in.decoded, token(TLS | {"oauth": {"provider": "google"}}).split(".")
    )
    assert json.loads(header) == {"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}
    claims = json.loads(claims)
    assert (claims["sub"], claims["scope"]) == (stand_in.ACCOUNT, "kafka")
    assert claims["exp"] == pytest.approx(time.time() + 3600, abs=600)
    assert access == stand_in.GOOGLE_TOKEN


@pytest.mark.parametrize(
    ("aws", "key"),
    [
        ({}, stand_in.AWS_KEY),
        ({"role_arn": "arn:aws:iam::123456789012:role/kafka"}, stand_in.ROLE_KEY),
        (
            {"access_key_id": "OTHER", "access_key_secret": {"env": "CLIENT_SECRET"}},
            ("OTHER", stand_in.CLIENT_SECRET),
        ),
    ],
)
def test_the_msk_signature_is_the_one_that_another_signer_makes(cloud, aws, key, caplog):
    caplog.set_level(logging.DEBUG)
    kafka = TLS | {"sasl_mechanism": "AWS_MSK_IAM", "bootstrap_servers": MSK, "aws": aws}
    url = urlsplit(stand_in.decoded(token(kafka)))
    query = dict(parse_qsl(url.query))
    other = AwsMskIamClient(url.netloc, *key[:2], "eu-north-1", *key[2:])
    other.timestamp, other.datestamp = query["X-Amz-Date"], query["X-Amz-Date"][:8]
    assert json.loads(other.first_message())["x-amz-signature"] == query["X-Amz-Signature"]
    assert not any(each in caplog.text for each in (*key[1:], query["X-Amz-Signature"]))


@pytest.mark.parametrize(
    ("kafka", "complaint"),
    [
        ({"bootstrap_servers": "127.0.0.1:1"}, r"set kafka\.aws\.region"),
        ({"bootstrap_servers": MSK}, "found no credentials"),
    ],
)
def test_msk_says_what_it_lacks(cloud, monkeypatch, kafka, complaint):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(DtsError, match=complaint):
        token(TLS | {"sasl_mechanism": "AWS_MSK_IAM"} | kafka)


@pytest.mark.parametrize(
    ("kafka", "complaint"),
    [
        (TLS, "needs token_url"),
        (oauth("http://login.invalid"), "must be https"),
        (oauth("https://me:hunter2@login.invalid"), "hold no password"),
        (oauth("https://login.invalid", client_secret="hunter2"), "client_secret is not valid"),
        (oauth("https://login.invalid", extensions={"a": "b\x01"}), "an extension"),
        (oauth("https://login.invalid") | {"sasl_mechanism": "PLAIN"}, "needs sasl_mechanism"),
        (
            TLS | {"security_protocol": "SASL_PLAINTEXT", "oauth": {"provider": "google"}},
            "SASL_SSL",
        ),
        ({"sasl_mechanism": "AWS_MSK_IAM"}, "SASL_SSL"),
        ({"aws": {"access_key_secret": "hunter2"}}, "access_key_secret is not valid"),
    ],
)
def test_a_login_that_cannot_work_or_would_leak_is_refused(kafka, complaint):
    with pytest.raises(DtsError, match=complaint) as refusal:
        load_config(kafka=kafka)
    assert "hunter2" not in str(refusal.value)
