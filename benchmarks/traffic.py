"""Simulated fleets for the stream benchmarks: a broker, a model, and messages in each format."""

import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from kafka import KafkaAdminClient

from benchmarks.fleet import MISSING, wide_plant
from dts_stream import plant
from dts_stream.config import Config, load_config
from dts_stream.formats.encode import Message
from dts_stream.formats.times import format_time
from dts_stream.jvm.broker import Broker
from dts_stream.model.folder import read_info
from dts_stream.windows.batch import Series

FIRST_MS = 1_600_000_000_000
PARTITIONS = 4


@dataclass
class Rig:
    address: str
    model: str

    def __post_init__(self) -> None:
        self.info = read_info(self.model)
        self.first_step = FIRST_MS // self.info.step_ms // 96 * 96
        values = wide_plant(4096, len(self.info.channels), seed=1)
        hidden = np.random.default_rng(0).random(values.shape) < MISSING
        self._rows = [
            {name: value for name, value in zip(self.info.channels, row, strict=True) if value}
            for row in np.where(hidden, None, values).tolist()
        ]

    def config(self, format: str = "json", source: str | None = None, **sections: Any) -> Config:
        """A new group with new topics, or one that reads the topic `source` again."""
        name = uuid.uuid4().hex[:8]
        # The broker stamps the output, so that a latency includes the time to get there.
        topics = {f"out-{name}": {"configs": {"message.timestamp.type": "LogAppendTime"}}}
        topics |= {} if source else {f"in-{name}": {"num_partitions": PARTITIONS}}
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            admin.create_topics(topics, wait_for_metadata=True)
        return load_config(
            kafka={"bootstrap_servers": self.address, "group": name},
            input={"topic": source or f"in-{name}", "format": format},
            output={"topic": f"out-{name}"} | sections.pop("output", {}),
            metrics={"port": 0},
            **sections,
        )

    def command(self, config: Config, *options: str) -> list[str]:
        """`dts-stream run` on this config's topics, and otherwise at default settings."""
        return [
            *(sys.executable, "-m", "dts_stream", "run", "--model", self.model, "--metrics-port=0"),
            *("--bootstrap-servers", self.address, "--group", config.kafka.group),
            *("--input-topic", config.input.topic, "--output-topic", config.output.topic, *options),
        ]

    def messages(self, series: int, step: int, format: str = "json") -> list[Message]:
        """One reading of one series: a message, or in the narrow format one for each value."""
        key, fields = f"unit-{series}", self._rows[(series * 131 + step) % len(self._rows)]
        time_ms = (self.first_step + step) * self.info.step_ms
        head = {"series": key, "time": format_time(time_ms)}
        if format == "influx":
            pairs = ",".join(f"{name}={value}" for name, value in fields.items())
            return [Message(key.encode(), f"plant,series={key} {pairs} {time_ms}000000".encode())]
        if format == "narrow":
            bodies = [head | {"tag": name, "value": value} for name, value in fields.items()]
        elif format == "telegraf":
            bodies = [
                {"name": "plant", "tags": {"series": key}, "fields": fields, "timestamp": time_ms}
            ]
        else:
            bodies = [head | fields]
        return [Message(key.encode(), msgspec.json.encode(body)) for body in bodies]


@contextmanager
def rig(
    channels: int = 7,
    step_ms: int = plant.STEP_MS,
    model: str | None = None,
    address: str | None = None,
    budget_s: float = 20.0,
) -> Iterator[Rig]:
    """Start a broker and train a model, where none is given."""
    with tempfile.TemporaryDirectory(prefix="dts-bench-") as folder:
        if not model:
            from dts_stream.model.training import train

            model, names = f"{folder}/model", [f"c{n}" for n in range(channels)]
            history = [Series("unit", 0, wide_plant(8000, channels, seed=0))]
            train(history, names, step_ms, budget_s=budget_s).save(model)
        model = str(Path(model).resolve())
        if address:
            yield Rig(address, model)
        else:
            with Broker(Path(folder) / "kafka") as broker:
                yield Rig(broker.address, model)
