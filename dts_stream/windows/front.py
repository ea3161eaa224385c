"""The clock rule: where a series is now, by its own readings, and what its silence closes.

The front only says when a window goes out. No reading is refused for where the front is, so a
clock that jumps can make output early or repeated, and cannot lose any.
"""

from typing import NamedTuple

import numpy as np

from dts_stream.windows.gaps import LONG
from dts_stream.windows.rules import GRACE_STEPS, NEVER, Rules
from dts_stream.windows.track import Head, Track


def leap(head: Head, step: int, rules: Rules) -> bool:
    """Note a reading over a window ahead, and return whether it is news. A second confirms it."""
    if step == head.stray:
        return False
    if head.stray > head.front:
        near = abs(step - head.stray) <= rules.layout.window
        head.front = max(step, head.stray) if near else min(step, head.stray)
        step = max(step, head.stray)
    head.stray = step if step > head.front else NEVER
    return True


def has_gone_back(track: Track, opened: np.ndarray, silence_ms: float) -> bool:
    """Whether the front has fallen silent while the series goes on, far behind it.

    `opened` are the steps that were just measured. If so, `stray` is where the series is.
    """
    head, rules, size = track.head, track.rules, track.rules.layout.window
    if not len(opened) or (step := int(opened[-1])) >= head.front - size:
        return False
    if silence_ms - head.moved_ms < GRACE_STEPS * rules.step_ms:
        return False
    before = int(opened[-2]) if len(opened) > 1 else head.stray
    head.stray = step
    return step - size <= before < step and not len(track.rows.between(step + 1, step + size))


class Silence(NamedTuple):
    through: int  # the windows that the series would have closed by now, had it gone on
    flush: bool  # it has been silent for as long as any window waits
    over: bool  # no more of its steps will be estimated
    wake_ms: float  # when to look again


def silence(head: Head, rules: Rules, silence_ms: float) -> Silence:
    layout, silent_ms = rules.layout, silence_ms - head.moved_ms
    steps = int(silent_ms // rules.step_ms) - GRACE_STEPS + 1
    if steps >= rules.silence + layout.window + layout.lookahead or silent_ms >= rules.expire_ms:
        last = (head.front + min(rules.silence, max(steps, LONG))) // layout.window
        return Silence(last, True, True, head.moved_ms + rules.expire_ms)
    through = rules.closed(head.front + max(steps, 0))
    wait_ms = (rules.closes_at(through + 1) - head.front + GRACE_STEPS - 1) * rules.step_ms
    flush = steps >= layout.window + layout.lookahead
    return Silence(through, flush, False, head.moved_ms + min(wait_ms, rules.expire_ms))
