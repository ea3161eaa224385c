"""What the DoFns share within one worker process."""

import threading
import time
import uuid
from collections.abc import Callable
from typing import Generic, TypeVar

from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider

from dts_stream.config import Config
from dts_stream.monitoring import export

T = TypeVar("T")

PARKED_S = 120.0


class Parking(Generic[T]):
    """Keeps live objects between bundles, which a runner may give to any instance of a DoFn.

    Beam state holds the token. A token is random and works once, so a retried bundle, or one that
    follows work done elsewhere, finds nothing and rebuilds the object from state.
    """

    def __init__(self, discard: Callable[[T], None] = lambda _: None) -> None:
        self._parked: dict[str, tuple[float, T]] = {}
        self._discard, self._lock = discard, threading.Lock()

    def park(self, thing: T) -> str:
        token, now = uuid.uuid4().hex, time.monotonic()
        with self._lock:
            self._parked[token] = now, thing
            oldest = next(iter(self._parked))
            stale = self._parked.pop(oldest) if now - self._parked[oldest][0] > PARKED_S else None
        if stale:
            self._discard(stale[1])
        return token

    def take(self, token: str) -> T | None:
        with self._lock:
            parked = self._parked.pop(token, None)
        return parked[1] if parked else None


def read_bytes(path: str) -> bytes:
    """A file from any of Beam's filesystems. Each has errors of its own, which become OSError."""
    # Outside a pipeline there are no options, without which S3 and Azure do not open.
    if not (FileSystems._pipeline_options or RuntimeValueProvider.runtime_options):
        FileSystems.set_options(PipelineOptions([]))
    try:
        with FileSystems.open(path, compression_type=CompressionTypes.UNCOMPRESSED) as file:
            return file.read()
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error)) from error


def serve_metrics(config: Config) -> None:
    if config.metrics.port or config.metrics.push_url:
        export.start(config.metrics, config.kafka.group)


def now_ms() -> float:
    return time.time() * 1000
