"""The model, as `RunInference` calls it."""

import atexit
import functools
import gc
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from apache_beam.ml.inference.base import ModelHandler

from dts_stream.beam.elements import Output, Work
from dts_stream.beam.worker import read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.monitoring import metrics
from dts_stream.stream import steps
from dts_stream.windows.readings import Heading, Ready
from dts_stream.windows.windower import MOST_RETRIES

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

BATCH_WINDOWS = 256


class _Failures:
    """A pipeline has no way back, so a shard in this process fetches the windows to try again."""

    def __init__(self) -> None:
        self._by_shard: dict[str, list[Heading]] = {}
        self._lock = threading.Lock()

    def give(self, shard: str, failed: Iterable[Heading]) -> None:
        with self._lock:
            waiting = self._by_shard.setdefault(shard, [])
            waiting += failed
            del waiting[MOST_RETRIES:]

    def take(self, shard: str) -> list[Heading]:
        with self._lock:
            return self._by_shard.pop(shard, [])


failures = _Failures()


class Handler(ModelHandler[Work, Output, Any]):
    """Joins the shards' windows within a bundle, so one call serves many series."""

    def __init__(self, model: str, config: Config) -> None:
        super().__init__(
            min_batch_size=BATCH_WINDOWS, max_batch_size=BATCH_WINDOWS, element_size_fn=_weight
        )
        self._model, self._config = model, config

    def load_model(self) -> "Imputer":
        from dts_stream.model.imputer import Imputer

        serve_metrics(self._config)
        model = Imputer.load(self._model, read_bytes, self._config.model.device)
        metrics.model(model.info.id, model.device, model.info.channels)
        _freeze_heap()
        return model

    def run_inference(
        self, batch: Sequence[Work], model: "Imputer", inference_args: object = None
    ) -> Iterable[Output]:
        output = Output(
            [],
            dead_letters=[letter for work in batch for letter in work.dead_letters],
            tickets=[work.ticket for work in batch if work.ticket],
        )
        if parts := [work.ready for work in batch if work.ready]:
            ready = Ready.concat(parts)
            output.windows, failed = steps.process(model, ready, self._config)
            output.due_ms = [heading.due_ms for heading in ready.headings]
            for work in batch if failed else ():
                if work.ready and work.shard:
                    failures.give(work.shard, set(failed).intersection(work.ready.headings))
        return [output]

    def get_num_bytes(self, batch: Sequence[Work]) -> int:
        return sum(work.ready.spans.values.nbytes for work in batch if work.ready)


@functools.cache
def _freeze_heap() -> None:
    """Every few batches of records, the collector would walk all of torch's and Beam's objects."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or C extensions report their frozen objects as leaks


def _weight(work: Work) -> int:
    return len(work.ready or work.dead_letters) or 1
