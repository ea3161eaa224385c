"""The embedded worker's state and work under one assignment of partitions.

It begins by rebuilding its state, silently, from the records that the last commit points back to.
"""

import logging
import math
import time
from typing import TYPE_CHECKING

import numpy as np
from kafka import KafkaConsumer
from kafka.errors import CommitFailedError, KafkaError, RebalanceInProgressError

from dts_stream.config import Config
from dts_stream.formats.decode import Decoder, Record
from dts_stream.monitoring import metrics
from dts_stream.stream import clients, steps
from dts_stream.stream.commits import Commit, Offsets, Rewind, resume_point
from dts_stream.stream.ledger import Ledger
from dts_stream.stream.source import Source
from dts_stream.stream.spread import Claims, in_sent_order
from dts_stream.windows.readings import Readings

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

_REBALANCING = (CommitFailedError, RebalanceInProgressError)


class Session:
    def __init__(
        self,
        model: "Imputer",
        config: Config,
        consumer: KafkaConsumer,
        publisher: clients.Publisher,
        ledger: Ledger,
    ) -> None:
        self._model, self._config = model, config
        self._consumer, self._publisher, self._ledger = consumer, publisher, ledger
        self._decoder = Decoder(config, model.info.channels)
        self._began = time.monotonic()
        self._windower = windower = steps.new_windower(config, model.info)
        owned = list(consumer.assignment())
        starts, sent, self._resumed = resume_point(consumer, owned, windower.shape)
        windower.bury(ledger.tombstones(windower.shape, self._resumed.since_ms))
        shared = len(owned) < len(consumer.partitions_for_topic(config.input.topic))
        self._claims = Claims(ledger, {key.partition for key in owned}, shared)
        self.source = Source(consumer, starts)
        self.source.stop_at(sent)
        self._rewind = Rewind(starts)
        self._needed = starts
        self._commit_at = math.inf

    def rebuild(self, records: list[Record]) -> None:
        readings = self._decoder.decode(records, time.time() * 1000).readings
        readings = self._prepare(records, readings)
        self._dead_letter(records, steps.rebuild(self._windower, readings))
        self._claims.note(readings, self._windower)
        metrics.lag("worker", self.source.lag)

    def resume(self, ends: Offsets | None) -> None:
        self._windower.skip(flush=self._resumed.flushed)
        self.source.stop_at({} if ends is None else dict.fromkeys(self.source.positions, 0) | ends)
        self._commit_at = time.monotonic() + min(self._config.kafka.commit_s, 1)
        log.info(
            "reading partitions %s; rebuilt %d series in %.1f s",
            sorted(key.partition for key in self.source.positions),
            len(self._windower),
            time.monotonic() - self._began,
        )

    def turn(self, records: list[Record]) -> None:
        # Not the wall clock, a step of which would pass for silence.
        self._windower.advance(time.monotonic() * 1000, self.source.caught_up)
        if records:
            readings, refused, _ = steps.decode(self._decoder, records, time.time() * 1000)
            refused = steps.add(self._windower, self._prepare(records, readings)) | refused
            self._claims.note(readings, self._windower)
            self._dead_letter(records, refused)
        self._send()
        if time.monotonic() >= self._commit_at:
            self.commit()

    def commit(self, flush: bool = False) -> bool:
        """Send everything that is due, and then record how far that reaches."""
        windower = self._windower
        self._send(revisions=True, flush=flush)
        self._commit_at = time.monotonic() + self._config.kafka.commit_s
        metrics.lag("worker", self.source.lag)
        metrics.series("worker", *windower.census())
        if not self._claims.settle():
            return False
        if expired := windower.expired:
            # A tombstone refuses its series' old readings, so those must lie in the silent part of
            # a rebuild before it is written. And they must stay within reach until it is.
            if not self._commit_offsets(flush):
                return False
            self._ledger.bury(expired, windower.shape)
            self._claims.forget(series for series in expired if series not in windower)
        windower.forget_changes()
        self._needed = self._rewind.to(windower.oldest_marks().values(), self.source.positions)
        return self._commit_offsets(flush)

    def _prepare(self, records: list[Record], readings: Readings) -> Readings:
        readings.mark[:] = self._rewind.mark(len(records), self.source.positions)
        if (ordered := in_sent_order(readings, records)) is not readings:
            self.source.careful = True
        return ordered

    def _dead_letter(self, records: list[Record], refused: dict[int, str]) -> None:
        if refused:
            letters = steps.dead_letters(records, refused)
            self._publisher.send(self._config.output.dead_letter_topic, letters)
            self._publisher.wait()

    def _send(self, revisions: bool = False, flush: bool = False) -> None:
        for ready in self._windower.ready(revisions=revisions, flush=flush):
            messages = steps.process(self._model, ready, self._config)
            with metrics.stage("publish"):
                self._publisher.send(self._config.output.topic, messages)
                self._publisher.wait()
            metrics.latency(time.monotonic() - np.array(ready.due_ms) / 1000)

    def _commit_offsets(self, flushed: bool) -> bool:
        offsets = {
            key: Commit(sent, self._windower.shape, flushed, self._resumed.since_ms).at(
                self._needed[key]
            )
            for key, sent in self.source.positions.items()
        }
        try:
            self._consumer.commit(offsets, clients.CONNECT_MS)
        except KafkaError as error:
            if not (error.retriable or isinstance(error, _REBALANCING)):
                raise
            log.info("offsets were not committed this time: %s", type(error).__name__)
            return False
        return True
