"""How the embedded worker's windows get to the model: at once on a CPU, and queued for a GPU."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

from dts_stream.stream.steps import Processed, gather
from dts_stream.windows.readings import Ready

DEVICE_CELLS = 10_000_000  # of spans: about one full pass of a GPU, and 80 MB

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

    @property
    def busy(self) -> bool:
        return self._running is not None

    def feed(self, parts: Iterable[Ready], drain: bool = False) -> Iterator[Done]:
        """Take these windows, and give those that are done: with `drain`, all of them."""
        if not self._thread:
            yield from ((ready, self._process(ready)) for ready in gather(parts))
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

    def _turn(self, thread: ThreadPoolExecutor) -> list[Done]:
        """Wait for the running batch, and start the next."""
        done, held = self._running.result() if self._running else [], self._held
        self._running = thread.submit(copy_context().run, self._process_all, held) if held else None
        self._held, self._cells = [], 0
        return done

    def _process_all(self, parts: list[Ready]) -> list[Done]:
        return [(ready, self._process(ready)) for ready in gather(parts, DEVICE_CELLS)]
