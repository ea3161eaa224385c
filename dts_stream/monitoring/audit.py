"""The live self-audit: hide measured values in a few windows, fill them, and score the fills."""

import math
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dts_stream.filling import Flag, MaxGap, fill_spans
from dts_stream.model.folder import Channel
from dts_stream.model.kinds import held, nearest_turn
from dts_stream.model.view import View
from dts_stream.monitoring import metrics
from dts_stream.windows.batch import Spans
from dts_stream.windows.gaps import straight_line

if TYPE_CHECKING:
    from dts_stream.model.imputer import Imputer

GAP_STEPS = (1, 2, 4, 8, 16)
BATCH_WINDOWS = 32
BATCH_WAIT_S = 10.0
_KEPT = 1 - 1 / 128  # of the recent error's sums, at each window
_TELLING, _SETTLED = 8, 96  # windows before the recent error is reported, and can show a drift
_MOST_ACCOUNTS = 1024


class Scores(NamedTuple):
    """Each is (span, channel). Errors are sums, in units of each span's spread."""

    hidden: np.ndarray
    covered: np.ndarray
    error: np.ndarray
    linear: np.ndarray


@dataclass
class _Account:
    """A model call costs about as much for one window as for many, so the chosen ones gather."""

    windows: list[tuple[int, np.ndarray, int]] = field(default_factory=list)
    deadline: float = -math.inf
    scored: int = 0  # windows
    error: float = 0.0
    linear: float = 0.0
    news: bool = False


class Auditor:
    """Keeps an account for each kind of device and model of it."""

    def __init__(self, share: float) -> None:
        self._share, self._lock = share, threading.Lock()
        self._accounts: dict[tuple[str, str], _Account] = {}  # the newest used last
        self._due: list[Callable[[], None]] = []

    def choose(self, kind: str, model: "Imputer", spans: Spans, max_gap: MaxGap) -> None:
        """Copy a share of the windows for `audit`. A window's own content decides if it is one.

        A small fleet would take weeks to give a verdict that way, so a batch that has not filled
        in `BATCH_WAIT_S` is topped up with other windows.
        """
        if not self._share or not len(spans):
            return
        starts, own, now = spans.start.tolist(), spans.values[:, spans.layout.own], time.monotonic()
        digests = [zlib.crc32(own[row].tobytes(), at % 2**32) for row, at in enumerate(starts)]
        count = sum(digest < self._share * 2**32 for digest in digests)
        with self._lock:
            key = kind, model.info.id
            account = self._accounts[key] = self._accounts.pop(key, _Account())
            if len(self._accounts) > _MOST_ACCOUNTS:
                del self._accounts[next(iter(self._accounts))]
            if overdue := now >= account.deadline:
                count = max(count, BATCH_WINDOWS - len(account.windows))
            for row in np.argsort(digests)[:count]:
                account.windows.append((starts[row], spans.values[row].copy(), digests[row]))
            if not overdue and len(account.windows) < BATCH_WINDOWS:
                return
            firsts, copies, seeds = zip(*account.windows, strict=True)
            account.windows, account.deadline = [], now + BATCH_WAIT_S
            chosen = Spans(spans.layout, np.array(firsts), np.stack(copies))
            self._due.append(partial(self._book, kind, account, model, chosen, seeds, max_gap))

    def audit(self) -> None:
        """Score the batches that are full. It is a call of its own, so that output can go first."""
        with self._lock:
            due, self._due = self._due, []
        for book in due:
            book()

    def _book(
        self,
        kind: str,
        account: _Account,
        model: "Imputer",
        spans: Spans,
        seeds: Iterable[int],
        max_gap: MaxGap,
    ) -> None:
        with metrics.stage("audit"):
            scores = score(model, spans, seeds, max_gap)
        totals = (each.sum(axis=0).tolist() for each in scores)
        for channel, *sums in zip(model.info.channels, *totals, strict=True):
            metrics.audited(kind, channel, *sums)
        kept = _KEPT ** len(spans)
        account.error = kept * account.error + scores.error.sum()
        account.linear = kept * account.linear + scores.linear.sum()
        account.scored += len(spans)
        account.news = account.scored >= _TELLING

    def retire(self, kind: str, model: "Imputer") -> None:
        with self._lock:
            self._accounts.pop((kind, model.info.id), None)

    def recent_error(self, kind: str, model: "Imputer") -> float:
        """As a share of a straight line's. NaN until there is enough of it."""
        account = self._accounts.get((kind, model.info.id))
        sure = account and account.scored >= _SETTLED and account.linear
        return account.error / account.linear if account and sure else math.nan

    def news(self) -> dict[str, float]:
        """The recent errors that have changed since the last call."""
        with self._lock:
            accounts = self._accounts.items()
            changed = {kind: each for (kind, _), each in accounts if each.news and each.linear}
            for _, account in accounts:
                account.news = False
        return {kind: float(each.error / each.linear) for kind, each in changed.items()}


def score(model: "Imputer", spans: Spans, seeds: Iterable[int], max_gap: MaxGap) -> Scores:
    """Hide a gap in each window, drawn by its seed."""
    own, truth = spans.layout.own, spans.values[:, spans.layout.own]
    hidden = np.stack([_gap(seed, *truth.shape[1:]) for seed in seeds]) & ~np.isnan(truth)
    # Neither a suspect nor a held value says how well a gap is filled.
    hidden &= ~View.of(spans.values, slice(0, spans.layout.due), model.info.columns, None).suspect(
        own
    )
    hidden[..., held(model.info.columns)] = False
    values = spans.values.copy()
    values[:, own][hidden] = np.nan
    filled = fill_spans(model, Spans(spans.layout, spans.start, values), max_gap)
    line, scored = straight_line(values)[:, own], hidden & (filled.flags == Flag.IMPUTED)
    return compare(
        filled.estimate.bands,
        line,
        np.where(scored, truth, np.nan),
        spans.values,
        model.info.columns,
    )


def compare(
    bands: np.ndarray,
    simple: np.ndarray,
    truth: np.ndarray,
    spans: np.ndarray,
    columns: Sequence[Channel],
) -> Scores:
    """Score estimates, and the `simple` ones that they are to beat, wherever there is a truth."""
    value, lo, hi = bands
    with np.errstate(all="ignore"):
        # Dividing by each span's spread lets channels and series of any scale add up.
        spread = np.ma.masked_invalid(spans).std(axis=1, keepdims=True).filled(0)
        moves = np.fmax.reduce(spans, axis=1) > np.fmin.reduce(spans, axis=1)
        guesses = np.stack(np.broadcast_arrays(value, simple))
        truths = nearest_turn(truth, guesses, np.array([column.turn for column in columns]))
        ours, theirs = np.abs(guesses - truths) / spread
        scored = moves[:, None] & np.isfinite(ours + theirs + lo)
    inside = (lo <= truths[0]) & (truths[0] <= hi)
    return Scores(*(np.where(scored, cells, 0).sum(axis=1) for cells in (1, inside, ours, theirs)))


def _gap(seed: int, window: int, channels: int) -> np.ndarray:
    """(window, channel), True in one run of steps: of every channel, or of about a third."""
    rng = np.random.default_rng(seed)
    length = min(rng.choice(GAP_STEPS), window)
    first = rng.integers(window - length + 1)
    count = rng.choice([channels, -(-channels // 3)])
    gap = np.zeros((window, channels), bool)
    gap[first : first + length, rng.permutation(channels)[:count]] = True
    return gap
