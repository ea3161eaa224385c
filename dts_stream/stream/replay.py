"""Send a table's readings to a topic in the default input format, as devices would have."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from dts_stream.backtest.patterns import mixed
from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.formats.encode import Message
from dts_stream.formats.times import format_time
from dts_stream.stream import clients
from dts_stream.stream.publisher import Publisher

if TYPE_CHECKING:
    from dts_stream.formats.files.dataset import Dataset

_CHUNK = 5000
_HISTORY_STEPS = 256  # before a live replay's present: more than a model looks back


class Plan(NamedTuple):
    gaps: float = 0.0  # the share of values to hide
    copies: int = 1  # of each series, each with gaps of its own
    rate: float = math.inf  # messages a second
    speed: float = math.inf  # as a multiple of real time
    seed: int = 0
    live_step_ms: int = 0  # if given, the steps are this far apart, and go out at their own times


def replay(data: "Dataset", plan: Plan, config: Config, progress: Callable[[float], None]) -> int:
    """Returns the number of messages sent."""
    if clash := {"series", "time"} & set(data.channels):
        raise DtsError(f"a channel named {min(clash)!r} does not fit the message format; rename it")
    topic, total, sent = config.input.topic, len(data.grid.step) * plan.copies, 0
    clients.check_topics(config.kafka, write=[topic])
    with clients.explained(config.kafka), closing(Publisher(config.kafka)) as publisher:
        began = 0.0
        for done, (after_s, message) in enumerate(timed_messages(data, plan), 1):
            began = began or time.monotonic()  # once the gaps have been drawn
            if message:
                if (wait_s := began + max(after_s, sent / plan.rate) - time.monotonic()) > 0.001:
                    time.sleep(wait_s)
                    progress(done / total)
                publisher.send(topic, [message])
                sent += 1
            if not done % _CHUNK:
                publisher.wait()
                progress(done / total)
        publisher.wait()
    return sent


def timed_messages(data: "Dataset", plan: Plan) -> Iterator[tuple[float, Message | None]]:
    """In order of time, with the seconds after the start. A row that is all gaps sends nothing."""
    grid, rng = data.grid, np.random.default_rng(plan.seed)
    hidden = [mixed(rng, grid.values.shape, plan.gaps) for _ in range(plan.copies)]
    suffixes = [f"-{copy + 1}" for copy in range(plan.copies)] if plan.copies > 1 else [""]
    times = data.times(grid.series, grid.step).as_unit("ms").asi8
    first_ms, speed = int(times.min()), plan.speed
    if plan.live_step_ms:
        first_ms, speed = time.time_ns() // 10**6, 1
        steps = grid.step - grid.step.min()
        history = min(_HISTORY_STEPS, int(steps.max()) // 2)
        times = (first_ms // plan.live_step_ms - history + steps) * plan.live_step_ms
    for row in np.argsort(times, kind="stable"):
        time_ms = int(times[row])
        for suffix, mask in zip(suffixes, hidden, strict=True):
            values, message = np.where(mask[row], np.nan, grid.values[row]).tolist(), None
            if not all(map(math.isnan, values)):
                series = grid.keys[grid.series[row]] + suffix
                body = {"series": series, "time": format_time(time_ms)}
                body.update(zip(data.channels, values, strict=True))
                message = Message(series.encode(), msgspec.json.encode(body))
            yield (time_ms - first_ms) / 1000 / speed, message
