"""How the embedded worker's windows get to the model: directly on a CPU, and queued for a GPU."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from dts_stream.stream.batching import Batcher, gather
from dts_stream.stream.steps import Processed
from dts_stream.windows.readings import Ready
from dts_stream.windows.rules import BATCH_CELLS

DEVICE_CELLS = 10_000_000  # of spans: about one full pass of a GPU, and 80 MB
HOLD_S, HELD_CELLS = 1.0, 2 * BATCH_CELLS  # the most that waits for fuller batches on a CPU

Done = tuple[Ready, Processed]


class Feeder:
    """With `queued`, the model has a thread of its own, and the caller goes on decoding.

    Windows gather for as long as that thread is busy. So a batch is as large as the load makes it,
    and none waits for a device that is idle.
    """

    def __init__(self, process: Callable[[Ready], Processed], queued: bool) -> None:
        self._process = process
        self._thread = ThreadPoolExecutor(1, "dts-feeder") if queued else None
        self._running: Future[list[Done]] | None = None
        self._held: list[Ready] = []
        self._cells = 0
        self._batcher, self._emptied_at = Batcher(), time.monotonic()

    @property
    def busy(self) -> bool:
        return self._running is not None or self._batcher.held_cells > 0

    def feed(
        self, parts: Iterable[Ready], drain: bool = False, hold: bool = False
    ) -> Iterator[Done]:
        """Take these windows, and give those that are done: with `drain`, all of them.

        `hold` says that more are about to come, which are worth waiting for.
        """
        if not self._thread:
            yield from (
                (ready, self._process(ready)) for ready in self._batches(parts, hold and not drain)
            )
            return
        for part in parts:
            self._held.append(part)
            self._cells += part.spans.values.size
            if self._cells >= DEVICE_CELLS:
                yield from self._turn(self._thread)
        if not self._running or self._running.done():
            yield from self._turn(self._thread)
        while drain and self._running:
            yield from self._turn(self._thread)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _batches(self, parts: Iterable[Ready], hold: bool) -> Iterator[Ready]:
        batcher, now = self._batcher, time.monotonic()
        for part in parts:
            yield from batcher.add(part)
        if not hold or batcher.held_cells > HELD_CELLS or now > self._emptied_at + HOLD_S:
            yield from batcher.rest()
        if not batcher.held_cells:
            self._emptied_at = time.monotonic()

    def _turn(self, thread: ThreadPoolExecutor) -> list[Done]:
        """Wait for the running batch, and start the next."""
        done, held = self._running.result() if self._running else [], self._held
        self._running = thread.submit(copy_context().run, self._process_all, held) if held else None
        self._held, self._cells = [], 0
        return done

    def _process_all(self, parts: list[Ready]) -> list[Done]:
        return [(ready, self._process(ready)) for ready in gather(parts, DEVICE_CELLS)]
