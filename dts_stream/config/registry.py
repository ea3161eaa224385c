"""The `[registry]` section."""

from urllib.parse import urlsplit

from dts_stream.config.base import Section
from dts_stream.config.secret import Secret, check_no_pem
from dts_stream.errors import DtsError


class RegistryConfig(Section, frozen=True):
    """A schema registry with Confluent's API."""

    url: str = ""
    username: str | Secret | None = None
    password: Secret | None = None
    token: Secret | None = None
    ca_file: str | Secret | None = None
    cert_file: str | Secret | None = None
    key_file: str | Secret | None = None
    key_password: Secret | None = None

    def __post_init__(self) -> None:
        check_no_pem(ca_file=self.ca_file, cert_file=self.cert_file, key_file=self.key_file)
        # No message shows the URL, which may have been given with a password in it.
        if "@" in self.url:
            raise DtsError("url must hold no login: set username and password")
        if self.url and not _is_url(self.url):
            raise DtsError("url must be like https://registry.example.com:8081")
        if bool(self.username) != bool(self.password):
            raise DtsError("username and password go together: set both or neither")
        if self.token and self.password:
            raise DtsError("give either a token, or a username and a password")
        if (self.ca_file or self.cert_file) and not self.url.startswith("https:"):
            raise DtsError("ca_file and cert_file need a url that starts with https://")


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        located = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    plain = text.isascii() and text.isprintable() and not set(text) & set(" ?#")
    return plain and located and text.startswith(("http://", "https://"))
