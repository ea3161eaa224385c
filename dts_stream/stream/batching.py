"""Small batches of windows joined by kind of device, so that one call of a model serves many."""

from collections.abc import Iterable, Iterator

import numpy as np

from dts_stream.model.span import GRAIN
from dts_stream.windows.readings import DeviceKind, Ready
from dts_stream.windows.rules import BATCH_CELLS


class Batcher:
    """Windows keep their order. A full batch has at most so many `cells`, or one window."""

    def __init__(self, cells: int = BATCH_CELLS) -> None:
        self._cells = cells
        self._held: dict[DeviceKind, list[Ready]] = {}
        self.held_cells = 0

    def add(self, part: Ready) -> Iterator[Ready]:
        """The batches that this part fills."""
        size = max(self._cells // part.spans.values[0].size, 1)
        size -= size % GRAIN if size > GRAIN else 0
        same = self._held.setdefault(part.kind, [])
        same.append(part)
        self.held_cells += part.spans.values.size
        if (count := sum(map(len, same))) >= size:
            whole = Ready.concat(self._held.pop(part.kind))
            if count % size:
                self._held[part.kind] = [whole.take(np.arange(count - count % size, count))]
            for first in range(0, count - size + 1, size):
                yield self._release(whole.take(np.arange(first, first + size)))

    def rest(self) -> Iterator[Ready]:
        while self._held:
            yield self._release(Ready.concat(self._held.pop(next(iter(self._held)))))

    def _release(self, batch: Ready) -> Ready:
        self.held_cells -= batch.spans.values.size
        return batch


def gather(parts: Iterable[Ready], cells: int = BATCH_CELLS) -> Iterator[Ready]:
    batcher = Batcher(cells)
    for part in parts:
        yield from batcher.add(part)
    yield from batcher.rest()
