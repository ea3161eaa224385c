"""A store in the runner's state, for a job that has no state topic.

Python's Beam has no map state. So blobs are spread over a few bags, and a bag is read for any blob
in it, and written anew when half of it has been dropped.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import apache_beam as beam
import msgspec
from apache_beam.transforms.userstate import BagStateSpec

from dts_stream.windows.pages import Ref

COLD_BAGS = 16
CHUNK_BYTES = 1 << 20  # Dataflow refuses an element over 80 MB
_BAGS = [BagStateSpec(f"blobs{n}", beam.coders.BytesCoder()) for n in range(1 + COLD_BAGS)]

F = TypeVar("F", bound=Callable[..., Any])


def with_bags(method: F) -> F:
    """Declare the bags as parameters of a DoFn's method, which takes them as `*bags, **named`."""
    signature = inspect.signature(method)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = [each for each in signature.parameters.values() if each.kind == kind]
    bags = [inspect.Parameter(bag.name, kind, default=beam.DoFn.StateParam(bag)) for bag in _BAGS]
    method.__signature__ = signature.replace(parameters=own + bags)  # type: ignore[attr-defined]
    return method


class Shelves(msgspec.Struct):
    """What is in the bags. It is saved with the shard."""

    serial: int = 0
    puts: int = 0
    sizes: dict[int, int] = {}  # by bag, in bytes
    dropped: dict[int, dict[int, int]] = {}  # by bag and serial number, in bytes


class BagStore:
    """A ref is the bag, the serial number and the size. Valid for one call of the DoFn."""

    def __init__(self, bags: Sequence[Any], shelves: Shelves) -> None:
        self._bags, self._shelves = bags, shelves
        self._read: dict[int, dict[int, dict[int, bytes]]] = {}  # at most one bag's contents

    def put(self, blobs: Sequence[bytes], cold: bool = False) -> list[Ref]:
        shelves, refs = self._shelves, []
        # Pages that leave together tend to come back together.
        shelves.puts += cold
        bag = 1 + shelves.puts % COLD_BAGS if cold else 0
        for blob in blobs:
            shelves.serial += 1
            for at in range(0, len(blob), CHUNK_BYTES):
                name = shelves.serial.to_bytes(8) + at.to_bytes(8)
                self._bags[bag].add(name + blob[at : at + CHUNK_BYTES])
            shelves.sizes[bag] = shelves.sizes.get(bag, 0) + len(blob)
            refs.append((bag, shelves.serial, len(blob)))
        self._read.pop(bag, None)
        return refs

    def get(self, ref: Ref) -> bytes:
        bag, serial, _ = ref
        if bag not in self._read:
            self._read = {bag: {}}
            for item in self._bags[bag].read():
                chunks = self._read[bag].setdefault(int.from_bytes(item[:8]), {})
                chunks[int.from_bytes(item[8:16])] = item[16:]
        chunks = self._read[bag][serial]
        return b"".join(chunks[at] for at in sorted(chunks))

    def drop(self, refs: Iterable[Ref]) -> None:
        shelves = self._shelves
        for bag, serial, size in refs:
            shelves.dropped.setdefault(bag, {})[serial] = size
        for bag, dropped in list(shelves.dropped.items()):
            if 2 * (size := sum(dropped.values())) >= shelves.sizes[bag]:
                items = self._bags[bag].read()
                kept = [item for item in items if int.from_bytes(item[:8]) not in dropped]
                self._bags[bag].clear()
                for item in kept:
                    self._bags[bag].add(item)
                shelves.sizes[bag] -= size
                del shelves.dropped[bag]
