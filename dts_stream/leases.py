"""A value that a service lends for a time, such as a token or the current version of a secret."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from dts_stream.errors import DtsError

log = logging.getLogger(__name__)

T = TypeVar("T")

# A Kafka client waits for these requests on the thread that sends its heartbeats.
TIMEOUT_S = 5.0
# After a failure: soon enough to mend an outage, and seldom enough not to add to it.
_RETRY_S = 1.0, 30.0


class Lease(Generic[T]):
    """Renews at half the lifetime, or after `most_s`. While that fails, the old value serves.

    `fetch` gives the value and its lifetime in seconds, or raises `DtsError`.
    """

    _value: T

    def __init__(
        self,
        fetch: Callable[[], tuple[T, float]],
        most_s: float = math.inf,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._fetch, self._most_s, self._clock = fetch, most_s, clock
        self._renew_at = self._ends_at = -math.inf
        self._fault, self._lock = "", threading.Lock()

    @property
    def was_granted(self) -> bool:
        return self._ends_at > -math.inf

    def get(self) -> T:
        with self._lock:
            if (now := self._clock()) >= self._renew_at:
                self._renew(now)
            if self._fault and now >= self._ends_at:
                raise DtsError(self._fault)
            return self._value

    def _renew(self, now: float) -> None:
        try:
            self._value, lifetime_s = self._fetch()
        except DtsError as error:
            self._fault, left_s = str(error), self._ends_at - now
            self._renew_at = self._clock() + min(max(left_s / 2, _RETRY_S[0]), _RETRY_S[1])
            if left_s > 0:
                log.warning("%s; going on with the last one", error)
        else:
            self._fault, self._ends_at = "", now + lifetime_s
            self._renew_at = now + min(lifetime_s / 2, self._most_s)
