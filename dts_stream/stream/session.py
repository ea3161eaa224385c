"""The embedded worker's state and work under one assignment of partitions.

There are as many shards as partitions, and shard `n` goes with partition `n`. A reading is passed
to its series' shard, so it does not matter how the input is keyed.
"""

import logging
import time
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from kafka import KafkaConsumer
from kafka.errors import CommitFailedError, KafkaError, RebalanceInProgressError

from dts_stream.config import Config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.monitoring import metrics
from dts_stream.state.packing import pack, unpack
from dts_stream.stream import clients, steps
from dts_stream.stream.anticipation import Anticipator
from dts_stream.stream.committer import Committer
from dts_stream.stream.exchange import Exchange, Mail
from dts_stream.stream.feeder import Feeder
from dts_stream.stream.group import Group, Offsets
from dts_stream.stream.live import LiveFiller
from dts_stream.stream.roots import Job, Root
from dts_stream.stream.shard import Shard
from dts_stream.stream.slices import Batch, Position, Slice, cut, shard_of
from dts_stream.stream.source import POLL_MS, Source
from dts_stream.windows.windower import Windower

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models

log = logging.getLogger(__name__)

_REBALANCING = (CommitFailedError, RebalanceInProgressError)
_LAST_COMMIT_S = 0.2  # between tries, once there is nothing left to read
# Between two reads, unless work is waiting. A turn costs 2 ms however few its records.
_PACE_S = 0.015
_IDLE_MS = 5  # with no record for so long, there is time for windows that have yet to close
_BURST = 256  # windows in a row, which take longer than a save


class _Outdated(KafkaError):
    retriable = True


def _digest(value: object) -> str:
    return f"{zlib.crc32(pack(value)):x}"


def _has_gpu(config: Config) -> bool:
    from dts_stream.model.devices import pick_device  # torch is loaded by now

    return pick_device(config.model.device).type == "cuda"


