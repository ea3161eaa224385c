"""Push to a Prometheus Pushgateway, for workers that come and go where no scrape reaches them."""

import socket
import time
from contextlib import suppress
from http.client import HTTPException
from urllib.request import urlopen

from prometheus_client import delete_from_gateway, push_to_gateway
from prometheus_client.parser import text_string_to_metric_families

from dts_stream.config.metrics import MetricsConfig
from dts_stream.errors import DtsError
from dts_stream.monitoring.host import Own

JOB = "dts-stream"
MISSED_PUSHES = 8
_TIMEOUT_S = 5
_FAILURES = (OSError, ValueError, HTTPException)


class Pusher:
    def __init__(self, config: MetricsConfig, own: Own) -> None:
        self._url, self._own = config.push_url.rstrip("/"), own
        self._key = own.labels | {"instance": socket.gethostname()}
        self._expiry_s = MISSED_PUSHES * config.push_interval_s
        self._next_sweep = 0.0

    def push(self) -> None:
        try:
            push_to_gateway(self._url, JOB, self._own, self._key, _TIMEOUT_S)
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + self._expiry_s / 2
                self._sweep()
        except _FAILURES as error:
            raise DtsError(f"cannot push metrics to {self._url}: {error}") from None

    def withdraw(self) -> None:
        with suppress(*_FAILURES):
            delete_from_gateway(self._url, JOB, self._key, _TIMEOUT_S)

    def _sweep(self) -> None:
        """Delete what this group's killed workers left: a Pushgateway forgets nothing by itself."""
        with urlopen(f"{self._url}/metrics", timeout=_TIMEOUT_S) as page:
            lines = [line.decode() for line in page if line.startswith(b"push_time_seconds{")]
        pushes = [
            ({name: sample.labels.get(name, "") for name in self._key}, sample.value)
            for family in text_string_to_metric_families("".join(lines))
            for sample in family.samples
            if (sample.labels.get("job"), sample.labels.get("group")) == (JOB, self._key["group"])
        ]
        # The newest push is the present by the gateway's clock, whatever ours says.
        now = max((pushed for _, pushed in pushes), default=0)
        for key, pushed in pushes:
            if pushed < now - self._expiry_s:
                delete_from_gateway(self._url, JOB, key, _TIMEOUT_S)
