"""The lengths that decide when a window goes out, and how long it can be revised.

Windows are numbered from the epoch: window `n` starts at step `n * window`.
"""

from dataclasses import dataclass

from dts_stream.config import Config
from dts_stream.config.windows import MAX_LATENESS
from dts_stream.nowcasting import history_steps
from dts_stream.windows.batch import Layout
from dts_stream.windows.gaps import LONG
from dts_stream.windows.grid import DAY_MS, HOUR_MS
from dts_stream.windows.readings import DeviceKind

NEVER = -(2**50)  # a step or window before any other
PAGE = 128  # steps that leave memory together: a write for every four default windows
BATCH_CELLS = 630_000  # about one full pass of the model on a CPU
LEAST_FRESH_MS = 5000  # a live row may be so late, however short the step
GRACE_STEPS = 2  # a reading is due after one step, and may be late by most of another

LATE_STEPS, LATE_MS = 10_000, 7 * DAY_MS  # the default lateness is the lesser
LEAST_LATE_STEPS = 48  # or a daily series could be only a week late
LEAST_KEPT_MS = HOUR_MS  # an upload takes a while, however short the step
OUTAGE_KEPT_MS = 14 * DAY_MS  # a week of outage, and as long again for its backlog to come
LEAST_EXPIRY_MS = 2 * HOUR_MS  # a device that uploads hourly counts as one of the fleet

# A revision is FIRST_REVISION + PER_VALUE * (values received for the window) + a number below
# PER_VALUE that grows with the steps around it. Format 1's revisions lie below FIRST_REVISION.
FIRST_REVISION, PER_VALUE = 10_000_000, 1000


@dataclass(frozen=True)
class Rules:
    """Lengths are in steps."""

    kind: DeviceKind
    layout: Layout
    step_ms: int
    max_gap: int  # the longest of any channel
    lateness: int
    expire_ms: float
    grace_ms: float  # the silence after which a series is looked at
    lasting: dict[str, int]  # channels with gaps that matter beyond a span, and how long those are
    held: frozenset[str]
    live: Layout  # of a live row
    fresh_ms: int  # how far past its usual time a step may still get one

    @classmethod
    def of(cls, config: Config, device: DeviceKind) -> "Rules":
        schema, model_context, kinds, *_ = device
        windows, expire_s, step_ms = config.windows, config.limits.expire_s, schema.step_ms
        gaps = [min(gap, MAX_LATENESS) for gap in windows.max_gaps(schema.channels, step_ms)]
        layout, lateness = Layout.of(windows, model_context, gaps), windows.lateness
        layout = layout.near(model_context)
        if lateness is None:
            lateness = max(min(LATE_STEPS, -(-LATE_MS // step_ms)), LEAST_LATE_STEPS)
        expire_ms = max((layout.span + max(*gaps, LEAST_LATE_STEPS)) * step_ms, LEAST_EXPIRY_MS)
        given_ms = expire_ms if expire_s is None else expire_s * 1000
        kind = {name: each.kind for name, each in zip(schema.channels, kinds, strict=False)}
        held = frozenset(name for name in kind if kind[name] == "held")
        lasting = {
            name: max(lateness, expire_ms // step_ms) if name in held else gap
            for name, gap in zip(schema.channels, gaps, strict=True)
            if name in held or gap > LONG or kind.get(name) == "counter"
        }
        grace_ms = min(GRACE_STEPS * step_ms, given_ms)
        live = Layout(history_steps(model_context) - 1, 1, 0)
        lengths = step_ms, max(gaps), lateness, given_ms, grace_ms
        fresh_ms = max(GRACE_STEPS * step_ms, LEAST_FRESH_MS)
        return cls(device, layout, *lengths, lasting, held, live, fresh_ms)

    @property
    def patience(self) -> int:
        """After how many silent steps a series is offline. Held values alone are silent if well."""
        until_expired = int(self.expire_ms // self.step_ms)
        only_held = len(self.held) == len(self.kind.schema.channels)
        return until_expired if only_held else min(self.max_gap, until_expired)

    @property
    def silence(self) -> int:
        """For how many steps a silent series has values: held ones stand until it expires."""
        return max(self.max_gap, int(self.expire_ms // self.step_ms) if self.held else 0)

    @property
    def kept_ms(self) -> int:
        """How long after its last reading arrived a page is kept."""
        return max(self.lateness * self.step_ms, LEAST_KEPT_MS)

    @property
    def outage_kept_ms(self) -> int:
        """The same for a page in or beside an outage, and for a series that has gone."""
        return max(OUTAGE_KEPT_MS, (self.lateness + self.layout.span + PAGE) * self.step_ms)

    def closed(self, step: int) -> int:
        """The newest window whose lookahead ends at or before this step."""
        return (step - self.layout.lookahead) // self.layout.window - 1

    def closes_at(self, window: int) -> int:
        return (window + 1) * self.layout.window + self.layout.lookahead

    def seeing(self, first: int, last: int) -> range:
        """The windows whose context, own steps or lookahead hold any of these steps."""
        return range(self.closed(first) + 1, (last + self.layout.context) // self.layout.window + 1)


def revision(values: int, steps_around: int) -> int:
    """Odd, so that a window on which the model failed can go out just below."""
    return FIRST_REVISION + PER_VALUE * values + min(2 * steps_around + 1, PER_VALUE - 1)


def live_revision(values: int) -> int:
    """Odd too, and below that of any final row."""
    return min(2 * values + 1, FIRST_REVISION - 1)
