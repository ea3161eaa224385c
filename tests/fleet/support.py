"""A mixed fleet, and the stream core with no Kafka around it."""

import json

import numpy as np

from dts_stream import plant
from dts_stream.config import load_config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.formats.decode import Record
from dts_stream.formats.times import format_time
from dts_stream.state import journal
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import steps
from dts_stream.stream.slices import Batch, Stamp
from dts_stream.windows.windower import Windower
from tests.stream.checks import FIRST_MS

NOW_MS = 1.9e12


def readings(series, rows, first=0, lost=0.0, jitter=0.0, step_ms=None):
    """Of the device that the series' name begins with. `jitter` is a share of the step."""
    own_ms, channels, simulate = plant.DEVICES[series.partition("-")[0]]
    rng, step_ms = np.random.default_rng(list(series.encode())), step_ms or own_ms
    values, sent = simulate(first + rows, int(rng.integers(1000))), []
    for step in range(first, first + rows):
        time_ms = FIRST_MS + step * step_ms + round(rng.uniform(-jitter, jitter) * step_ms)
        pairs = zip(channels, values[step].tolist(), strict=True)
        if rng.random() >= lost:
            sent.append(
                {"series": series, "time": time_ms}
                | {n: v for n, v in pairs if rng.random() >= lost}
            )
    return sent


def numbers(sent, step_of=lambda series: plant.DEVICES[series.partition("-")[0]][0], skip=()):
    """As `measurements` gives them from windows."""
    return {
        (m["series"], round(m["time"] / step_of(m["series"])) * step_of(m["series"]), name): value
        for m in sent
        for name, value in m.items()
        if name not in ("series", "time", *skip)
    }


class Core:
    """Gives windows of measurements alone. It is saved and restored between any two batches."""

    def __init__(self, *models, **settings):
        self.config, self.windows, self.saved = load_config(**settings), [], journal.Journal()
        self.catalogue, self.store = (
            Catalogue.of(self.config, list(map(str, models))),
            MemoryStore(),
        )
        self.windower = Windower(self.config, self.catalogue.fresh(), self.store)
        self.rejected, self.kinds = {}, {}

    def send(self, sent, batch=40, flush=True):
        decoder = steps.new_decoder(self.config, self.catalogue)
        for first in range(0, len(sent), batch):
            records = [
                Record(json.dumps(message).encode()) for message in sent[first : first + batch]
            ]
            piece = steps.decode(decoder, Batch(Stamp(NOW_MS), records))
            assert not piece.refused and not self.windower.add(piece.readings).refused
            self.take()
            self.saved = journal.save(self.windower, self.saved)
            self.windower = Windower(self.config, self.catalogue.fresh(), self.store)
            self.windower.roster.clock = self.saved.clock
            assert journal.restore(self.windower, self.saved, lambda _: True)
        self.take(flush=flush)
        return self

    def take(self, **options):
        for ready in self.windower.ready(revisions=True, **options):
            (step_ms, channels), own = ready.kind.schema, ready.spans.layout.own
            for heading, start, span in zip(
                ready.headings, ready.spans.start.tolist(), ready.spans.values, strict=True
            ):
                self.kinds[heading.series] = ready.kind
                stamp = format_time(start * step_ms + heading.phase_ms)
                cells = {
                    name: {
                        "values": column.tolist(),
                        "flags": np.where(column == column, "measured", ""),
                    }
                    for name, column in zip(channels, span[own].T, strict=True)
                }
                identity = {
                    "id": (heading.series, stamp, heading.era),
                    "revision": heading.revision,
                }
                self.windows.append(
                    identity
                    | {
                        "series": heading.series,
                        "start": stamp,
                        "step_ms": step_ms,
                        "channels": cells,
                    }
                )
        for key, count in self.windower.roster.rejected.items():
            self.rejected[key] = self.rejected.get(key, 0) + count
        self.windower.roster.rejected.clear()
