"""Send the windows of a time range again, from all that the input topic holds of it.

No group is joined. What the output topic shows as measured is kept, since retention may have
deleted those readings from the input.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dts_stream.config import Config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.models import Models
from dts_stream.formats.codecs import output_codec
from dts_stream.formats.columns import channels_of
from dts_stream.formats.encode import read_output
from dts_stream.formats.shapes import is_window
from dts_stream.formats.times import epoch_ms
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import clients, steps, topics
from dts_stream.stream.publisher import Publisher
from dts_stream.stream.source import read_topic
from dts_stream.windows.grid import snap
from dts_stream.windows.readings import Heading, Readings, Ready, Schema
from dts_stream.windows.rules import PER_VALUE
from dts_stream.windows.step import usual_step
from dts_stream.windows.windower import Windower

_MARGIN_STEPS = 256  # beside a window: more than its context or its lookahead at the defaults


@dataclass
class _Published:
    """What the output has of one series, around the range."""

    step_ms: int = 0  # rows do not say
    era: int = 0
    revisions: dict[int, int] = field(default_factory=dict)  # by time
    # By channel and time: the highest revision that has a measurement, and that.
    measured: dict[str, dict[int, tuple[int, float]]] = field(default_factory=dict)

    def note(self, message: dict[str, Any], first_ms: int) -> None:
        self.step_ms, revision = _step_ms(message), message["revision"]
        for name, cells in _channels(message):
            column = self.measured.setdefault(name, {})
            for place, (value, flag) in enumerate(cells):
                time_ms = first_ms + place * self.step_ms
                self.revisions[time_ms] = max(self.revisions.get(time_ms, 0), revision)
                if flag == "measured" and revision >= column.get(time_ms, (0,))[0]:
                    column[time_ms] = revision, value

    def values(self, times: Sequence[int], channels: Sequence[str]) -> np.ndarray:
        columns = [self.measured.get(name, {}) for name in channels]
        return np.array([[column.get(at, (0, np.nan))[1] for column in columns] for at in times])


def _step_ms(message: dict[str, Any]) -> int:
    return message["step_ms"] if is_window(message) else 0  # in a row it would be a channel


def _channels(message: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each channel of a window or a row, with its values and their flags."""
    if is_window(message):
        for name, cells in message["channels"].items():
            yield name, zip(cells["values"], cells["flags"], strict=True)
    for name, stem in channels_of(message).items():
        yield name, [(message[stem], message[f"{stem}__flag"])]


def refill(given: Sequence[str], config: Config, from_ms: int, to_ms: int) -> Counter[str]:
    """Returns how many windows were `sent`, and how many `skipped` as they may lack readings."""
    catalogue, counts = Catalogue.of(config, given), Counter[str]()
    steps.check(config, catalogue)
    clients.check_topics(config.kafka, [config.input.topic])
    topics.prepare_output(config)
    windower = Windower(config, catalogue, MemoryStore())
    with (
        clients.explained(config.kafka),
        closing(Publisher(config.kafka, codec=output_codec(config))) as publisher,
        closing(Models(config, given, group=config, learns=False)) as models,
    ):
        published = _read_output(config, from_ms, to_ms)
        _read_input(config, catalogue, windower, published, from_ms, to_ms)
        input_cut, output_cut = (
            _is_cut(config, t) for t in (config.input.topic, config.output.topic)
        )
        for ready in windower.ready(flush=True):
            step_ms, kept = ready.kind.schema.step_ms, {}
            for row, heading in enumerate(ready.headings):
                start_ms = heading.window * windower.window * step_ms + heading.phase_ms
                if not from_ms - windower.window * step_ms < start_ms < to_ms:
                    continue
                before = published.get(heading.series, _Published())
                unknown = start_ms not in before.revisions and input_cut and output_cut
                if unknown or before.era < 0 or heading.era:
                    counts["skipped"] += 1
                else:
                    kept[row] = _merge(ready, row, start_ms, before, input_cut)
            if kept:
                ready = replace(ready.take(np.array(list(kept))), headings=list(kept.values()))
                publisher.send(config.output.topic, steps.process(models, ready, config).messages)
                publisher.wait()
                counts["sent"] += len(kept)
    return counts


