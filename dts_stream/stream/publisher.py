"""Send messages to Kafka, and deal with those that are too large."""

import logging
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from kafka.errors import MessageSizeTooLargeError, RecordListTooLargeError
from kafka.partitioner import murmur2

from dts_stream.config.kafka import KafkaConfig
from dts_stream.errors import DtsError
from dts_stream.formats.codecs import JSON, Codec
from dts_stream.formats.encode import Message, channel_count, split
from dts_stream.stream.clients import producer

log = logging.getLogger(__name__)

TRUNCATED_BYTES = 1024


class Publisher:
    """Sends messages and waits until the broker has them, which is also the back-pressure."""

    def __init__(
        self, config: KafkaConfig, give_up: Callable[[], bool] = lambda: False, codec: Codec = JSON
    ) -> None:
        """`codec` is that of the output, whose messages may have to be split."""
        self._producer, self._give_up, self._codec = producer(config), give_up, codec
        self._pending: list[tuple[str, Message, Any]] = []
        self._most_channels: dict[str, int] = {}  # for topics that have refused a window's size

    def send(
        self, topic: str, messages: Iterable[Message], partition: int | None = None
    ) -> list[Any]:
        """Returns the futures, which have the offsets after `wait`."""
        if most := self._most_channels.get(topic):
            messages = [part for each in messages for part in split(each, most, self._codec, topic)]
        first, partitions = len(self._pending), 0
        for message in messages:
            key, value, headers, series = message
            if series:
                partitions = partitions or len(self._producer.partitions_for(topic))
                partition = _hash(series) % partitions
            # The client refuses a record that has neither.
            value = b"" if key is None and value is None else value
            future = self._producer.send(topic, value, key, headers, partition)
            self._pending.append((topic, message, future))
        return [future for *_, future in self._pending[first:]]

    def wait(self) -> None:
        """Return once everything sent is acknowledged, or raise."""
        while self._pending:
            self._producer.flush(1)
            pending, self._pending = self._pending, []
            for topic, message, future in pending:
                if not future.is_done:
                    self._pending.append((topic, message, future))
                elif future.failed():
                    self._failed(topic, message, future.exception)
            if self._pending and self._give_up():
                raise DtsError("stopped before Kafka took the output; a restart sends it again")

    def close(self) -> None:
        self._producer.close(0 if self._pending else 5)

    def _failed(self, topic: str, message: Message, error: Exception) -> None:
        key, value, headers, _ = message
        if not isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError):
            raise DtsError(f"cannot write to the topic {topic}: {error}")
        if (channels := channel_count(message, self._codec)) > 1:
            if (most := -(-channels // 2)) < self._most_channels.get(topic, channels):
                log.warning(
                    "messages are too large for %s, so go in parts of %d channels", topic, most
                )
                self._most_channels[topic] = most
            self.send(topic, [message])
            return
        if not headers or headers[0][0] != "reason" or headers[-1][0] == "truncated":
            raise DtsError(f"a message is too large for {topic}; raise its max.message.bytes")
        # One huge piece of junk must not stop the stream. The headers say where the whole is.
        headers = [*headers, ("truncated", str(len(value or b"")).encode())]
        key, value = (part and part[:TRUNCATED_BYTES] for part in (key, value))
        self.send(topic, [Message(key, value, headers)])


@lru_cache(maxsize=1 << 16)
def _hash(key: bytes) -> int:
    """As Kafka's default partitioner takes it."""
    return murmur2(key) & 0x7FFFFFFF
