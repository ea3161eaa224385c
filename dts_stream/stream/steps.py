"""The steps that the embedded worker and the Beam pipeline share, each with its metrics."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.filling import fill_spans, forecast_spans
from dts_stream.fleet.catalogue import LONGEST_STEP_MS, Catalogue
from dts_stream.formats.codecs import output_codec
from dts_stream.formats.columns import ROW_FIELDS
from dts_stream.formats.decode import Decoder, Record
from dts_stream.formats.encode import Encoder, Message, dead_letter
from dts_stream.monitoring import metrics
from dts_stream.stream.slices import Batch, Slice
from dts_stream.windows.readings import Heading, Readings, Ready
from dts_stream.windows.windower import Windower

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models
    from dts_stream.model.imputer import Imputer

log = logging.getLogger(__name__)

_UNUSED = {
    "unknown_channel": "no model takes the field {}",
    "label": "the field {} is taken for an id, a time or a sequence number, and not filled",
    "no_model": "no model fits the series {}",
    "too_many_channels": "{} is left out: its series would have more than limits.series_channels",
    "too_many_kinds": "{} is left out: there would be more kinds of device than limits.kinds",
}
_MOST_WARNINGS = 1000

_warned: set[str] = set()


class Made(NamedTuple):
    """One window's output."""

    messages: list[Message]
    failed: bool
    counts: list[int]  # as `metrics.count_values` gives them


class Processed(NamedTuple):
    messages: list[Message]
    failed: list[Heading]  # the windows that went out as straight lines


def check(config: Config, catalogue: Catalogue) -> None:
    """Refuse, before anything is read, settings that do not fit each other or the models."""
    for kind in catalogue.models.values():
        step_ms, channels = kind.schema
        if not channels:
            raise DtsError(f"{kind.model} has no channels: give it some with `train --budget 0`")
        if step_ms > LONGEST_STEP_MS:
            raise DtsError(f"the model's step is {step_ms} ms; a stream's must be under 49 days")
        if config.output.format == "rows" and (clash := ROW_FIELDS.intersection(channels)):
            raise DtsError(f'a channel named {min(clash)!r} needs output.format = "window"')
    if catalogue.given and not catalogue.discovers:
        named = [name for kind in catalogue.models.values() for name in kind.schema.channels]
        check_named(config, named := list(dict.fromkeys(named)))
        config.windows.check_channels(named)
    new_decoder(config, catalogue)
    output_codec(config)
    topics = config.input.topic, *config.output.topics
    if len(set(topics)) < len(topics):
        given = ", ".join(topics)
        raise DtsError(f"the input, output, dead-letter and live topics must differ: {given}")


def check_named(config: Config, channels: Sequence[str]) -> None:
    for name, key in config.input.named_channels().items():
        if name not in channels:
            there = ", ".join(channels)
            raise DtsError(f"input.{key} names the channel {name!r}, but the model has {there}")


def new_decoder(config: Config, catalogue: Catalogue) -> Decoder:
    return Decoder(config, catalogue.columns, discover=not catalogue.given)


def decode(decoder: Decoder, batch: Batch) -> Slice:
    records = batch.records
    if not records:
        return Slice(batch.stamp, decoder.nothing, records, {})
    with metrics.stage("decode"):
        readings, refused, gaps = decoder.decode(records, batch.stamp.read_ms)
    values = int(np.count_nonzero(~np.isnan(readings.values)))
    values += sum(map(len, filter(None, readings.extras or ())))
    metrics.consumed(len(records), values)
    for reason, count in gaps.items():
        metrics.rejected_values(reason, count)
    if not values and len(records) - len(refused) >= 20:
        _warn_once("messages are arriving with no number in them")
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
    for (reason, whose), count in windower.roster.rejected.items():
        if count:
            metrics.rejected_values(reason, count)
        if reason in _UNUSED:
            _warn_once(_UNUSED[reason].format(repr(whose[:80])), "fleets")
    windower.roster.rejected.clear()


def dead_letters(records: Sequence[Record], refused: dict[int, str]) -> list[Message]:
    metrics.dead_letters(refused.values())
    for reason in set(refused.values()):
        _warn_once(f"messages are going to the dead letters with the reason {reason}")
    return [dead_letter(records[index], refused[index]) for index in sorted(refused)]


def process(models: "Models", ready: Ready, config: Config) -> Processed:
    """Fill and forecast a batch of windows, and encode them. The caller records the latency."""
    model = models.serving(ready.kind)
    processed = deliver(models, model, ready, make(model, ready, config), config)
    models.audit()
    return processed


def make(model: "Imputer", ready: Ready, config: Config) -> list[Made]:
    step_ms, channels = ready.kind.schema
    windows, as_rows = config.windows, config.output.format == "rows"
    max_gaps, began = windows.max_gaps(channels, step_ms), time.perf_counter()
    horizon = 0 if as_rows else windows.horizon
    filled = fill_spans(model, ready.spans, max_gaps, config.output.parts, horizon)
    forecast = forecast_spans(model, ready.spans, horizon, max_gaps, filled) if horizon else None
    metrics.inferred(filled, forecast, time.perf_counter() - began)
    encoder = Encoder.of(config, model.info.id, channels, step_ms)
    with metrics.stage("encode"):
        messages = list(
            encoder.rows(ready, filled) if as_rows else encoder.windows(ready, filled, forecast)
        )
    each, reasons = len(messages) // len(ready), (forecast or filled).fallback
    return [
        Made(messages[row * each : (row + 1) * each], bool(filled.fallback[row] or reasons[row]), n)
        for row, n in enumerate(metrics.count_values(filled))
    ]


def deliver(
    models: "Models", model: "Imputer", ready: Ready, made: list[Made], config: Config
) -> Processed:
    """Count windows that are about to go out. The caller then lets the `models` audit."""
    step_ms, channels = ready.kind.schema
    metrics.delivered([each.counts for each in made])
    models.note(ready, model, config.windows.max_gaps(channels, step_ms))
    failed = [heading for heading, each in zip(ready.headings, made, strict=True) if each.failed]
    return Processed([message for each in made for message in each.messages], failed)


def _warn_once(text: str, page: str = "messages") -> None:
    if text not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(text)
        log.warning("%s; see docs/%s.md", text, page)
