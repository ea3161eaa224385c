"""Let Prometheus read this process's metrics: at a port, and by push if so configured."""

import atexit
import logging
import threading
from collections.abc import Callable

from dts_stream.config.metrics import MetricsConfig
from dts_stream.errors import DtsError
from dts_stream.monitoring import metrics
from dts_stream.monitoring.host import Member
from dts_stream.monitoring.push import Pusher

log = logging.getLogger(__name__)

TAKEOVER_S = 1.0


class _Export:
    def __init__(self, config: MetricsConfig, group: str) -> None:
        self.settings = config, group
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._member = Member(config.host, config.port, group)
        try:
            self._member.share_port()
        except DtsError:
            self._member.close()
            raise
        self._repeat(self._member.share_port, TAKEOVER_S)
        self._pusher = Pusher(config, self._member.own) if config.push_url else None
        if self._pusher:
            self._repeat(self._pusher.push, config.push_interval_s)

    def close(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        if self._pusher:
            self._pusher.withdraw()
        self._member.close()

    def _repeat(self, task: Callable[[], None], every_s: float) -> None:
        """Trouble with monitoring must not stop the stream, so it is logged, once a spell."""

        def loop() -> None:
            failing, wait_s = False, 0.0
            while not self._stopped.wait(wait_s):
                wait_s = every_s
                try:
                    task()
                    failing = False
                except (DtsError, OSError) as error:
                    if not failing:
                        log.error("%s", error)
                    failing = True

        self._threads.append(threading.Thread(target=loop, name="dts-metrics", daemon=True))
        self._threads[-1].start()


_export: _Export | None = None
_lock = threading.RLock()


def start(config: MetricsConfig, group: str = "dts-stream") -> None:
    """Begin a run's export, from zero. A repeated call with the same settings does nothing.

    `group`, the consumer group, tells apart pipelines that share a host or a Prometheus.
    """
    global _export
    with _lock:
        if not _export or _export.settings != (config, group):
            stop()
            metrics.reset()
            _export = _Export(config, group)


@atexit.register
def stop() -> None:
    """Free the port, for a process that outlives its run."""
    global _export
    with _lock:
        if _export:
            _export.close()
        _export = None
