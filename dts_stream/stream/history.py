"""Read a topic's recent messages as a table to train on."""

import logging
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.decode import Decoder, Record
from dts_stream.stream import clients
from dts_stream.stream.source import BATCH_RECORDS, read_topic
from dts_stream.stream.steps import check_named

log = logging.getLogger(__name__)

MAX_MESSAGES = 1_000_000
MAX_CELLS = 100_000_000
_RARE = 0.01  # a field this much rarer than the commonest is taken for a slip, not a channel


def read_history(config: Config) -> pd.DataFrame:
    """The newest readings, with the columns `series`, `time` and one for each channel.

    The channels are those of `input.fields` or, without it, the numbers that the messages hold.
    """
    records, topic = list(_newest(config)), config.input.topic
    channels = list(config.input.fields) or _find_channels(config, records)
    if not channels:
        raise DtsError(f"the topic {topic} has no numbers in the {config.input.format} format")
    if clash := {"series", "time"} & set(channels):
        raise DtsError(f"a channel is named {min(clash)!r}; rename it in [input.fields]")
    check_named(config, channels)
    records = records[-(MAX_CELLS // len(channels)) :]
    readings, refused, _ = Decoder(config, channels).decode(records, time.time() * 1000)
    readings = readings.take(np.flatnonzero(~np.isnan(readings.values).all(axis=1)))
    reasons = ", ".join(f"{count:,} {why}" for why, count in Counter(refused.values()).items())
    if not len(readings):
        raise DtsError(f"the topic {topic} has no valid reading ({reasons or 'no such channels'})")
    if refused:
        log.warning("left out messages of %s: %s", topic, reasons)
    frame = pd.DataFrame(readings.values, columns=channels)
    frame.insert(0, "time", pd.to_datetime(readings.time_ms, unit="ms", utc=True))
    frame.insert(0, "series", readings.series)
    return frame


def _newest(config: Config) -> Iterator[Record]:
    """No group is joined, so a running pipeline is not disturbed."""
    clients.check_topics(config.kafka, [config.input.topic])
    with clients.explained(config.kafka):
        for records in read_topic(config.kafka, config.input.topic, MAX_MESSAGES):
            yield from (Record(record.value, record.key, record.timestamp) for record in records)


def _find_channels(config: Config, records: list[Record]) -> list[str]:
    decoder, counts = Decoder(config, (), discover=True), Counter[str]()
    for first in range(0, len(records), BATCH_RECORDS):
        readings = decoder.decode(
            records[first : first + BATCH_RECORDS], time.time() * 1000
        ).readings
        counts.update(name for fields in readings.extras or () for name in fields or ())
    least = _RARE * max(counts.values(), default=0)
    return [name for name, count in counts.items() if count >= least]