class Session:
    def __init__(
        self,
        models: "Models",
        catalogue: Catalogue,
        group: Group,
        consumer: KafkaConsumer,
        job: Job,
        ends: dict[int, int] | None,
        mail_from: int,
    ) -> None:
        began, config = time.monotonic(), group.config
        self._config, self._group, self._consumer = config, group, consumer
        self._models = models
        self._job, self._decoder = job, steps.new_decoder(config, catalogue)
        owned = sorted(key.partition for key in consumer.assignment())
        self._count = max(
            len(consumer.partitions_for_topic(config.input.topic)), max(owned, default=0) + 1
        )
        self._origin = origin = group.origin()
        # All the workers of one generation come to the same name for it.
        self._generation = consumer.group_metadata().generation_id
        self._run = f"{self._generation}-{_digest(job)}-{_digest([self._count, origin.ref])}"
        group.store.write_as(self._run)
        self._shards: dict[int, Shard] = {}
        for number in owned:
            windower = Windower(config, catalogue.fresh(), group.store)
            windower.share(len(owned))
            windower.roster.nearing = {}
            root = Root(number, self._count, job, self._run, partitions=self._count)
            root.ends = {} if ends is None else dict.fromkeys(range(self._count), 0) | ends
            self._shards[number] = Shard.begin(windower, root, origin, config)
        self.alone = len(owned) == self._count
        starts = {number: origin.starts.get(number, Position()) for number in owned}
        # Beside other workers it reads on, as their ends may lie further than its own.
        stops = self._shards[0].root.ends if self.alone and ends is not None else None
        live = bool(config.output.live_topic)
        self._source = Source(consumer, group.admin, config.input.topic, starts, stops, live)
        self._live_filler = LiveFiller(models, config)
        self._anticipator = Anticipator(models, config)
        self._feeder = Feeder(self._anticipator.process, _has_gpu(config))
        self._exchange = None
        if owned and not self.alone:
            self._exchange = Exchange(config, group.store, self._run, owned, mail_from)
        self._committer, self._until_end = Committer(), ends is not None
        self._read_at = self._told_at = self.save_at = 0.0
        self._burst = 0
        self._final: dict[int, int] = {}  # the numbers of the roots that were saved after a flush
        log.info(
            "reading partitions %s; restored %d series in %.1f s",
            *(owned, self._series, time.monotonic() - began),
        )

    @property
    def _series(self) -> int:
        return sum(len(shard.windower) for shard in self._shards.values())

    def read(self) -> Batch | None:
        source, rosters = self._source, [shard.windower.roster for shard in self._shards.values()]
        busy = self._feeder.busy or any(roster.closing for roster in rosters)
        # While the feeder is busy, a GPU's thread may be using the anticipator.
        early = not busy and any(r.nearing for r in rosters) and self._anticipator.has_room()
        if not (busy or source.full):
            time.sleep(max(self._read_at + _PACE_S - time.monotonic(), 0))
        self._read_at = time.monotonic()
        records = source.poll(1 if busy else _IDLE_MS if early else POLL_MS)
        if early and not records:
            self._anticipator.prepare(p for s in self._shards.values() for p in s.upcoming())
        if not records and time.monotonic() < self._told_at + source.look_s and not source.finished:
            return None
        self._told_at = time.monotonic()
        return Batch(source.stamp(self._count), records)

    def turn(self, batch: Batch | None) -> None:
        pieces = list(cut(steps.decode(self._decoder, batch), self._count)) if batch else []
        self._take((number, piece) for number, piece in pieces if number in self._shards)
        if self._exchange:
            others = ((number, piece) for number, piece in pieces if number not in self._shards)
            self._exchange.send([Mail("slice", number, piece.pack()) for number, piece in others])
            for mail in self._exchange.receive():
                self._receive(mail)
            if self._exchange.rival:
                self._give_way(self._exchange.rival.split("-")[1])
        self._send()
        if self._until_end and all(shard.finished for shard in self._shards.values()):
            self.save_at = min(self.save_at, self._told_at + _LAST_COMMIT_S * bool(self._final))
        if self._committer.due:
            self._commit(False)

    def save(self, last: bool = False) -> bool:
        """Save the shards, and commit if that falls to us. Returns whether the run is done."""
        self.save_at = time.monotonic() + self._config.kafka.commit_s
        shards = [shard for shard in self._shards.values() if not shard.upgrading]
        metrics.lag("worker", self._source.lag)
        census = [shard.windower.census() for shard in shards]
        metrics.series("worker", sum(live for live, _ in census), sum(mute for _, mute in census))
        finished = len(shards) == len(self._shards) and all(shard.finished for shard in shards)
        finished &= self._until_end
        self._send(revisions=last, flush=finished, drain=True)
        roots = [shard.save() for shard in shards]
        if finished:
            self._final = self._final or {root.shard: root.number for root in roots}
        if 0 in self._shards:
            for root in roots:
                self._committer.offer(root)
            if self._committer.due or last:
                self._commit(self.alone and (last or finished))
        elif self._exchange:
            self._exchange.send([Mail("root", 0, pack(root)) for root in roots])
        return self._is_committed() and finished

    def close(self) -> None:
        self._feeder.close()
        if self._exchange:
            self._exchange.close()

    def _take(self, pieces: Iterable[tuple[int, Slice]]) -> None:
        letters, now_ms = [], time.time() * 1000
        for number, piece in pieces:
            letters += self._shards[number].take(
                piece, now_ms, self._config.limits.series - self._series
            )
        if letters:
            self._group.publisher.send(self._config.output.dead_letter_topic, letters)
            self._group.publisher.wait()

    def _receive(self, mail: Mail) -> None:
        if mail.kind == "slice":
            self._take([(mail.shard, Slice.unpack(mail.content))])
        else:
            self._committer.offer(unpack(mail.content, Root))

    def _send(self, revisions: bool = False, flush: bool = False, drain: bool = False) -> None:
        publisher, now_ms = self._group.publisher, time.time() * 1000
        for shard in self._shards.values():
            shard.advance(now_ms)
        live = (part for shard in self._shards.values() for part in shard.live())
        for rows in self._live_filler.process(live):
            with metrics.stage("publish"):
                publisher.send(self._config.output.live_topic, rows.messages)
                publisher.wait()
            rows.record_wait()
        parts = (part for shard in self._shards.values() for part in shard.ready(revisions, flush))
        hold, sent = self._source.full and not self._config.output.live_topic, 0
        for ready, (messages, failed) in self._feeder.feed(parts, drain, hold):
            sent += len(ready)
            with metrics.stage("publish"):
                publisher.send(self._config.output.topic, messages)
                publisher.wait()
            metrics.latency(time.time() - np.array([each.due_ms for each in ready.headings]) / 1000)
            for heading in failed:
                self._shards[shard_of(heading.series, self._count)].windower.retry([heading])
        if not sent or self._source.full or drain:  # a burst's windows go first
            self._models.audit()
        self._count_burst(sent)

    def _count_burst(self, windows: int) -> None:
        """A save that is half due is made right after a burst, so that none falls in the next."""
        self._burst += windows
        if windows or self._source.full:
            return
        half_due = self.save_at < time.monotonic() + self._config.kafka.commit_s / 2
        if half_due and self._burst >= _BURST:
            self.save_at = 0
        self._burst = 0

    def _commit(self, last: bool) -> None:
        try:
            self._committer.commit(self._group, self._send_offsets, True, last)
        except KafkaError as error:
            if not (error.retriable or isinstance(error, _REBALANCING)):
                raise
            log.info("offsets were not committed this time: %s", type(error).__name__)
        self._committer.fresh.clear()

    def _send_offsets(self, offsets: Offsets) -> None:
        if self._consumer.group_metadata().generation_id != self._generation:
            raise RebalanceInProgressError
        self._consumer.commit(offsets, clients.CONNECT_MS)

    def _is_committed(self) -> bool:
        """Whether the group's commit has our final roots. Any other run's must be our origin."""
        commit = self._group.latest()
        if commit and commit.run == self._run and self._final:
            roots = self._group.checkpoint(commit.checkpoint).roots
            return all(roots[shard].number >= number for shard, number in self._final.items())
        foreign = commit and commit.run != self._run and commit.checkpoint != self._origin.ref
        if commit and foreign and (self._shards or commit.job != self._job):
            self._give_way(_digest(commit.job), committed=True)
        return not self._shards

    def _give_way(self, job: str, committed: bool = False) -> None:
        """Another run has the group too. Of two jobs the one that had it before stays."""
        if job == _digest(self._job):
            raise _Outdated("the workers did not start from the same commit")
        saved = self._origin.checkpoint
        if committed or not (saved.roots[0].job == self._job if saved else 0 in self._shards):
            raise self._group.taken()
