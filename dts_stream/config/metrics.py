"""The `[metrics]` section."""

import re

from dts_stream.config.base import Section
from dts_stream.errors import DtsError

_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)


class MetricsConfig(Section, frozen=True):
    """Port 0 opens no port. `push_url` names a Pushgateway. `audit_share` is of all windows."""

    host: str = "127.0.0.1"
    port: int = 9464
    push_url: str = ""
    push_interval_s: float = 15.0
    audit_share: float = 0.02

    def __post_init__(self) -> None:
        if not self.host:
            raise DtsError("host is empty; use 0.0.0.0 to listen on every interface")
        if not 0 <= self.port <= 65535:
            raise DtsError(f"port is {self.port}, but must be from 1 to 65535, or 0 for none")
        if not 0 <= self.audit_share <= 1:
            raise DtsError(f"audit_share is {self.audit_share}, but must be from 0 to 1")
        if not 0.1 <= self.push_interval_s <= 60:
            raise DtsError(f"push_interval_s is {self.push_interval_s}, but must be from 0.1 to 60")
        if "@" in self.push_url:
            raise DtsError("push_url must hold no password, since settings go into the job graph")
        if self.push_url and not _URL.fullmatch(self.push_url):
            raise DtsError(f"push_url is {self.push_url!r}, but must look like http://HOST:9091")