def _read_output(config: Config, from_ms: int, to_ms: int) -> dict[str, _Published]:
    published: dict[str, _Published] = {}
    steps_ms: dict[str, tuple[int, int]] = {}  # for rows: the last time, and the step
    for records in read_topic(config.kafka, config.output.topic):
        for record in records:
            if not (message := read_output(record.value, config)):
                continue
            try:
                series, stamp = (
                    message["series"],
                    message["start" if is_window(message) else "time"],
                )
                time_ms, era = epoch_ms(stamp), message["id"].removeprefix(f"{series}/{stamp}")
            except (ValueError, KeyError, AttributeError, TypeError):
                continue  # another program's
            last_ms, step_ms = steps_ms.get(series, (time_ms, 0))
            step_ms = _step_ms(message) or min(
                filter(None, (step_ms, abs(time_ms - last_ms))), default=0
            )
            steps_ms[series] = time_ms, step_ms
            margin_ms = (_MARGIN_STEPS + config.windows.window) * step_ms
            if not step_ms or from_ms - margin_ms <= time_ms < to_ms + margin_ms:
                number = int(era.partition("#")[0].removeprefix("@") or 0)
                before = published.setdefault(series, _Published(era=number))
                before.era = number if before.era == number else -1  # its rate changed near here
                before.note(message, time_ms)
    return published


def _read_input(
    config: Config,
    catalogue: Catalogue,
    windower: Windower,
    published: dict[str, _Published],
    from_ms: int,
    to_ms: int,
) -> None:
    """Each series that the output has goes on the grid that it has there."""
    decoder = steps.new_decoder(config, catalogue)
    longest_ms = max((kind.schema.step_ms for kind in catalogue.given), default=0)
    for series, before in published.items():
        times = np.array(sorted(before.revisions))
        if step_ms := before.step_ms or (usual_step(np.diff(times)) if len(times) > 1 else 0):
            kind = catalogue.resume(series, Schema(step_ms, tuple(before.measured)))
            windower.intake.admit(series, kind, from_ms, int(snap(times[0], step_ms)[1]))
            longest_ms = max(longest_ms, step_ms)
    margin_ms, parts = (_MARGIN_STEPS + windower.window) * longest_ms, [decoder.nothing]
    for records in read_topic(config.kafka, config.input.topic):
        readings = decoder.decode(records, time.time() * 1000).readings
        inside = (from_ms - margin_ms <= readings.time_ms) & (readings.time_ms < to_ms + margin_ms)
        parts.append(readings.take(np.flatnonzero(inside)))
    readings = Readings.concat(parts)
    windower.add(readings.take(readings.time_ms.argsort(kind="stable")))


def _merge(ready: Ready, row: int, start_ms: int, before: _Published, input_cut: bool) -> Heading:
    """Lay the published measurements into a span. Its new revision outranks the published ones."""
    layout, span, (step_ms, channels) = (
        ready.spans.layout,
        ready.spans.values[row],
        ready.kind.schema,
    )
    times = range(
        start_ms - layout.context * step_ms,
        start_ms + (layout.span - layout.context) * step_ms,
        step_ms,
    )
    old, own, heading = before.values(times, channels), layout.own, ready.headings[row]
    # A published value may be from a nearer reading, which the input no longer has.
    np.copyto(span, old, where=~np.isnan(old) & (np.isnan(span) | input_cut))
    changed = int(np.count_nonzero(~np.isnan(span[own]) & (span[own] != old[own])))
    highest = max(before.revisions.get(time_ms, 0) for time_ms in times[own])
    return heading._replace(
        revision=max(heading.revision, highest + PER_VALUE * changed), era=before.era
    )


def _is_cut(config: Config, topic: str) -> bool:
    with closing(clients.consumer(config.kafka)) as consumer:
        keys = list(clients.end_offsets(consumer, topic))
        return any(consumer.beginning_offsets(keys, clients.CONNECT_MS).values())
