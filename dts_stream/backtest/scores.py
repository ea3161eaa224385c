"""A trial in figures, and the verdict that they support."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dts_stream.backtest.trial import Trial
from dts_stream.formats.files.cells import quoted
from dts_stream.model.folder import Channel
from dts_stream.model.kinds import nearest_turn

SCHEMA = 1
METHODS = {"model": "dts-stream", "linear": "linear", "last": "last value", "seasonal": "seasonal"}
# Ratios of errors between these two are a draw.
WIN, LOSS = 0.95, 1.05
_GAP_EDGES = (0, 1, 3, 6, 12, 24, np.inf)
_GAP_NAMES = ("1", "2-3", "4-6", "7-12", "13-24", "25+")


@dataclass(frozen=True)
class Scores:
    """Each table of errors has the count of `values`, each method's mean absolute error, the
    `ratio` of the model's to linear's, and the share of values that the interval `covered`.

    Errors are in each channel's units in `by_channel`, and elsewhere in its standard deviations.
    In a forecast, linear is the last value.
    """

    overall: pd.Series
    by_pattern: pd.DataFrame
    by_channel: pd.DataFrame
    by_gap: pd.DataFrame
    by_channel_and_gap: pd.DataFrame
    by_horizon: pd.DataFrame
    long_gaps: pd.DataFrame  # by pattern. They have no part in the verdict.
    suspects: pd.DataFrame  # as in `Trial`

    @classmethod
    def of(cls, trial: Trial, channels: Sequence[Channel]) -> "Scores":
        spread = trial.fills.groupby("channel")["truth"].std().reindex(range(len(channels)))
        # A channel that stood still in the test is measured against its spread in training.
        trained = np.array([channel.scale for channel in channels])
        scale = np.fmax(spread.to_numpy(), trained / 10)
        raw, fills = (_errors(trial.fills, channels, s) for s in (np.ones(len(scale)), scale))
        fills["gap"] = pd.cut(fills["gap"], _GAP_EDGES, labels=_GAP_NAMES)
        return cls(
            _summary(fills.assign(all=0), "all").iloc[0],
            _summary(fills, "pattern"),
            _summary(raw, "channel"),
            _summary(fills, "gap"),
            _summary(fills, "channel", "gap"),
            _summary(_errors(trial.forecasts, channels, scale), "ahead"),
            _summary(_errors(trial.long_fills, channels, scale), "pattern"),
            trial.suspects,
        )

    @property
    def rival(self) -> str:
        """The simple method that did best."""
        return str(self.overall[["linear", "last", "seasonal"]].idxmin())

    @property
    def ratio(self) -> float:
        """The model's error over the rival's."""
        return float(_ratio(self.overall["model"], self.overall[self.rival]))

    @property
    def headline(self) -> str:
        rival = {"linear": "linear interpolation", "last": "the last value"}.get(
            self.rival, "the seasonal value"
        )
        if self.ratio < WIN:
            return f"dts-stream's error is {1 - self.ratio:.0%} lower than that of {rival}"
        if self.ratio <= LOSS:
            return f"dts-stream is no more accurate here than {rival}"
        return f"dts-stream is less accurate here than {rival}"

    @property
    def findings(self) -> list[str]:
        ratios, cover = self.by_channel["ratio"], self.overall["covered"]
        wins, losses = (ratios < WIN).sum(), list(ratios.index[ratios > LOSS])
        lost = f"loses on {quoted(losses)}" if losses else "loses on none"
        trust = "too narrow" if cover < 0.85 else "cautious" if cover > 0.95 else "about right"
        found = [
            f"Against linear interpolation it wins on {wins} of {len(ratios)} channels and {lost}.",
            f"Its 90% intervals held {cover:.0%} of the hidden values, which is {trust}.",
        ]
        if len(self.by_horizon):
            ahead = _ratio(*self.by_horizon[["model", "last"]].mean())
            found.append(
                f"Forecasting up to {self.by_horizon.index.max()} steps, its error is "
                f"{ahead:.2f} times that of repeating the last value."
            )
        if len(long := self.long_gaps):
            ours, line, cover = np.average(long[["model", "linear", "covered"]], 0, long["values"])
            found.append(
                f"On long gaps, with max_gap raised, its error is {_ratio(ours, line):.2f} times "
                f"that of linear interpolation, and its intervals held {cover:.0%}."
            )
        values, suspect = self.suspects.sum()
        where = quoted(list(self.suspects.index[self.suspects["suspect"] > 0]))
        found.append(
            f"{suspect:,} of {values:,} measurements are suspect, in {where}, and were not tested."
            if suspect
            else "No measurement is suspect."
        )
        return found

    def as_json(self) -> dict[str, Any]:
        tables = {
            name: table.reset_index().to_dict("records")
            for name, table in vars(self).items()
            if isinstance(table, pd.DataFrame)
        }
        overall = self.overall.to_dict() | {"values": int(self.overall["values"])}
        return {"schema": SCHEMA, "verdict": self.headline, "overall": overall, **tables}

    def as_text(self) -> str:
        labels = METHODS | {"ratio": "vs linear", "covered": "in 90% band"}
        formats = dict.fromkeys(METHODS.values(), "{:.4g}".format)
        formats |= {"vs linear": "{:.2f}".format, "in 90% band": "{:.0%}".format}
        tables = {
            "By kind of gap (mean absolute error, in standard deviations)": self.by_pattern,
            "By channel (mean absolute error, in the channel's units)": self.by_channel,
            "Long gaps, with max_gap raised (in standard deviations)": self.long_gaps,
        }
        blocks = [
            f"{title}\n"
            + table.rename(columns=labels, index=lambda name: repr(name)[1:-1])
            .rename_axis(None)
            .to_string(formatters=formats)
            for title, table in tables.items()
            if len(table)
        ]
        return "\n\n".join([*blocks, "\n".join([f"{self.headline}.", *self.findings])])


def _errors(tested: pd.DataFrame, channels: Sequence[Channel], scale: np.ndarray) -> pd.DataFrame:
    at = tested["channel"].to_numpy()
    errors, turn = tested.copy(), np.array([channel.turn for channel in channels])[at]
    truth = {method: nearest_turn(tested["truth"], tested[method], turn) for method in METHODS}
    for method in METHODS:
        errors[method] = (tested[method] - truth[method]).abs() / scale[at]
    errors["covered"] = truth["model"].between(tested["lo"], tested["hi"])
    errors["channel"] = pd.Categorical.from_codes(at, [channel.name for channel in channels])
    return errors


def _summary(errors: pd.DataFrame, *by: str) -> pd.DataFrame:
    groups = errors.groupby(list(by), observed=True, sort=by != ("pattern",))
    table = groups[list(METHODS)].mean()
    table.insert(0, "values", groups.size())
    table["ratio"] = _ratio(table["model"], table["linear"])
    table["covered"] = groups["covered"].mean()
    return table


def _ratio(ours: Any, theirs: Any) -> Any:
    """Two errors of nothing are a draw."""
    return (ours + 1e-12) / (theirs + 1e-12)
