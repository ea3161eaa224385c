"""What flows from the windows to the output. A runner may shuffle any of it."""

import apache_beam as beam
import msgspec

from dts_stream.formats.encode import Message
from dts_stream.state.packing import pack, unpack
from dts_stream.stream.live import LiveRows
from dts_stream.stream.roots import Root
from dts_stream.stream.slices import Batch, plain
from dts_stream.windows.live_spans import LiveReady
from dts_stream.windows.readings import Ready


class Ticket(msgspec.Struct, array_like=True):
    """Numbers a shard's work. A root is committed once all the tickets up to its own are in."""

    shard: int
    number: int
    root: Root | None = None


class Work(msgspec.Struct):
    """What a shard lets go of."""

    ready: Ready | None = None
    dead_letters: list[Message] = []
    ticket: Ticket | None = None  # only where the job commits
    shard: str = ""  # by which this process can tell it of windows that the model failed on
    live: LiveReady | None = None


class Output(msgspec.Struct):
    """The messages from one call of the model."""

    windows: list[Message]
    dead_letters: list[Message] = []
    due_ms: list[float] = []
    tickets: list[Ticket] = []
    live: list[LiveRows] = []


class _BatchCoder(beam.coders.Coder):
    """Beam weighs elements by encoding them, which for a batch costs as much as decoding it."""

    def encode(self, batch: Batch) -> bytes:
        return pack(Batch(batch.stamp, plain(batch.records)))

    def decode(self, blob: bytes) -> Batch:
        return unpack(blob, Batch)

    def estimate_size(self, batch: Batch) -> int:
        return sum(len(record.value or b"") for record in batch.records)


beam.coders.registry.register_coder(Batch, _BatchCoder)
