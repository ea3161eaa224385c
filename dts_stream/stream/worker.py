"""The embedded worker: a consume and produce loop around the shared steps."""

import gc
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from kafka import ConsumerRebalanceListener
from kafka.errors import KafkaError

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.formats.codecs import output_codec
from dts_stream.formats.registry import waiting_until
from dts_stream.monitoring import export
from dts_stream.stream import clients, steps, topics
from dts_stream.stream.group import Group
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.roots import Job
from dts_stream.stream.session import Session
from dts_stream.stream.source import ASK_MS, NO_POSITION, POLL_MS, READER, numbered

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models

log = logging.getLogger(__name__)

STOP_S = 15.0  # how long a stopping worker waits for a broker that does not answer
AGAIN_S = 1.0


def run_worker(
    models: str | Sequence[str], config: Config, until_end: bool, stop: threading.Event
) -> None:
    """Work until `stop` is set or, with `until_end`, up to the present end offsets."""
    models = [models] if isinstance(models, str) else models
    catalogue = Catalogue.of(config, models)
    steps.check(config, catalogue)
    export.start(config.metrics, config.kafka.group)
    try:
        topics.prepare_output(config)
        topics.prepare_input(config, None if until_end else stop)
        with closing(Group(config)) as group:
            group.check(Job.of(config, catalogue), members=True)
        # Only now, so that a wrong setting is reported without waiting for torch.
        from dts_stream.fleet.models import Models

        with closing(Models(config, models, group=config)) as serving, waiting_until(stop):
            # A full collection would otherwise walk all of torch's objects in mid-stream.
            gc.freeze()
            _Worker(serving, catalogue, config, stop).run(until_end)
    except KafkaError as error:
        raise DtsError(f"Kafka at {config.kafka.bootstrap_servers} failed: {error}") from None
    finally:
        gc.unfreeze()
        export.stop()


class _Worker(ConsumerRebalanceListener):
    """Holds the clients. All state belongs to one assignment of partitions, and goes with it."""

    def __init__(
        self, models: "Models", catalogue: Catalogue, config: Config, stop: threading.Event
    ) -> None:
        self._models, self._catalogue, self._config, self._stop = models, catalogue, config, stop
        self._job = Job.of(config, catalogue)
        self._give_up_at = math.inf
        self._generation, self._assigned = 0, False
        self._ends: dict[int, int] | None = None

    def run(self, until_end: bool) -> None:
        while not self._stop.is_set():
            try:
                return self._join(until_end)
            except KafkaError as error:
                if not error.retriable:
                    raise
                # Leaving the group sends the other workers back to the last commit as well.
                log.warning("starting again from the last commit: %s", error)
                self._stop.wait(AGAIN_S)

    # The client calls these on its own thread, so they only leave word.
    def on_partitions_revoked(self, revoked: object) -> None:
        self._generation, self._assigned = self._generation + 1, False

    def on_partitions_assigned(self, assigned: object) -> None:
        self._generation, self._assigned = self._generation + 1, True

    def _join(self, until_end: bool) -> None:
        kafka, topic = self._config.kafka, self._config.input.topic
        with ExitStack() as stack:
            codec = output_codec(self._config)
            publisher = stack.enter_context(closing(Publisher(kafka, self._overdue, codec)))
            self._group = stack.enter_context(closing(Group(self._config, publisher)))
            self._mail_from, self._assigned = self._group.store.end(), False
            self._consumer = clients.consumer(kafka, group_id=kafka.group, **READER)
            stack.callback(self._consumer.close, timeout_ms=ASK_MS)
            self._consumer.subscribe([topic], listener=self)
            # Joining before the topic's metadata is in would cost a second rebalance.
            self._consumer.topics()
            if until_end and self._ends is None:
                self._ends = numbered(clients.end_offsets(self._consumer, topic))
            while not self._stop.is_set() and not self._work():
                pass

    def _work(self) -> bool:
        """Work through one assignment. Returns whether the end was reached and committed."""
        generation, group = self._generation, self._group
        if not self._assigned:
            with suppress(*NO_POSITION):
                self._consumer.poll(POLL_MS, 1)
            return False
        try:
            group.check(self._job, members=True, watch=False)
            arguments = group, self._consumer, self._job, self._ends, self._mail_from
            with closing(Session(self._models, self._catalogue, *arguments)) as session:
                return self._turn(session, generation)
        except (KafkaError, KeyError):
            # Any call about a partition can fail when the partition has just been taken away.
            if generation == self._generation:
                raise
        return False

    def _turn(self, session: Session, generation: int) -> bool:
        while not self._stop.is_set():
            if time.monotonic() >= session.save_at:
                mail_from = self._group.store.end()
                if generation == self._generation:
                    self._mail_from = mail_from
                if session.save():
                    return True
            batch = session.read()
            if generation != self._generation:
                break
            session.turn(batch)
        # A deleted input topic takes the commits with it. The last checkpoint then serves instead.
        if generation == self._generation or (session.alone and not self._group.latest()):
            session.save(last=True)
        return False

    def _overdue(self) -> bool:
        if self._stop.is_set():
            self._give_up_at = min(self._give_up_at, time.monotonic() + STOP_S)
        return time.monotonic() > self._give_up_at
