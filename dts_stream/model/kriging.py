"""One channel across one long gap: a regression on the others and the clock, and what is left of it
kriged from the gap's ends. Needs no torch.

The constants were chosen on the pretraining tables with gaps of 60 to 700 steps, and checked on
the benchmark files.
"""

from typing import NamedTuple

import numpy as np

from dts_stream.model import variograms
from dts_stream.model.variograms import BRIDGED, DAY_MS, LAGS, WAVES, WEEK_MS, Variograms
from dts_stream.windows.gaps import gap_lengths

_HISTORY_PAIRS = 2000  # the most that a history counts for, beside the changes around the gap
_FEWEST_LAGS = 3  # a lag is measured if the data is so many times as long
_HELPS_IN_GAP, _HELPS_AROUND = 0.8, 0.6  # the shares of steps at which a helper must be known
_FEWEST_DAYS, _FEWEST_WEEKS = 1.5, 3
# Ridges, in imagined independent changes, or days, that show no effect.
_TIE_RIDGE, _DAILY_RIDGE, _WEEKLY_RIDGE, _RECENT_RIDGE = 3.0, 2.0, 140.0, 4.0
_FEW_DAYS = 15  # over fewer, a daily profile is much the weather of those days
_SURGE, _SURGE_RIDGE = 3, 10.0  # on a helper that varies so many times more in the gap than before
_UNEXPLAINED = 0.01  # a tie is never taken for exact
_CHECKED_PARTS = 0.1, 0.3  # of the gap's length: the lags at which the regression is checked
_EVEN_CHECKS = 6  # with so many independent checks, they and the regression count alike
_TIME_SCALES = np.r_[0.1, 3.0 * LAGS]  # steps, of the exponentials that a variogram is a sum of
_LAG_ERROR = 0.05  # the least relative variance of a measured variogram
_DRIFT = 0.25  # of the variogram at the gap's length: a random walk, since levels do not stay
_ANCHORS = 64  # on each side, ever further apart
_DEVIATIONS = 1.08  # hold 90%: most errors are small, and the variance has been added to
_USUAL_TAILS, _TAIL_RANGE = 0.7, (0.4, 0.85)  # a residual's mean change over its root mean square
_TAIL_POWER, _FEWEST_CHANGES = 0.7, 8  # how far that ratio is believed, and from how many
_RESTING_ENDS = 8  # readings on each side of a gap, that show whether a channel is at rest
_AT_REST, _PUSHED = 0.4, 0.65  # in reaches: the most that they differ by, and the least departure
_ROWS_AT_ONCE = 8192
_DAILY = np.tile(WAVES % 7 == 0, 2)


class Kriged(NamedTuple):
    """Each is (step,), over the gap."""

    value: np.ndarray
    reach: np.ndarray  # half of the 90% interval
    season: np.ndarray  # the daily and weekly part of the value


class Stretch(NamedTuple):
    """The steps around a gap in one channel, which has a measurement just before it."""

    values: np.ndarray  # (step, channel), NaN for gaps
    first: int  # the step of the first row
    step_ms: int
    channel: int
    gap: slice
    length: int  # of the gap, or as long as it is expected to last if its end is unknown


