"""The steps that the embedded worker and the Beam pipeline share, each with its metrics."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.filling import fill_spans, forecast_spans
from dts_stream.formats.decode import Decoded, Decoder, Record
from dts_stream.formats.encode import ROW_FIELDS, Encoder, Message, dead_letter
from dts_stream.monitoring import metrics
from dts_stream.monitoring.audit import audit
from dts_stream.windows.readings import Readings, Ready
from dts_stream.windows.windower import Windower

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

_warned: set[str] = set()


def check(config: Config, info: "ModelInfo") -> None:
    """Refuse, before anything is read, settings that do not fit each other or the model."""
    if not info.channels:
        raise DtsError("a stream's model must have channels: give it some with `train --budget 0`")
    Decoder(config, info.channels)
    new_windower(config, info)
    topics = config.input.topic, config.output.topic, config.output.dead_letter_topic
    if len(set(topics)) < len(topics):
        raise DtsError(f"the input, output and dead-letter topics must differ: {', '.join(topics)}")
    if config.output.format == "rows" and (clash := ROW_FIELDS.intersection(info.channels)):
        raise DtsError(f'a channel named {min(clash)!r} needs output.format = "window"')


def new_windower(config: Config, info: "ModelInfo") -> Windower:
    return Windower(config, len(info.channels), info.step_ms, info.context)


def decode(decoder: Decoder, records: Sequence[Record], now_ms: float) -> Decoded:
    with metrics.stage("decode"):
        decoded = decoder.decode(records, now_ms)
    values = int(np.count_nonzero(~np.isnan(decoded.readings.values)))
    metrics.consumed(len(records), values)
    for reason, count in decoded.gaps.items():
        metrics.rejected_values(reason, count)
    if not values and len(records) - len(decoded.refused) >= 20:
        _warn_once("messages are arriving with no value for any of the model's channels")
    return decoded


def add(windower: Windower, readings: Readings) -> dict[int, str]:
    """Window the readings. Returns a reason for each record that has a refused one."""
    with metrics.stage("window"):
        refused, late = windower.add(readings)
    metrics.late(late)
    return {int(readings.record[row]): reason for row, reason in refused}


def rebuild(windower: Windower, readings: Readings) -> dict[int, str]:
    """`add`, for readings that were dealt with before a restart: no window goes out again."""
    refused = windower.add(readings).refused
    windower.skip()
    # Which readings a limit refuses depends on where reading began, so these may be new.
    return {int(readings.record[row]): why for row, why in refused if why.startswith("too_many")}


def dead_letters(records: Sequence[Record], refused: dict[int, str]) -> list[Message]:
    metrics.dead_letters(refused.values())
    for reason in set(refused.values()):
        _warn_once(f"messages are going to the dead letters with the reason {reason}")
    return [dead_letter(records[index], refused[index]) for index in sorted(refused)]


def process(model: "Imputer", ready: Ready, config: Config) -> list[Message]:
    """Fill and forecast a batch of windows, and encode them. The caller records the latency."""
    windows, as_rows = config.windows, config.output.format == "rows"
    began = time.perf_counter()
    horizon = 0 if as_rows else windows.horizon
    filled = fill_spans(model, ready.spans, windows.max_gap, config.output.parts, horizon)
    forecast = None
    if horizon:
        forecast = forecast_spans(model, ready.spans, horizon, windows.max_gap, filled)
    metrics.inferred(filled, forecast, time.perf_counter() - began)
    audit(model, ready.spans, windows.max_gap, config.metrics.audit_share)
    encoder = Encoder(model.info.id, model.info.channels, model.info.step_ms)
    with metrics.stage("encode"):
        if as_rows:
            return list(encoder.rows(ready, filled))
        return list(encoder.windows(ready, filled, forecast))


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        log.warning("%s; see docs/messages.md", text)
