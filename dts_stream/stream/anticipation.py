"""Windows that are filled before they close, while the embedded worker has nothing else to do.

The reading that closes a window lies outside its span, so its result is known a step earlier. That
result goes out only if the span, the heading and the model are still the very same.
"""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.config import Config
from dts_stream.stream import steps
from dts_stream.stream.batching import gather
from dts_stream.windows.readings import Ready
from dts_stream.windows.rules import GRACE_STEPS

if TYPE_CHECKING:
    from dts_stream.fleet.models import Models
    from dts_stream.model.imputer import Imputer

MOST_BYTES = 24 << 20  # of messages: about 1,700 default windows of 7 channels
# Where a step's values come one by one, most of the work would be done twice. So it pauses once
# the windows that changed outnumber those that did not by so many.
MOST_WASTED, PAUSE_S = 256, 600.0
_SLACK_S = 10.0


class _Early(NamedTuple):
    identity: Hashable
    made: steps.Made
    size: int
    until: float  # on the monotonic clock, when even silence would have closed it


class Anticipator:
    def __init__(self, models: "Models", config: Config) -> None:
        self._models, self._config = models, config
        self._early: OrderedDict[tuple[str, int], _Early] = OrderedDict()
        self._bytes = self._wasted = 0
        self._paused_until = 0.0

    def has_room(self) -> bool:
        now = time.monotonic()
        while self._early and next(iter(self._early.values())).until < now:
            self._take(next(iter(self._early)))
        return self._bytes < MOST_BYTES and now >= self._paused_until

    def prepare(self, parts: Iterable[Ready]) -> None:
        for ready in gather(parts):
            model = self._models.serving(ready.kind)
            step_s = ready.kind.schema.step_ms / 1000
            until = time.monotonic() + (GRACE_STEPS + 1) * step_s + _SLACK_S
            for row, made in enumerate(steps.make(model, ready, self._config)):
                self._take(name := ready.headings[row][:2])
                if not made.failed:
                    size = sum(len(message.value or b"") for message in made.messages)
                    self._early[name] = _Early(_identity(model, ready, row), made, size, until)
                    self._bytes += size

    def process(self, ready: Ready) -> steps.Processed:
        """As `steps.process`, but for the audit."""
        model, made = self._models.serving(ready.kind), dict[int, steps.Made]()
        for row, heading in enumerate(ready.headings if self._early else ()):
            if early := self._take(heading[:2]):
                if same := early.identity == _identity(model, ready, row):
                    made[row] = early.made
                self._wasted = max(self._wasted + (-1 if same else 1), 0)
        if self._wasted > MOST_WASTED:
            self._wasted, self._paused_until = 0, time.monotonic() + PAUSE_S
        if rows := [row for row in range(len(ready)) if row not in made]:
            rest = ready.take(np.array(rows)) if made else ready
            made |= zip(rows, steps.make(model, rest, self._config), strict=True)
        in_order = [made[row] for row in range(len(ready))]
        return steps.deliver(self._models, model, ready, in_order, self._config)

    def _take(self, name: tuple[str, int]) -> _Early | None:
        if early := self._early.pop(name, None):
            self._bytes -= early.size
        return early


def _identity(model: "Imputer", ready: Ready, row: int) -> Hashable:
    """All that a window's messages follow from."""
    heading = ready.headings[row]
    named = heading.phase_ms, heading.revision, heading.era
    return model.info.id, ready.kind, named, ready.spans.digest(row)