def krige(stretch: Stretch, history: Variograms, helpful: np.ndarray) -> Kriged:
    """`helpful` marks the channels that may be regressed on. Where they fail too, none is."""
    values, gap = stretch.values, stretch.gap
    table = variograms.features(values, stretch.first + np.arange(len(values)), stretch.step_ms)
    gaps = gap_lengths(values[None])[0]
    known = (gaps <= max(stretch.length // 4, BRIDGED)) & helpful
    known[:, stretch.channel] = False
    alive = known[gap][known[gap].any(axis=1)]
    helpers = alive.sum(axis=0) > _HELPS_IN_GAP * len(alive)
    helpers &= known[gaps[:, stretch.channel] == 0].mean(axis=0) > _HELPS_AROUND
    helpers &= known[gap.start - 1]
    helped = known[:, helpers].all(axis=1)
    result = _solve(stretch, table, gaps, history, helpers, helped)
    if not helped[gap].all():
        alone = _solve(stretch, table, gaps, history, np.zeros_like(helpers), np.ones_like(helped))
        result = np.where(helped[gap], result, alone)
    return Kriged(*result)


def _solve(
    stretch: Stretch,
    table: np.ndarray,
    gaps: np.ndarray,
    history: Variograms,
    helpers: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """The fields of `Kriged`, at those `rows` where these helpers are known."""
    channel, gap, used = stretch.channel, stretch.gap, helpers.copy()
    used[channel] = True
    local = variograms.measure(table, gaps, used)
    products, pairs = _pooled(local, history, used)
    own = products[:, channel, channel]
    measured = (pairs > _FEWEST_LAGS * LAGS) & (own > 0)
    anchors = np.flatnonzero((gaps[:, channel] == 0) & rows)
    if not measured.any():
        return _walk(table[:, channel], anchors, gap)
    # The ties that matter are those over about a half of the gap and less.
    weight = measured * (stretch.length / 2 >= LAGS) * np.sqrt(LAGS)
    weight = weight / weight.sum() if weight.any() else measured / measured.sum()
    evidence = 1 / np.sum(weight * LAGS / pairs.clip(1))  # in independent changes
    weight = weight / np.where(measured, own, 1)

    inside = table[gap][rows[gap], : len(used)]
    lags = zip(LAGS, weight, strict=True)
    surge = sum(w * np.square(inside[n:] - inside[:-n]).mean(0) for n, w in lags if n < len(inside))
    days = pairs.max() * stretch.step_ms / DAY_MS
    waves = _resolved(days, stretch.step_ms)
    gram = np.tensordot(weight, products, 1)
    mix, fitted = _regress(gram, channel, np.r_[helpers, waves], evidence, days, surge)
    # A fit to few independent changes flatters itself.
    flattery = 1 + np.minimum(fitted * np.minimum(LAGS, stretch.length) / pairs.clip(1), 3)
    variogram = ((products @ mix @ mix).clip(0) / 2 + 1e-6 * own) * flattery

    recent_days = local.pairs.max() * stretch.step_ms / DAY_MS
    if recent_days > 1:  # the daily cycle changes with the season
        gram = np.tensordot(weight, local.products, 1)
        daily = np.r_[np.zeros_like(used), waves & _DAILY] & (gram.diagonal() > 1e-12)
        ridge = np.diag(gram.diagonal()[daily] * _RECENT_RIDGE / recent_days)
        mix[daily] -= np.linalg.solve(gram[daily][:, daily] + ridge, gram[daily] @ mix)

    column, whole = table[:, channel], (gaps[:, channel] <= BRIDGED) & rows
    mix *= _shrinkage(column, column - table @ mix, whole, stretch.length)
    mix[channel] = 1
    residual = table @ mix
    curve = _curve(variogram, pairs, measured, max(len(table), stretch.length + 1))
    widening = _widening(residual, whole, curve, max(stretch.length // 4, 1))
    curve += _DRIFT * curve[stretch.length] * np.arange(len(curve)) / stretch.length
    level, reach = _between(residual, anchors, gap, curve)
    season = -table[gap, len(used) :] @ mix[len(used) :]
    departure, far = level - residual[gap], np.searchsorted(anchors, gap.start)
    ends = column[anchors[max(far - _RESTING_ENDS, 0) : far + _RESTING_ENDS]]
    if np.ptp(ends) <= _AT_REST * reach.max():  # it most likely stays so, unless clearly pushed
        departure *= np.abs(departure) > _PUSHED * reach
    return np.stack([column[gap] + departure, reach * widening, season])


def _walk(column: np.ndarray, anchors: np.ndarray, gap: slice) -> np.ndarray:
    """With too few changes for a variogram: a random walk, as quick as its measurements."""
    pace = np.sum(np.square(np.diff(column[anchors])) / np.diff(anchors)) / max(len(anchors) - 1, 1)
    reach = _between(column, anchors, gap, np.arange(len(column)) * (pace + 1e-300))[1]
    return np.stack([column[gap], reach, np.zeros_like(reach)])


def _pooled(local: Variograms, history: Variograms, used: np.ndarray) -> tuple[np.ndarray, ...]:
    """The products of both, and how many changes they stand for at each lag."""
    near, far = local.pairs[:, used].min(axis=1), history.pairs[:, used].min(axis=1)
    counted = far * _HISTORY_PAIRS / (far + _HISTORY_PAIRS)
    total = (near + counted).clip(1e-9)
    share = (near / total)[:, None, None]
    pairs = total**2 / (near + counted**2 / far.clip(1)).clip(1e-9)
    return share * local.products + (1 - share) * history.products, pairs


def _resolved(days: float, step_ms: int) -> np.ndarray:
    """The waves that so many days at this step can show."""
    enough = np.where(_DAILY, days >= _FEWEST_DAYS, days >= 7 * _FEWEST_WEEKS)
    return enough & np.tile(2 * WAVES * step_ms < WEEK_MS, 2)


def _regress(
    gram: np.ndarray,
    channel: int,
    chosen: np.ndarray,
    evidence: float,
    days: float,
    surge: np.ndarray | float,
) -> tuple[np.ndarray, float]:
    """The mix of features that is the channel's residual, and the number of parameters in effect.

    `gram` is scaled so that the channel's own entry is 1. `surge` is its diagonal within the gap.
    """
    size = gram.diagonal()
    ties = size[: -len(_DAILY)]
    ties = _TIE_RIDGE * ties + _SURGE_RIDGE * (surge - _SURGE * ties).clip(0)
    waves = np.where(_DAILY, _DAILY_RIDGE * np.tile(np.sqrt(WAVES / 7), 2), _WEEKLY_RIDGE)
    waves = size[-len(_DAILY) :] * waves / days * (1 + _FEW_DAYS / days)
    ridge = np.r_[ties / evidence, waves] + 1e-5 * size
    chosen = chosen & (size > 1e-12)
    inputs, target, left = gram[chosen][:, chosen], gram[chosen, channel], 1.0
    for _ in range(3):  # the less is left unexplained, the less shrinkage is needed
        inverse = np.linalg.inv(inputs + np.diag(ridge[chosen] * np.sqrt(left)))
        slopes = inverse @ target
        left = max(1 - 2 * slopes @ target + slopes @ inputs @ slopes, 0) + _UNEXPLAINED
    mix = np.zeros(len(gram))
    mix[chosen], mix[channel] = -slopes, 1
    return mix, float(np.trace(inverse @ inputs))


def _shrinkage(column: np.ndarray, fit: np.ndarray, known: np.ndarray, length: int) -> float:
    """The share of the regression to keep: what best foretells a line's errors around the gap.

    It goes by absolute error, so a channel that mostly rests is spared the others' movement.
    """
    shares, loss, evidence = np.linspace(1, 0, 11), np.zeros(11), 0.0
    for lag in (max(int(length * part), 1) for part in _CHECKED_PARTS):
        middle = np.arange(lag, len(column) - lag)
        middle = middle[known[middle - lag] & known[middle] & known[middle + lag]]
        bend, fitted = (2 * v[middle] - v[middle - lag] - v[middle + lag] for v in (column, fit))
        errors = np.abs(bend - shares[:, None] * fitted).sum(axis=1)
        loss += errors / (errors.max() + 1e-300) * len(middle) / lag
        evidence += len(middle) / lag
    return 1 - (1 - shares[loss.argmin()]) * evidence / (evidence + _EVEN_CHECKS)


def _widening(residual: np.ndarray, known: np.ndarray, curve: np.ndarray, lag: int) -> float:
    """On the interval, from the residual's changes around the gap.

    It is wider if they exceed the `curve`, and narrower if a few large ones make their variance.
    """
    changes = np.abs(residual[lag:] - residual[:-lag])[known[lag:] & known[:-lag]]
    if len(changes) <= _FEWEST_CHANGES or not changes.any():
        return 1.0
    square = np.mean(np.square(changes))
    tails = np.clip(changes.mean() / np.sqrt(square), *_TAIL_RANGE) / _USUAL_TAILS
    return float(tails**_TAIL_POWER * np.sqrt(max(square / 2 / curve[lag], 1)))


def _curve(
    variogram: np.ndarray, pairs: np.ndarray, measured: np.ndarray, length: int
) -> np.ndarray:
    """A valid variogram at each lag below `length`, near these values at the `measured` LAGS."""
    last = LAGS[measured][-1]
    beyond = last < LAGS
    # Past the longest lag measured, it grows halfway between noise and a random walk.
    variogram = np.where(beyond, variogram[measured][-1] * np.sqrt(LAGS / last), variogram)
    error = _LAG_ERROR + np.where(beyond, 1, LAGS / pairs.clip(1))
    used = measured | beyond
    basis = -np.expm1(-LAGS[used, None] / _TIME_SCALES) / variogram[used, None]
    weighted = basis / error[used, None]
    gram, target = weighted.T @ basis, weighted.sum(axis=0)
    sills = 1 / basis.max(axis=0) / len(_TIME_SCALES)
    for _ in range(100):  # non-negative least squares, by multiplicative updates
        sills *= target / (gram @ sills)
    return -np.expm1(-np.arange(length)[:, None] / _TIME_SCALES) @ sills


def _between(
    column: np.ndarray, measured: np.ndarray, gap: slice, curve: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Ordinary kriging of the gap's rows from some `measured` ones: its value and its reach."""
    sides = measured[measured < gap.start][::-1], measured[measured >= gap.stop]
    spread = (np.geomspace(1, max(len(side), 1), _ANCHORS) - 0.5 for side in sides)
    picked = zip(sides, (np.unique(places.astype(int)) for places in spread), strict=True)
    anchors = np.concatenate([side[places[: len(side)]] for side, places in picked])
    unit = curve[-1]

    def against(rows: np.ndarray) -> np.ndarray:
        distances = curve[np.abs(rows[:, None] - anchors)] / unit
        return np.column_stack([distances, np.ones(len(rows))])

    inverse = np.linalg.inv(np.vstack([against(anchors), np.r_[np.ones(len(anchors)), 0]]))
    rows, parts = np.arange(gap.start, gap.stop), []
    for some in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
        weights = (given := against(some)) @ inverse
        parts.append([weights[:, :-1] @ column[anchors], unit * (weights * given).sum(axis=1)])
    value, variance = np.concatenate(parts, axis=1)
    if len(sides[1]):  # ends that lie far apart show that something happened, at an unknown time
        near, far = sides[0][0], sides[1][0]
        along = (rows - near) / (far - near)
        variance += along * (1 - along) * (column[far] - column[near]) ** 2
    return value, _DEVIATIONS * np.sqrt(variance.clip(0))
