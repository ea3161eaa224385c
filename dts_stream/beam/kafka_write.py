"""`WriteToKafka`: publish the output, and then commit the offsets that it covers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
from apache_beam.transforms.userstate import BagStateSpec
from kafka import TopicPartition
from kafka.errors import KafkaError

from dts_stream.beam.elements import Output, Progress, pack, unpack
from dts_stream.beam.worker import now_ms, serve_metrics
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.encode import Message
from dts_stream.monitoring import metrics
from dts_stream.stream import clients
from dts_stream.stream.commits import Commit
from dts_stream.stream.ledger import Ledger, state_topic
from dts_stream.stream.source import ASK_MS

log = logging.getLogger(__name__)

_answers = beam.DoFn.StateParam(BagStateSpec("answers", beam.coders.BytesCoder()))


class WriteToKafka(beam.PTransform):
    """Takes what `FillGaps.for_kafka` gives, with no shuffle in between.

    It also takes plain windows, as dicts. Those bring no dead letters and no offsets to commit, so
    a run without a savepoint starts again from the group's old offsets.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def expand(self, output: beam.PCollection) -> beam.PCollection:
        if output.element_type is not Output:
            output = output | beam.BatchElements(max_batch_size=1024) | beam.Map(_as_output)
        return (
            output
            | "Publish" >> beam.ParDo(_PublishFn(self._config))
            | "Commit" >> beam.ParDo(_CommitFn(self._config))
        )


def _as_output(windows: Sequence[dict[str, Any]]) -> Output:
    return Output([Message(w["series"].encode(), msgspec.json.encode(w)) for w in windows])


class _ClientFn(beam.DoFn):
    def __init__(self, config: Config) -> None:
        self._config = config

    def setup(self) -> None:
        serve_metrics(self._config)
        self._clients = ExitStack()
        publisher = clients.Publisher(self._config.kafka)
        self._publisher = self._clients.enter_context(closing(publisher))

    def teardown(self) -> None:
        self._clients.close()


class _PublishFn(_ClientFn):
    def setup(self) -> None:
        topics = self._config.output
        clients.check_topics(self._config.kafka, write=[topics.topic, topics.dead_letter_topic])
        super().setup()

    def process(self, output: Output) -> Iterator[tuple[int, bytes]]:
        if output.windows or output.dead_letters:
            with metrics.stage("publish"):
                self._publisher.send(self._config.output.topic, output.windows)
                self._publisher.send(self._config.output.dead_letter_topic, output.dead_letters)
                self._publisher.wait()
            metrics.latency((now_ms() - np.array(output.due_ms)) / 1000)
        for progress in output.progress:
            yield 0, pack(progress)


class _CommitFn(_ClientFn):
    """Commits a barrier once every shard has answered it, in the embedded worker's format."""

    def setup(self) -> None:
        clients.check_topics(self._config.kafka, compact=state_topic(self._config))
        super().setup()
        self._consumer = clients.consumer(self._config.kafka, group_id=self._config.kafka.group)
        self._clients.callback(self._consumer.close, timeout_ms=ASK_MS)
        self._ledger = self._clients.enter_context(closing(Ledger(self._config, self._publisher)))

    def process(self, element: tuple[int, bytes], state: Any = _answers) -> None:
        state.add(element[1])
        answers = [unpack(blob, Progress) for blob in state.read()]
        last = unpack(element[1], Progress)
        number = last.barrier.number
        if sum(answer.barrier.number == number for answer in answers) < last.shards:
            return
        answers.sort(key=lambda answer: answer.barrier.number)
        covered = [answer for answer in answers if answer.barrier.number <= number]
        kept = answers[len(covered) :]
        try:
            self._commit(covered)
        except KafkaError as error:
            cause = f"the group {self._config.kafka.group} took no commit ({type(error).__name__})"
            if last.barrier.flushed:
                raise DtsError(f"the output is complete, but {cause}") from None
            log.warning("%s: the broker is away, or an embedded worker has the group", cause)
            kept += [answer for answer in covered if answer.expired]
        state.clear()
        for answer in kept:
            state.add(pack(answer))

    def _commit(self, answers: Sequence[Progress]) -> None:
        barrier, shape, consumer = answers[-1].barrier, answers[-1].shape, self._consumer
        keys = [TopicPartition(self._config.input.topic, number) for number in barrier.reached]
        needed = {key: barrier.reached[key.partition] for key in keys}
        times = [a.oldest_ms for a in answers[-answers[-1].shards :] if a.oldest_ms is not None]
        if times:
            oldest = dict.fromkeys(keys, max(min(times), 0))
            for key, found in consumer.offsets_for_times(oldest, clients.CONNECT_MS).items():
                if found or not oldest[key]:
                    offset = found.offset if oldest[key] else 0
                    needed[key] = min(max(offset, barrier.first.get(key.partition, 0)), needed[key])

        def commit(offsets: dict[TopicPartition, int]) -> None:
            said = shape, barrier.flushed, barrier.since_ms
            marks = {k: Commit(barrier.reached[k.partition], *said).at(offsets[k]) for k in keys}
            consumer.commit(marks, clients.CONNECT_MS)

        if expired := {key: stone for answer in answers for key, stone in answer.expired.items()}:
            # A tombstone refuses its series' old readings, so those must be marked as sent before
            # it is written, and stay within a restart's reach until it is.
            before = {k: consumer.committed(k, timeout_ms=clients.CONNECT_MS) or 0 for k in keys}
            commit({key: min(before[key], needed[key]) for key in keys})
            self._ledger.bury(expired, shape)
        commit(needed)
