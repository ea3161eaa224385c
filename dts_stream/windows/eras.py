"""A device that changes its rate goes on in a new era, on a grid of the new step.

The earlier era keeps its windows, and still takes late readings.
"""

from typing import NamedTuple

import numpy as np

from dts_stream.windows.grid import snap
from dts_stream.windows.step import is_regular, usual_step
from dts_stream.windows.track import LOG_HEAD, Track

MOST_ERAS = 64  # beyond which a series has no steady rate, and stays as it is
# Intervals that show a new rate. A slower one loses nothing meanwhile, and looks like gaps.
_FASTER_AFTER, _SLOWER_AFTER = 12, 24
_CLEARLY = 0.85  # of the longer step: nearer ones are one rate under jitter


class Change(NamedTuple):
    since_ms: int
    step_ms: int  # 0 where the readings from `since_ms` on are too few to tell


def earlier_key(series: str, era: int) -> str:
    return f"{series}\0{era}"


def find_change(track: Track) -> Change | None:
    if track.head.era >= MOST_ERAS or track.head.ended or track.head.phase_ms is None:
        return None
    return _faster(track) or _slower(track)


def _faster(track: Track) -> Change | None:
    """Looked for before the log is folded, as that keeps one reading of a step."""
    step_ms, log = track.rules.step_ms, track.logged()
    if len(log) < 2 or (np.diff(log[:, 0]) > _CLEARLY * step_ms).all():
        return None
    seen = ~np.isnan(log[:, LOG_HEAD:].view(np.float64))
    times = np.unique(log[seen[:, seen.sum(axis=0).argmax()], 0])
    steps = snap(times - (track.head.phase_ms or 0), step_ms)[0]
    if len(track.rows):
        times, steps = (each[steps >= track.rows.step[-1]] for each in (times, steps))
    short = np.diff(times) < _CLEARLY * step_ms
    for shared in np.flatnonzero(np.diff(steps) == 0)[:_FASTER_AFTER].tolist():
        first = shared - int(np.argmin(np.r_[short[:shared][::-1], False]))
        sample, ahead = times[first : first + 2 * _FASTER_AFTER + 1], short[first:][:_FASTER_AFTER]
        if ahead.mean() < 0.5:
            continue
        if len(sample) <= _FASTER_AFTER:
            return Change(int(sample[0]), 0)
        new_ms = usual_step(np.diff(sample))
        if new_ms < _CLEARLY * step_ms and is_regular(sample, new_ms):
            return Change(int(sample[0]) - new_ms // 2, new_ms)
    return None


def _slower(track: Track) -> Change | None:
    step_ms, rows = track.rules.step_ms, track.rows[-_SLOWER_AFTER - 1 :]
    if len(rows) <= _SLOWER_AFTER or (rows.step[-1] - rows.step[0]) * _CLEARLY <= _SLOWER_AFTER:
        return None
    times = rows.step * step_ms + rows.offset_ms + (track.head.phase_ms or 0)
    if len(log := track.logged()):
        times = np.union1d(times, log[:, 0])[: 2 * _SLOWER_AFTER]
    new_ms = usual_step(np.diff(times))
    if new_ms * _CLEARLY <= step_ms or not is_regular(times, new_ms, 0.7):
        return None
    return Change(int(rows.step[-1]) * step_ms + (track.head.phase_ms or 0) + step_ms // 2, new_ms)
