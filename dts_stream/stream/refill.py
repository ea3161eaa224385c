"""Send the windows of a time range again, from all that the input topic holds of it.

No group is joined. What the output topic shows as measured is kept, since retention may have
deleted those readings from the input.
"""

import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from dts_stream.config import Config
from dts_stream.formats.decode import Decoder
from dts_stream.formats.times import epoch_ms
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import clients, steps, topics
from dts_stream.stream.source import read_topic
from dts_stream.windows.grid import snap
from dts_stream.windows.readings import Readings, Ready
from dts_stream.windows.rules import PER_VALUE
from dts_stream.windows.windower import Windower

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer


@dataclass
class _Published:
    """The measurements of the highest revisions, for each series and window."""

    windower: Windower
    phases: dict[str, int] = field(default_factory=dict)
    # The values, and the revision of the message that each came in; both (step, channel).
    windows: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def note(self, message: dict[str, Any], time_ms: int) -> None:
        schema, size = self.windower.schema, self.windower.rules.layout.window
        if message.get("step_ms", schema.step_ms) != schema.step_ms:
            return
        first, self.phases[message["series"]] = map(int, snap(np.array(time_ms), schema.step_ms))
        shape = size, len(schema.channels)
        for column, name in enumerate(schema.channels):
            row = {"values": [message.get(name)], "flags": [message.get(f"{name}__flag")]}
            cells = message["channels"].get(name, row) if "start" in message else row
            for step, (value, flag) in enumerate(
                zip(cells["values"], cells["flags"], strict=True), first
            ):
                if (key := (message["series"], step // size)) not in self.windows:
                    self.windows[key] = np.full(shape, np.nan), np.zeros(shape, np.int64)
                (values, revisions), at = self.windows[key], (step % size, column)
                if message["revision"] >= revisions[at]:
                    revisions[at] = message["revision"]
                    values[at] = value if flag == "measured" else values[at]

    def span(self, series: str, start: int) -> np.ndarray:
        layout = self.windower.rules.layout
        first, size = start - layout.context, layout.window
        nothing = np.full((size, len(self.windower.schema.channels)), np.nan)
        numbers = range(first // size, (first + layout.span - 1) // size + 1)
        parts = [self.windows.get((series, number), (nothing,))[0] for number in numbers]
        return np.concatenate(parts)[first % size :][: layout.span]


def refill(model: "Imputer", config: Config, from_ms: int, to_ms: int) -> Counter[str]:
    """Returns how many windows were `sent`, and how many `skipped` as they may lack readings."""
    steps.check(config, model.info)
    clients.check_topics(config.kafka, [config.input.topic])
    topics.prepare_output(config)
    windower, counts = steps.new_windower(config, model.info, MemoryStore()), Counter[str]()
    layout, step_ms = windower.rules.layout, windower.rules.step_ms
    margin_ms = (layout.span + layout.window) * step_ms
    reach = range(from_ms - margin_ms, to_ms + margin_ms)
    with clients.explained(config.kafka), closing(clients.Publisher(config.kafka)) as publisher:
        published = _read_output(config, windower, reach)
        _read_input(config, windower, reach, published.phases)
        input_cut, output_cut = (
            _is_cut(config, t) for t in (config.input.topic, config.output.topic)
        )
        for ready in windower.ready(flush=True):
            phase_ms = np.array([heading.phase_ms for heading in ready.headings])
            start_ms = ready.spans.start * step_ms + phase_ms
            wanted = (start_ms < to_ms) & (start_ms + layout.window * step_ms > from_ms)
            known = np.array([heading[:2] in published.windows for heading in ready.headings])
            unsafe = wanted & ~known & (input_cut and output_cut)
            if len(ready := ready.take(np.flatnonzero(wanted & ~unsafe))):
                messages = steps.process(
                    model, _merged(ready, published, input_cut), config
                ).messages
                publisher.send(config.output.topic, messages)
                publisher.wait()
            counts.update(sent=len(ready), skipped=int(unsafe.sum()))
    return counts


def _read_output(config: Config, windower: Windower, reach: range) -> _Published:
    published = _Published(windower)
    for records in read_topic(config.kafka, config.output.topic):
        for record in records:
            try:
                message = msgspec.json.decode(record.value or b"")
                time_ms = epoch_ms(message.get("start") or message["time"])
            except (ValueError, KeyError, AttributeError):
                continue  # another program's
            if time_ms in reach:
                published.note(message, time_ms)
    return published


def _read_input(config: Config, windower: Windower, reach: range, phases: dict[str, int]) -> None:
    decoder = Decoder(config, windower.schema.channels)
    parts = [decoder.nothing]
    for records in read_topic(config.kafka, config.input.topic):
        readings = decoder.decode(records, time.time() * 1000).readings
        inside = (reach.start <= readings.time_ms) & (readings.time_ms < reach.stop)
        parts.append(readings.take(np.flatnonzero(inside)))
    readings = Readings.concat(parts)
    readings = readings.take(readings.time_ms.argsort(kind="stable"))
    for series in phases.keys() & set(readings.series):
        windower.admit(series, reach.start, phases[series])
    windower.add(readings)


def _merged(ready: Ready, published: _Published, input_cut: bool) -> Ready:
    """With the published measurements too, and revisions that outrank the published ones."""
    own, headings = ready.spans.layout.own, []
    for heading, start, span in zip(
        ready.headings, ready.spans.start, ready.spans.values, strict=True
    ):
        before = published.span(heading.series, start)
        # A published value may be from a nearer reading, which the input no longer has.
        np.copyto(span, before, where=~np.isnan(before) & (np.isnan(span) | input_cut))
        changed = np.count_nonzero(~np.isnan(span[own]) & (span[own] != before[own]))
        revisions = published.windows.get(heading[:2], (None, np.zeros(1, int)))[1]
        revision = max(heading.revision, int(revisions.max()) + PER_VALUE * int(changed))
        headings.append(heading._replace(revision=revision))
    return replace(ready, headings=headings)


def _is_cut(config: Config, topic: str) -> bool:
    with closing(clients.consumer(config.kafka)) as consumer:
        keys = list(clients.end_offsets(consumer, topic))
        return any(consumer.beginning_offsets(keys, clients.CONNECT_MS).values())
