"""`WriteToKafka`: publish the output, and then commit the offsets that it covers."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec
from kafka.errors import KafkaError

from dts_stream.beam.elements import Output, Ticket
from dts_stream.beam.worker import now_ms, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.codecs import output_codec
from dts_stream.formats.encode import as_message
from dts_stream.monitoring import metrics
from dts_stream.state.packing import pack, unpack
from dts_stream.stream import clients, topics
from dts_stream.stream.committer import Committer
from dts_stream.stream.group import Group
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.source import ASK_MS
from dts_stream.windows import intervals

log = logging.getLogger(__name__)

_PLAIN_BATCH = 1024
_tally, _committer = (
    beam.DoFn.StateParam(ReadModifyWriteStateSpec(name, beam.coders.BytesCoder()))
    for name in ("tally", "committer")
)


class WriteToKafka(beam.PTransform):
    """Takes what `FillGaps.for_kafka` gives.

    It also takes plain windows, as dicts. Those bring no dead letters and no offsets to commit, so
    a run without a savepoint starts again from the group's old offsets.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def expand(self, output: beam.PCollection) -> beam.PCollection:
        return (
            output
            | "Publish" >> beam.ParDo(_PublishFn(self._config))
            | "Commit" >> beam.ParDo(_CommitFn(self._config))
        )


class _ClientFn(beam.DoFn):
    def __init__(self, config: Config) -> None:
        self._config = config

    def setup(self) -> None:
        serve_metrics(self._config)
        self._clients = ExitStack()

    def teardown(self) -> None:
        self._clients.close()


class _PublishFn(_ClientFn):
    def setup(self) -> None:
        super().setup()
        topics.prepare_output(self._config)
        self._codec = output_codec(self._config)
        publisher = Publisher(self._config.kafka, codec=self._codec)
        self._publisher = self._clients.enter_context(closing(publisher))
        self._unacknowledged = 0

    def process(self, output: Output | dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        to = self._config.output
        if not isinstance(output, Output):
            self._publisher.send(to.topic, [as_message(output, to.key, self._codec, to.topic)])
            self._unacknowledged += 1
            if self._unacknowledged >= _PLAIN_BATCH:
                self.finish_bundle()
            return
        if output.live or output.windows or output.dead_letters:
            with metrics.stage("publish"):
                for rows in output.live:
                    self._publisher.send(to.live_topic, rows.messages)
                self._publisher.send(to.topic, output.windows)
                self._publisher.send(to.dead_letter_topic, output.dead_letters)
                self._publisher.wait()
            metrics.latency((now_ms() - np.array(output.due_ms)) / 1000)
            for rows in output.live:
                rows.record_wait()
        if output.tickets:
            yield 0, pack(output.tickets)

    def finish_bundle(self) -> None:
        self._publisher.wait()
        self._unacknowledged = 0


class _Tally(msgspec.Struct):
    acknowledged: dict[int, intervals.Edges] = {}  # by shard, the numbers of its tickets
    waiting: list[Ticket] = []  # roots that have overtaken some of their output

    def count(self, tickets: list[Ticket]) -> list[Ticket]:
        """Returns those with a root whose output is now all out."""
        for ticket in tickets:
            numbers = self.acknowledged.setdefault(ticket.shard, [])
            intervals.add(numbers, ticket.number, ticket.number + 1)
        rooted, self.waiting = self.waiting + [t for t in tickets if t.root], []
        clear: list[Ticket] = []
        for ticket in rooted:
            is_clear = intervals.reach(self.acknowledged[ticket.shard]) > ticket.number
            (clear if is_clear else self.waiting).append(ticket)
        return clear


class _CommitFn(_ClientFn):
    _kafka: tuple[Group, Any] | None = None

    def process(
        self, element: tuple[int, bytes], tally: Any = _tally, state: Any = _committer
    ) -> None:
        counted = unpack(blob, _Tally) if (blob := tally.read()) else _Tally()
        clear = counted.count(unpack(element[1], list[Ticket]))
        tally.write(pack(counted))
        if not clear:
            return
        committer = unpack(blob, Committer) if (blob := state.read()) else Committer()
        for root in filter(None, (ticket.root for ticket in clear)):
            committer.offer(root)
        if committer.due:
            self._commit(committer)
        state.write(pack(committer))

    def _connect(self) -> tuple[Group, Any]:
        """At the first commit, as a job of plain windows makes none."""
        if not self._kafka:
            group = self._clients.enter_context(closing(Group(self._config)))
            consumer = clients.consumer(self._config.kafka, group_id=self._config.kafka.group)
            self._clients.callback(consumer.close, timeout_ms=ASK_MS)
            self._kafka = group, functools.partial(consumer.commit, timeout_ms=clients.CONNECT_MS)
        return self._kafka

    def _commit(self, committer: Committer) -> None:
        last = all(root.final for root in committer.roots.values())
        cause = f"the group {self._config.kafka.group} took no commit"
        try:
            if committer.commit(*self._connect(), members=False, last=last):
                return
            if not last:
                return  # its roots were from before a restart, and the next will do
            cause += ": another job has committed in it"
        except KafkaError as error:
            cause += f" ({type(error).__name__}): the broker is away, or a worker has the group"
        committer.fresh.clear()
        if last:
            raise DtsError(f"the output is complete, but {cause}")
        log.warning("%s", cause)
