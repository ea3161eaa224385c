"""A store that lasts as long as the process, for input that is all at hand."""

from collections.abc import Iterable, Sequence
from itertools import count

from dts_stream.windows.pages import Ref


class MemoryStore:
    def __init__(self) -> None:
        self.blobs: dict[Ref, bytes] = {}
        self._numbers = count()

    def put(self, blobs: Sequence[bytes], cold: bool = False) -> list[Ref]:
        refs = [(0, 0, next(self._numbers)) for _ in blobs]
        self.blobs.update(zip(refs, blobs, strict=True))
        return refs

    def get(self, ref: Ref) -> bytes:
        return self.blobs[ref]

    def drop(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            self.blobs.pop(ref, None)
