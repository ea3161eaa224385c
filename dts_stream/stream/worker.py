"""The embedded worker: a consume and produce loop around the shared steps."""

import gc
import logging
import math
import threading
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from kafka import ConsumerRebalanceListener
from kafka.errors import KafkaError

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.model.folder import read_info
from dts_stream.monitoring import export, metrics
from dts_stream.stream import clients, steps
from dts_stream.stream.commits import Offsets
from dts_stream.stream.ledger import Ledger, state_topic
from dts_stream.stream.session import Session
from dts_stream.stream.source import ASK_MS, POLL_MS

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

STOP_S = 15.0  # how long a stopping worker waits for a broker that does not answer


def run_worker(path: str, config: Config, until_end: bool, stop: threading.Event) -> None:
    """Work until `stop` is set or, with `until_end`, up to the present end offsets."""
    steps.check(config, read_info(path))
    export.start(config.metrics, config.kafka.group)
    try:
        written = config.output.topic, config.output.dead_letter_topic
        read, wait = [config.input.topic], None if until_end else stop
        clients.check_topics(config.kafka, read, written, state_topic(config), wait)
        # Only now, so that a wrong setting is reported without waiting for torch.
        from dts_stream.model.imputer import Imputer

        model = Imputer.load(path, device=config.model.device)
        metrics.model(model.info.id, model.device, model.info.channels)
        # A full collection would otherwise walk all of torch's objects in mid-stream.
        gc.freeze()
        _Worker(model, config, stop).run(until_end)
    except KafkaError as error:
        raise DtsError(f"Kafka at {config.kafka.bootstrap_servers} failed: {error}") from None
    finally:
        gc.unfreeze()
        export.stop()


class _Worker(ConsumerRebalanceListener):
    """Holds the clients. All state belongs to one assignment of partitions, and goes with it."""

    def __init__(self, model: "Imputer", config: Config, stop: threading.Event) -> None:
        self._model, self._config, self._stop = model, config, stop
        self._give_up_at = math.inf
        self._generation, self._assigned = 0, False

    def run(self, until_end: bool) -> None:
        kafka, topic = self._config.kafka, self._config.input.topic
        with ExitStack() as stack:
            self._publisher = stack.enter_context(closing(clients.Publisher(kafka, self._overdue)))
            self._ledger = stack.enter_context(closing(Ledger(self._config, self._publisher)))
            self._consumer = clients.consumer(
                kafka, group_id=kafka.group, fetch_max_wait_ms=POLL_MS
            )
            stack.callback(self._consumer.close, timeout_ms=ASK_MS)
            self._consumer.subscribe([topic], listener=self)
            # Joining before the topic's metadata is in would cost a second rebalance.
            self._consumer.topics()
            ends = clients.end_offsets(self._consumer, topic) if until_end else None
            while not self._stop.is_set() and not self._work(ends):
                pass

    # The client calls these on its own thread, so they only leave word.
    def on_partitions_revoked(self, revoked: object) -> None:
        self._generation, self._assigned = self._generation + 1, False

    def on_partitions_assigned(self, assigned: object) -> None:
        self._generation, self._assigned = self._generation + 1, True

    def _work(self, ends: Offsets | None) -> bool:
        """Work through one assignment. Returns whether the end was reached and committed."""
        generation = self._generation
        if not self._assigned:
            self._consumer.poll(POLL_MS, 1)
            return False

        def poll() -> list[Record] | None:
            records = session.source.poll()
            return records if generation == self._generation else None

        try:
            session = Session(
                self._model, self._config, self._consumer, self._publisher, self._ledger
            )
            while not session.source.finished:
                if self._stop.is_set() or (records := poll()) is None:
                    return False
                session.rebuild(records)
            session.resume(ends)
            while not self._stop.is_set() and not (ends is not None and session.source.finished):
                if (records := poll()) is None:
                    return False
                session.turn(records)
            if session.commit(flush=not self._stop.is_set()):
                return True
            self._consumer.poll(POLL_MS, 1)
        except (KafkaError, KeyError) as error:
            # Any call about a partition can fail when the partition has just been taken away.
            if generation == self._generation and not getattr(error, "retriable", False):
                raise
            log.warning("starting again from the last commit: %s", error)
        return False

    def _overdue(self) -> bool:
        if self._stop.is_set():
            self._give_up_at = min(self._give_up_at, time.monotonic() + STOP_S)
        return time.monotonic() > self._give_up_at
