"""What a group has learned, in a small compacted topic. The last record of each key holds.

Every worker reads all of it, so all come to the same models, and a restart finds them.
"""

import re
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import msgspec
from kafka import TopicPartition

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.encode import Message
from dts_stream.model import folder
from dts_stream.state.packing import pack, unpack
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

MOST_BYTES = 32 << 20  # a model of 2,000 channels


class Files(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model folder's contents."""

    info: bytes
    weights: bytes
    fault: str = ""  # why they could not be read

    @classmethod
    def read(cls, path: str, read: folder.Reader | None = None) -> "Files":
        info, weights = (folder.read_file(path, n, read) for n in (folder.INFO, folder.WEIGHTS))
        return cls(info, weights)

    def reader(self, path: str) -> bytes:
        return self.info if path.endswith(folder.INFO) else self.weights

    def load(self, name: str, device: str) -> "Imputer":
        from dts_stream.model.imputer import Imputer

        if self.fault:
            raise DtsError(self.fault)
        # The process may have a sound copy under this id, which says nothing of these files.
        if (info := folder.read_info(name, self.reader)).signed(self.weights).id != info.id:
            raise DtsError(f"the model in {name} is damaged or edited; restore or retrain")
        return Imputer.load(name, self.reader, device)


def model_topic(config: Config) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]", "_", config.kafka.group)[:240]
    return config.fleet.model_topic or f"{name}-models"


class Registry:
    """By the id of a kind of device. With no `config`, it lasts as long as the process."""

    def __init__(self, config: Config | None = None) -> None:
        self.models: dict[str, Files] = {}
        self.errors: dict[str, float] = {}  # audited, as a share of a straight line's
        self._config = config
        if config:
            self._partition = TopicPartition(model_topic(config), 0)
            self._prefix = f"{config.kafka.group}/{config.input.topic}/"
            self._consumer = clients.consumer(config.kafka, fetch_max_wait_ms=10)
            self._consumer.assign([self._partition])

    @classmethod
    def create(cls, config: Config) -> "Registry":
        settings = {"max.message.bytes": str(MOST_BYTES)}
        clients.check_topics(config.kafka, compact=model_topic(config), settings=settings)
        return cls(config)

    def refresh(self) -> None:
        if not self._config:
            return
        end = self._consumer.end_offsets([self._partition], clients.CONNECT_MS)[self._partition]
        give_up_at = time.monotonic() + 60
        while (
            clients.position(self._consumer, self._partition) < end
            and time.monotonic() < give_up_at
        ):
            for record in self._consumer.poll(100).get(self._partition, ()):
                key = (record.key or b"").decode(errors="replace")
                with suppress(msgspec.DecodeError, DtsError):
                    if record.value and key.startswith(self._prefix):
                        self._note(key.removeprefix(self._prefix), record.value)

    def publish(self, models: dict[str, Files], errors: dict[str, float]) -> None:
        records = {f"model/{kind}": pack(files) for kind, files in models.items()}
        records |= {f"error/{kind}": pack(error) for kind, error in errors.items()}
        if not self._config:
            for key, value in records.items():
                self._note(key, value)
        elif records:
            until = time.monotonic() + 10
            publisher = Publisher(self._config.kafka, lambda: time.monotonic() > until)
            with closing(publisher):
                messages = (
                    Message((self._prefix + key).encode(), value) for key, value in records.items()
                )
                publisher.send(self._partition.topic, messages, 0)
                publisher.wait()
            self.refresh()

    def close(self) -> None:
        if self._config:
            self._consumer.close(timeout_ms=1000)

    def _note(self, key: str, value: bytes) -> None:
        what, _, kind = key.partition("/")
        if what == "model":
            self.models[kind] = unpack(value, Files)
        elif what == "error":
            self.errors[kind] = unpack(value, float)
