"""A windower under a clock of the test's own, and a consumer that keeps the highest revisions."""

import numpy as np
from msgspec.structs import replace

from dts_stream.config import load_config
from dts_stream.config.fleet import FleetConfig, Pin
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.state import journal
from dts_stream.state.memory import MemoryStore
from dts_stream.windows.readings import DeviceKind, Readings, Schema
from dts_stream.windows.rules import FIRST_REVISION, PER_VALUE
from dts_stream.windows.windower import Windower

NAN = float("nan")
SMALL = {"window": 4, "lookahead": 2, "max_gap": 6}  # with a context of 6
NOW_MS = 1_800_000_000_000


def at(*steps, series="a"):
    """Rows of (series, time in steps, value, value)."""
    return [(series, step, step, -step) for step in steps]


def windower_of(config, schema, context, store):
    """One that has a given model, of which it needs to know no more than this."""
    kind = DeviceKind(schema, context, model="model", fixed=True)
    config = replace(config, fleet=FleetConfig(pin=(Pin(model="model"),)))
    return Windower(config, Catalogue(config, [kind]), store)


class Run:
    """Times are in steps after the epoch. A reading is sent long after its time, unless told."""

    def __init__(self, step_ms=1000, windows=SMALL, context=6, now_ms=NOW_MS, live="", **limits):
        self.config = load_config(windows=windows, limits=limits, output={"live_topic": live})
        self.context = context
        self.step_ms, self.store, self.journal = step_ms, MemoryStore(), journal.Journal()
        self.windower = windower_of(self.config, Schema(step_ms, ("x", "y")), context, self.store)
        self.top, self.phases, self.count, self.now_ms = {}, {}, 0, now_ms
        self.windower.roster.clock.advance(now_ms, now_ms)

    @property
    def layout(self):
        return self.windower.catalogue.rules(self.windower.catalogue.given[0]).layout

    def add(self, rows, punctual=False):
        times = np.array([round(row[1] * self.step_ms) for row in rows], np.int64)
        values = np.array([row[2:] for row in rows], float).reshape(len(rows), -1)
        sent_ms = times if punctual else np.full(len(rows), round(self.now_ms))
        readings = Readings([row[0] for row in rows], times, values, np.arange(len(rows)), sent_ms)
        room = self.config.limits.series - len(self.windower)
        return [reason for _, reason in self.windower.add(readings, room).refused]

    def take(self, **options):
        """Each window's first step, and how many values it has received."""
        sent = []
        for ready in self.windower.ready(**options):
            for heading, span in zip(ready.headings, ready.spans.values, strict=True):
                name, revision = heading[:2], heading.revision
                sent.append(
                    (name[1] * self.layout.window, (revision - FIRST_REVISION) // PER_VALUE)
                )
                before = self.top.setdefault(name, (revision, span))
                if revision == before[0]:
                    np.testing.assert_array_equal(span[self.layout.own], before[1][self.layout.own])
                if revision >= before[0]:
                    self.top[name] = revision, span
                self.phases[heading.series] = heading.phase_ms
        self.count += len(sent)
        return sent

    def wait(self, seconds, caught_up=True):
        sent, clock = [], self.windower.roster.clock
        for _ in range(seconds):
            self.now_ms += 1000
            clock.advance(self.now_ms, self.now_ms if caught_up else 0)
            sent += self.take()
        return sent

    def skip(self, seconds):
        """As if the job were stopped for so long, and then caught up."""
        self.now_ms += seconds * 1000
        self.windower.roster.clock.advance(self.now_ms, self.now_ms)

    def save(self):
        self.journal = journal.save(self.windower, self.journal)
        self.store.drop(self.windower.roster.garbage)
        self.windower.roster.garbage = []

    def restart(self, schema=None, **windows):
        self.save()
        self.config = load_config(windows=SMALL | windows) if windows else self.config
        schema = schema or self.windower.catalogue.given[0].schema
        self.windower = windower_of(self.config, schema, self.context, self.store)
        self.windower.roster.clock = self.journal.clock
        if not journal.restore(self.windower, self.journal, lambda _: True):
            self.journal.spare_bytes = 0

    def row(self, step, series="a"):
        size = self.layout.window
        _, span = self.top.get((series, step // size), (0, np.full((self.layout.span, 2), NAN)))
        return span[self.layout.context + step % size].tolist()

    def lacks(self, steps, series="a"):
        """Those of these steps that are not measured as `at` gives them."""
        return [step for step in steps if self.row(step, series) != [step, -step]]
