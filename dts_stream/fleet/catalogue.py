"""Of which kind of device a series is: a given model's, or one that its own readings show."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dts_stream.config import Config
from dts_stream.config.channels import ChannelConfig
from dts_stream.fleet.labels import is_label
from dts_stream.model.folder import BASE, Reader, read_info
from dts_stream.windows.grid import DAY_MS
from dts_stream.windows.newcomer import Newcomer
from dts_stream.windows.readings import DeviceKind, Schema
from dts_stream.windows.rules import Rules

if TYPE_CHECKING:
    from dts_stream.model.folder import ModelInfo

LONGEST_STEP_MS = 2**32 - 3
LONE_STEP_MS = 60_000  # of a series that never had a second reading
_MOST_VERDICTS = 4096
_GAUGE = ChannelConfig()


def kind_of(path: str, info: "ModelInfo") -> DeviceKind:
    kinds = tuple(ChannelConfig(c.kind, c.min, c.max, c.period) for c in info.columns)
    return DeviceKind(Schema(info.step_ms, info.channels), info.context, kinds, path, fixed=True)


def model_paths(models: Sequence[str], config: Config) -> list[str]:
    """Those that were given, and those that the settings pin."""
    return list(dict.fromkeys([*models, *(pin.model for pin in config.fleet.pin if pin.model)]))


def discovers(config: Config, given: bool) -> bool:
    """Whether any series may be of a kind that no given model has."""
    return not given or any(pin.step or pin.channels for pin in config.fleet.pin)


class Catalogue:
    """`given` are the models that series are matched to. With none, kinds are discovered."""

    def __init__(
        self, config: Config, given: Sequence[DeviceKind], pinned: Sequence[DeviceKind] = ()
    ) -> None:
        self._config, self.given = config, list(given)
        self.models = {kind.model: kind for kind in (*given, *pinned)}
        self._context = read_info(BASE).context
        self.discovers = discovers(config, bool(given))
        # With one model and nothing else, values are decoded straight into its columns.
        sole = len(self.models) == 1 and not self.discovers
        self.columns = given[0].schema.channels if sole else ()
        self.shortest_step_ms = min((kind.schema.step_ms for kind in given), default=DAY_MS // 8)
        self._rules: dict[DeviceKind, Rules] = {}
        self._labels: dict[str, bool] = {}
        self._refusals = 0
        self.in_use: Callable[[], Iterable[DeviceKind]] = tuple

    @classmethod
    def of(cls, config: Config, models: Sequence[str], read: Reader | None = None) -> "Catalogue":
        kinds = {path: kind_of(path, read_info(path, read)) for path in model_paths(models, config)}
        return cls(
            config, [kinds.pop(path) for path in dict.fromkeys(models)], list(kinds.values())
        )

    def fresh(self) -> "Catalogue":
        """For another shard, which counts its own kinds."""
        return Catalogue(self._config, self.given, list(self.models.values()))

    def rules(self, kind: DeviceKind) -> Rules:
        if kind.refusal:
            return Rules.of(self._config, kind)
        if kind not in self._rules:
            self._rules[kind] = Rules.of(self._config, kind)
        return self._rules[kind]

    def at_once(self, series: str, names: list[str]) -> DeviceKind | None:
        pin = self._config.fleet.pin_of(series)
        if pin.model or (pin.step and pin.channels):
            return self.resume(series, Schema(pin.step_ms, pin.channels))
        if pin.step or pin.channels:
            return None
        ranked = sorted(self.given, key=lambda kind: -_shared(names, kind))
        best, second, *_ = [*(_shared(names, kind) for kind in ranked), 0, 0]
        # One channel's name is no proof, as its message may be the first of several.
        sure = best > max(second, 1) and 2 * best > len(ranked[0].schema.channels)
        return ranked[0] if sure else None

    def settle(self, series: str, newcomer: Newcomer) -> tuple[DeviceKind, set[str]]:
        step_ms, pin = newcomer.step_ms(), self._config.fleet.pin_of(series)
        named = {*pin.channels, *self._named(series)}
        unnamed = (name for name in newcomer.counts if name not in named)
        labels = {name for name in unnamed if is_label(name, *newcomer.column(name), step_ms)}
        names = tuple(name for name in newcomer.counts if name not in labels)
        schema = Schema(min(step_ms, LONGEST_STEP_MS) or LONE_STEP_MS, names)
        return self.resume(series, schema), labels

    def resume(self, series: str, schema: Schema) -> DeviceKind:
        pin, limits = self._config.fleet.pin_of(series), self._config.limits
        if pin.model:
            return self.models[pin.model]
        if self.given and not (pin.step or pin.channels):
            return self._match(schema) or self._refused(schema, "no_model")
        channels = pin.channels or tuple(sorted(filter(None, schema.channels)))
        if not 0 < len(channels) <= limits.series_channels:
            return self._refused(schema, "too_many_channels" if channels else "no_channels")
        declared = self._config.channels | pin.kinds
        kind = DeviceKind(
            Schema(pin.step_ms or schema.step_ms, channels),
            self._context,
            tuple(declared.get(name, _GAUGE) for name in channels),
            fixed=bool(pin.channels),
            follows_rate=not pin.step,
        )
        return kind if self._has_room_for(kind) else self._refused(schema, "too_many_kinds")

    def is_label(self, series: str, name: str, time_ms: int, value: float) -> bool:
        # A field that no model takes comes with every message, so its first verdict is kept.
        if (label := self._labels.get(name)) is None:
            label = is_label(name, np.array([time_ms]), np.array([value]))
            if len(self._labels) < _MOST_VERDICTS:
                self._labels[name] = label
        return label and name not in self._named(series)

    def _has_room_for(self, kind: DeviceKind) -> bool:
        most = self._config.limits.kinds
        if kind not in self._rules and len(self._rules) >= most and not self._refusals % most:
            # This visits every series, so while it frees nothing it is seldom done.
            used = set(self.in_use())
            self._rules = {each: rules for each, rules in self._rules.items() if each in used}
        room = kind in self._rules or len(self._rules) < most
        self._refusals += not room
        return room

    def _named(self, series: str) -> set[str]:
        """Fields that are channels whatever they look like."""
        config, models = self._config, self.models.values()
        named = {*config.channels, *config.input.fields, *config.fleet.pin_of(series).kinds}
        return named.union(*(kind.schema.channels for kind in models))

    def _match(self, schema: Schema) -> DeviceKind | None:
        """A model fits if it has most of the series' channels, or the series most of its own."""
        names = list(schema.channels)

        def fits(kind: DeviceKind) -> bool:
            shared, own = _shared(names, kind), len(kind.schema.channels)
            if shared == 1 and own > 1:
                # One name is no proof. A job with one model is for one kind, so there it may do.
                return len(names) == 1 and len(self.models) == 1
            return 2 * shared > min(len(names), own)

        def merit(kind: DeviceKind) -> tuple[int, float, int]:
            off = abs(np.log(kind.schema.step_ms / schema.step_ms))
            return _shared(names, kind), -off, -len(kind.schema.channels)

        return max(filter(fits, self.given), key=merit, default=None)

    def _refused(self, schema: Schema, why: str) -> DeviceKind:
        names = schema.channels[: self._config.limits.series_channels] or ("",)
        return DeviceKind(schema._replace(channels=names), self._context, (), refusal=why)


def _shared(names: list[str], kind: DeviceKind) -> int:
    return len(set(kind.schema.channels).intersection(names))
