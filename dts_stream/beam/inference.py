"""The model, as `RunInference` calls it."""

import atexit
import functools
import gc
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from apache_beam.ml.inference.base import ModelHandler

from dts_stream.beam.elements import Output, Work
from dts_stream.beam.worker import read_bytes, serve_metrics
from dts_stream.config import Config
from dts_stream.stream import steps
from dts_stream.stream.batching import gather
from dts_stream.stream.live import LiveFiller
from dts_stream.windows.readings import Heading
from dts_stream.windows.rules import BATCH_CELLS
from dts_stream.windows.windower import MOST_RETRIES

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models

CALL_CELLS = 2 * BATCH_CELLS  # of spans; the model shares them evenly among its passes
_LETTER_CELLS = 5000  # what a dead letter counts as, since it may be large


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


class _Resident:
    """Beam lets go of this when no DoFn uses it, or at exit, and says nothing."""

    def __init__(self, models: "Models", config: Config) -> None:
        self.models, self.live_filler = models, LiveFiller(models, config)
        weakref.finalize(self, models.close)


class Handler(ModelHandler[Work, Output, Any]):
    """Joins the shards' windows within a bundle, so one call serves many series."""

    def __init__(self, models: list[str], config: Config, group: Config | None) -> None:
        super().__init__(
            min_batch_size=CALL_CELLS, max_batch_size=CALL_CELLS, element_size_fn=_weight
        )
        self._models, self._config, self._group = models, config, group

    def load_model(self) -> "_Resident":
        from dts_stream.fleet.models import Models

        serve_metrics(self._config)
        models = Models(self._config, self._models, read_bytes, self._group)
        resident = _Resident(models, self._config)
        _freeze_heap()
        return resident

    def run_inference(
        self, batch: Sequence[Work], model: "_Resident", inference_args: object = None
    ) -> Iterable[Output]:
        output = Output(
            [],
            dead_letters=[letter for work in batch for letter in work.dead_letters],
            tickets=[work.ticket for work in batch if work.ticket],
            live=list(model.live_filler.process(work.live for work in batch if work.live)),
        )
        for ready in gather((work.ready for work in batch if work.ready), CALL_CELLS):
            messages, failed = steps.process(model.models, ready, self._config)
            output.windows += messages
            output.due_ms += [heading.due_ms for heading in ready.headings]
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
    ready = work.live.ready if work.live else work.ready
    return ready.spans.values.size if ready else len(work.dead_letters) * _LETTER_CELLS or 1
