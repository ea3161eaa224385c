"""One server on loopback that stands in for an OAuth 2 server, Google's services and Amazon's."""

import base64
import json
import os
import socket
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from dts_stream import clouds, secrets
from dts_stream.stream import tokens

CLIENT, CLIENT_SECRET = "dts", "made up: 100% +test"
ACCOUNT, GOOGLE_TOKEN = "worker@example-project.iam.gserviceaccount.com", "made-up-google-token"
AWS_KEY = "MADEUPKEY", "made-up-aws-secret"
ROLE_KEY = "MADEUPROLEKEY", "made-up-role-secret", "made-up-session-token"


def encoded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decoded(text):
    return base64.urlsafe_b64decode(text + "==").decode()


@cache
def signing_key():
    return rsa.generate_private_key(65537, 2048)


class Cloud(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stored = {}  # by a secret's version, or by an object's bucket and key
        self.asked, self.issued, self.stall = [], [], threading.Lock()
        self.lifetime_s, self.away, self.reply = 3600, False, None

    def jwt(self, audience):
        now = int(time.time())
        claims = {"sub": CLIENT, "aud": audience, "iat": now, "exp": now + self.lifetime_s}
        parts = {"alg": "RS256", "kid": "1"}, claims | {"jti": str(len(self.issued))}
        body = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        signature = signing_key().sign(body.encode(), padding.PKCS1v15(), hashes.SHA256())
        self.issued.append(f"{body}.{encoded(signature)}")
        return self.issued[-1]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        with self.server.stall:
            self.server.asked.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = (
            (503, {}) if self.server.away else self.answer(dict(parse_qsl(body.decode())))
        )
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply)

    do_POST = do_HEAD = do_GET

    def answer(self, form):
        cloud, login = self.server, self.headers.get("Authorization", "")
        if self.path == "/jwks":
            modulus = signing_key().public_key().public_numbers().n.to_bytes(256)
            key = {"kty": "RSA", "kid": "1", "use": "sig", "n": encoded(modulus), "e": "AQAB"}
            return 200, {"keys": [key]}
        if self.path == "/token":
            return cloud.reply or self.grant(form, login)
        if self.path == "/google/token":
            return 200, {"access_token": GOOGLE_TOKEN, "expires_in": 3600}
        if self.path.startswith("/v1/"):
            content = cloud.stored.get(self.path.removeprefix("/v1/").removesuffix(":access"))
            if login != f"Bearer {GOOGLE_TOKEN}" or content is None:
                return 404, {}
            return 200, {"payload": {"data": base64.b64encode(content).decode()}}
        if "/storage/v1/b/" in self.path and login == f"Bearer {GOOGLE_TOKEN}":
            bucket, _, name = urlsplit(self.path).path.partition("/b/")[2].partition("/o/")
            content = cloud.stored.get(f"{bucket}/{name}", b"")
            described = {"name": name or bucket, "size": len(content), "generation": 1}
            return 200, content if "alt=media" in self.path else described
        if f"Credential={AWS_KEY[0]}/" not in login:
            return 403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
        if form.get("Action") == "AssumeRole":
            names = "AccessKeyId", "SecretAccessKey", "SessionToken"
            key = "".join(f"<{n}>{part}</{n}>" for n, part in zip(names, ROLE_KEY, strict=True))
            result = f"<AssumeRoleResult><Credentials>{key}</Credentials></AssumeRoleResult>"
            return 200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode()
        content = cloud.stored.get(self.path.lstrip("/"))
        return (404, b"") if content is None else (200, content)

    def grant(self, form, login):
        given = [form.get("client_id"), form.get("client_secret")]
        if login:
            given = [*map(unquote_plus, base64.b64decode(login.split()[1]).decode().split(":"))]
        if given != [CLIENT, CLIENT_SECRET] or form["grant_type"] != "client_credentials":
            return 401, {"error": "invalid_client", "error_description": f"not {given}"}
        token = self.server.jwt(form.get("audience", "kafka"))
        return 200, {"access_token": token, "expires_in": self.server.lifetime_s}


@contextmanager
def running(folder, monkeypatch):
    """The libraries get made-up credentials and this server, and may look nowhere else."""
    with Cloud() as cloud:
        pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        account = {
            "type": "service_account",
            "project_id": "example-project",
            "client_email": ACCOUNT,
            "private_key": signing_key().private_bytes(*pem, serialization.NoEncryption()).decode(),
            "token_uri": f"{cloud.url}/google/token",
        }
        (folder / "account.json").write_text(json.dumps(account))
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name, value in {
            "CLIENT_SECRET": CLIENT_SECRET,
            "GOOGLE_APPLICATION_CREDENTIALS": folder / "account.json",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER": cloud.url,
            "STORAGE_EMULATOR_HOST": cloud.url,
            "NO_GCE_CHECK": "true",
            "AWS_ACCESS_KEY_ID": AWS_KEY[0],
            "AWS_SECRET_ACCESS_KEY": AWS_KEY[1],
            "AWS_ENDPOINT_URL": cloud.url,
            "AWS_CONFIG_FILE": folder / "none",
            "AWS_SHARED_CREDENTIALS_FILE": folder / "none",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            monkeypatch.setenv(name, str(value))
        elsewhere, look_up = [], socket.getaddrinfo

        def only_loopback(host, *rest, **named):
            if host != "127.0.0.1":
                elsewhere.append(host)
                raise OSError(f"{host} is not loopback")
            return look_up(host, *rest, **named)

        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        forget()
        threading.Thread(target=cloud.serve_forever, args=(0.02,), daemon=True).start()
        yield cloud
        cloud.shutdown()
    assert not elsewhere


def forget():
    """As in a new process."""
    tokens._leases.clear()
    secrets._remote.cache_clear()
    clouds._google_lease.cache_clear()
