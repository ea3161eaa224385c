"""What a commit records: for each shard a root, from which all of its state can be found."""

import zlib

import msgspec

from dts_stream.config import Config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.state.journal import Journal
from dts_stream.stream.slices import Position
from dts_stream.windows import intervals
from dts_stream.windows.pages import Ref


class Job(msgspec.Struct, frozen=True):
    """What two workers must agree on to share a group."""

    output: str
    shape: tuple[int, int, int, int]  # a sole model's step and context, the window and lookahead
    contents: int  # a digest of the channels, and of the input's and the output's formats

    @classmethod
    def of(cls, config: Config, catalogue: Catalogue) -> "Job":
        windows, source = config.windows, config.input
        schemas = sorted(
            (k.schema.step_ms, k.context, sorted(k.schema.channels)) for k in catalogue.given
        )
        takes = config.fleet.include, config.fleet.exclude
        formats = source.format, source.series, config.output.format
        digest = zlib.crc32(msgspec.json.encode([schemas, takes, formats]))
        step_ms, context = schemas[0][:2] if len(schemas) == 1 else (0, 0)
        return cls(
            config.output.topic, (step_ms, context, windows.window, windows.lookahead), digest
        )


class Progress(msgspec.Struct, array_like=True):
    """Which offsets of one partition a shard has taken. They may come in any order, and twice."""

    epoch: str
    taken: intervals.Edges = []
    level_ms: float = 0
    earlier: list[str] = []  # epochs that are over

    @property
    def position(self) -> Position:
        return Position(self.epoch, intervals.reach(self.taken))


class Root(msgspec.Struct):
    shard: int
    shards: int
    job: Job
    run: str = ""
    number: int = 0  # rises with each save
    seen: Ref | None = None  # the checkpoint that this state was last restored from
    journal: Journal = msgspec.field(default_factory=Journal)
    garbage: list[Ref] = []  # blobs that earlier roots needed, and this one does not
    progress: dict[int, Progress] = {}
    partitions: int = 0
    ends: dict[int, int] = {}  # where a run to the end stops
    final: bool = False
    # For a source other than Kafka: when its last batch came, and whether that was recent.
    heard: tuple[float, bool] = (0, False)


class Checkpoint(msgspec.Struct):
    run: str
    roots: list[Root]

    @property
    def positions(self) -> dict[int, Position]:
        """For each partition, how far every shard has come."""
        found = {}
        for partition in {number for root in self.roots for number in root.progress}:
            each = [root.progress.get(partition, Progress("")) for root in self.roots]
            epoch = max(each, key=lambda one: (len(one.earlier), one.epoch)).epoch
            offset = min(one.position.offset if one.epoch == epoch else 0 for one in each)
            found[partition] = Position(epoch, offset)
        return found
