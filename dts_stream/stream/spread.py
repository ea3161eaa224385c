"""Series that arrive on several partitions: ordered on one worker, refused across two."""

import time
from collections.abc import Container, Iterable, Sequence

import numpy as np

from dts_stream.errors import DtsError
from dts_stream.formats.decode import Record
from dts_stream.stream.ledger import Ledger
from dts_stream.windows.readings import Readings

CONTEST_S = 60.0


def in_sent_order(readings: Readings, records: Sequence[Record]) -> Readings:
    """Sort each spread series by Kafka time and then its own. With none, returns `readings`."""
    if not len(readings) or not np.ptp(readings.partition):
        return readings
    pairs = list(zip(readings.series, readings.partition.tolist(), strict=True))
    home = dict(pairs)
    if not (spread := {series for series, partition in pairs if home[series] != partition}):
        return readings
    rows = np.flatnonzero([series in spread for series in readings.series])
    sent_ms = [records[index].timestamp or 0 for index in readings.record[rows].tolist()]
    order = np.arange(len(readings))
    order[rows] = rows[np.lexsort((readings.time_ms[rows], np.array(sent_ms)))]
    return readings.take(order)


class Claims:
    """Workers that share a topic tell each other their series, since neither sees the whole."""

    def __init__(self, ledger: Ledger, owned: set[int], shared: bool) -> None:
        self._ledger, self._owned, self._shared = ledger, owned, shared
        self._held: dict[str, int] = {}
        self._new: dict[str, int] = {}
        self._settled_at = 0.0

    def note(self, readings: Readings, live: Container[str]) -> None:
        if self._shared:
            seen = dict(zip(readings.series, readings.partition.tolist(), strict=True))
            new = {name: seen[name] for name in seen if name not in self._held and name in live}
            self._held |= new
            self._new |= new

    def forget(self, series: Iterable[str]) -> None:
        for name in series:
            self._held.pop(name, None)

    def settle(self) -> bool:
        """Whether no other worker holds one of our series. Of two that do, one must leave."""
        if not self._shared:
            return True
        self._ledger.claim(self._new.items())
        self._new, contested = {}, {}
        for series, partition in self._ledger.claims():
            if partition not in self._owned and series in self._held:
                if (ours := self._held[series]) > partition:
                    raise DtsError(
                        f"the series {series[:80]!r} arrives on partitions {partition} and {ours}, "
                        "which two workers hold; key the messages by series, or run one worker"
                    )
                contested[series] = ours
        # The other may have read our first claim before it had the series.
        self._ledger.claim(contested.items())
        if contested:
            # A commit before the other has left would make its part of the series late.
            self._settled_at = time.monotonic() + CONTEST_S
        return time.monotonic() >= self._settled_at
