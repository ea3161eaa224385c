"""The steps that the embedded worker and the Beam pipeline share, each with its metrics."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.filling import fill_spans, forecast_spans
from dts_stream.formats.decode import Decoder, Record
from dts_stream.formats.encode import ROW_FIELDS, Encoder, Message, dead_letter
from dts_stream.monitoring import metrics
from dts_stream.monitoring.audit import audit
from dts_stream.stream.slices import Batch, Slice
from dts_stream.windows.pages import Store
from dts_stream.windows.readings import Heading, Readings, Ready, Schema
from dts_stream.windows.windower import BATCH_CELLS, Windower

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

LONGEST_STEP_MS = 2**32 - 3

_warned: set[str] = set()


class Processed(NamedTuple):
    messages: list[Message]
    failed: list[Heading]  # the windows that went out as straight lines


def check(config: Config, info: "ModelInfo") -> None:
    """Refuse, before anything is read, settings that do not fit each other or the model."""
    if not info.channels:
        raise DtsError("a stream's model must have channels: give it some with `train --budget 0`")
    if info.step_ms > LONGEST_STEP_MS:
        raise DtsError(f"the model's step is {info.step_ms} ms; a stream's must be under 49 days")
    Decoder(config, info.channels)
    config.windows.check_channels(info.channels)
    topics = config.input.topic, config.output.topic, config.output.dead_letter_topic
    if len(set(topics)) < len(topics):
        raise DtsError(f"the input, output and dead-letter topics must differ: {', '.join(topics)}")
    if config.output.format == "rows" and (clash := ROW_FIELDS.intersection(info.channels)):
        raise DtsError(f'a channel named {min(clash)!r} needs output.format = "window"')


def new_windower(config: Config, info: "ModelInfo", store: Store) -> Windower:
    return Windower(config, Schema(info.step_ms, info.channels), info.context, store, info.columns)


def decode(decoder: Decoder, batch: Batch) -> Slice:
    records = batch.records
    if not records:
        return Slice(batch.stamp, decoder.nothing, records, {})
    with metrics.stage("decode"):
        readings, refused, gaps = decoder.decode(records, batch.stamp.read_ms)
    values = int(np.count_nonzero(~np.isnan(readings.values)))
    metrics.consumed(len(records), values)
    for reason, count in gaps.items():
        metrics.rejected_values(reason, count)
    if not values and len(records) - len(refused) >= 20:
        _warn_once("messages are arriving with no value for any of the model's channels")
    return Slice(batch.stamp, readings, records, refused)


def add(windower: Windower, readings: Readings, room: float) -> dict[int, str]:
    """Window the readings. Returns a reason for each record that has a refused one."""
    if not len(readings):
        return {}
    with metrics.stage("window"):
        refused, late = windower.add(readings, room)
    metrics.late(late)
    return {int(readings.record[row]): reason for row, reason in refused}


def ready(windower: Windower, revisions: bool = False, flush: bool = False) -> Iterator[Ready]:
    yield from windower.ready(revisions=revisions, flush=flush)
    if displaced := windower.fleet.displaced:
        metrics.rejected_values("shared_step", displaced)
        windower.fleet.displaced = 0


def dead_letters(records: Sequence[Record], refused: dict[int, str]) -> list[Message]:
    metrics.dead_letters(refused.values())
    for reason in set(refused.values()):
        _warn_once(f"messages are going to the dead letters with the reason {reason}")
    return [dead_letter(records[index], refused[index]) for index in sorted(refused)]


def gather(parts: Iterable[Ready]) -> Iterator[Ready]:
    """Join the shards' small batches, so that one call of the model serves many series."""
    held: list[Ready] = []
    for part in parts:
        if held and sum(each.spans.values.size for each in (*held, part)) > BATCH_CELLS:
            yield Ready.concat(held)
            held = []
        held.append(part)
    if held:
        yield Ready.concat(held)


def process(model: "Imputer", ready: Ready, config: Config) -> Processed:
    """Fill and forecast a batch of windows, and encode them. The caller records the latency."""
    windows, as_rows = config.windows, config.output.format == "rows"
    max_gaps, began = windows.max_gaps(model.info.channels, model.info.step_ms), time.perf_counter()
    horizon = 0 if as_rows else windows.horizon
    filled = fill_spans(model, ready.spans, max_gaps, config.output.parts, horizon)
    forecast = None
    if horizon:
        forecast = forecast_spans(model, ready.spans, horizon, max_gaps, filled)
    metrics.inferred(filled, forecast, time.perf_counter() - began)
    audit(model, ready.spans, max_gaps, config.metrics.audit_share)
    encoder = Encoder(model.info.id, model.info.channels, model.info.step_ms, config.output.key)
    with metrics.stage("encode"):
        messages = (
            encoder.rows(ready, filled) if as_rows else encoder.windows(ready, filled, forecast)
        )
        reasons = zip(filled.fallback, (forecast or filled).fallback, strict=True)
        failed = [heading for heading, why in zip(ready.headings, reasons, strict=True) if any(why)]
        return Processed(list(messages), failed)


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        log.warning("%s; see docs/messages.md", text)
