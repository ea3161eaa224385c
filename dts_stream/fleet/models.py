"""The model that serves each kind of device, and how a new version takes over.

One thread looks at the given folders, and another learns. They only leave files: the stream's
threads load them, between two batches, so nothing but those touches the device.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from kafka.errors import KafkaError

from dts_stream.config import Config
from dts_stream.errors import DtsError, reason_for
from dts_stream.fleet.catalogue import discovers, kind_of, model_paths
from dts_stream.fleet.learner import Learner
from dts_stream.fleet.registry import Files, Registry
from dts_stream.model import folder
from dts_stream.model.imputer import Imputer
from dts_stream.monitoring import metrics
from dts_stream.monitoring.audit import Auditor
from dts_stream.windows.readings import DeviceKind, Ready

if TYPE_CHECKING:
    from dts_stream.filling import MaxGap

log = logging.getLogger(__name__)

TURN_S = 0.25
LOOK_S = 10.0  # between two looks at the given folders, and at what other workers have learned
REPORT_S = 60.0
MOST_RESIDENT = 512  # models of discovered kinds
_THREAD = "dts-learner"


@dataclass
class _Slot:
    model: Imputer
    files: Files | None  # what was last offered, whether or not it was taken


class Models:
    """`group` has the Kafka settings by which workers share what they learn.

    Without `learns`, what the group has learned is served and never replaced.
    """

    def __init__(
        self,
        config: Config,
        given: Sequence[str],
        read: folder.Reader | None = None,
        group: Config | None = None,
        learns: bool = True,
    ) -> None:
        self._config, self._read, self._device = config, read, config.model.device
        self._offered = {path: Files.read(path, read) for path in model_paths(given, config)}
        self._given = {p: _Slot(f.load(p, self._device), f) for p, f in self._offered.items()}
        self._found: dict[DeviceKind, _Slot] = {}
        for path, slot in self._given.items():
            _announce(kind_of(path, slot.model.info), slot.model)
        finds = discovers(config, bool(given))
        self._base = Imputer.load(device=self._device) if finds else None
        self._learner = Learner() if finds and config.fleet.learn and learns else None
        self._registry, self._auditor = _connect(group), Auditor(config.metrics.audit_share)
        self._lock, self._closed = threading.Lock(), threading.Event()
        # Apart, so that neither a long fit nor an absent broker holds up a new version.
        self._threads = [
            threading.Thread(target=self._watch, name="dts-watcher", daemon=True),
            threading.Thread(target=self._tend, name=_THREAD, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def serving(self, kind: DeviceKind) -> Imputer:
        files: Files | None
        with self._lock:
            if kind.model:
                slot, files = self._given[kind.model], self._offered[kind.model]
            else:
                slot = self._found.pop(kind) if kind in self._found else self._on_base(kind)
                self._found[kind] = slot  # last, as the newest used
                files = self._registry.models.get(kind.id) if self._config.fleet.learn else None
            if files is not slot.files and files:
                self._swap(kind, slot, files)
            return slot.model

    def note(self, ready: Ready, model: Imputer, max_gaps: "MaxGap") -> None:
        """Keep some of these windows to audit, and some to learn from."""
        kind_id = ready.kind.id
        self._auditor.choose(kind_id, model, ready.spans, max_gaps)
        if self._learner and not ready.kind.model:
            self._learner.note(ready, kind_id, self._auditor.recent_error(kind_id, model))

    def audit(self) -> None:
        self._auditor.audit()

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() not in self._threads:  # which the collector may run on
            for thread in self._threads:
                thread.join()

    def _on_base(self, kind: DeviceKind) -> _Slot:
        if len(self._found) >= MOST_RESIDENT:
            del self._found[next(iter(self._found))]
        model = _bound(self._base or Imputer.load(device=self._device), kind)
        _announce(kind, model)
        return _Slot(model, None)

    def _swap(self, kind: DeviceKind, slot: _Slot, files: Files) -> None:
        slot.files, name = files, kind.model or f"the kind {kind.id}"
        try:
            model = files.load(name, self._device)
            new, old = model.info, slot.model.info
            if (new.step_ms, new.channels, new.context) != (old.step_ms, old.channels, old.context):
                raise DtsError("it has another step, other channels or another context")
        except Exception as error:
            metrics.swap("refused")
            log.error(
                "the new model of %s is refused, and %s goes on: %s",
                name,
                slot.model.info.id,
                _why(error),
            )
            return
        if new.id != old.id:
            log.info("%s is served by the model %s", name, new.id)
            self._auditor.retire(kind.id, slot.model)
            slot.model = model
            metrics.swap("served")
            _announce(kind, model)

    def _on_cpu(self, kind: DeviceKind) -> Imputer:
        """Where the stored model is damaged, the first winner replaces it."""
        if files := self._registry.models.get(kind.id):
            with suppress(DtsError):
                return files.load(kind.id, "cpu")
        return _bound(Imputer.load(device="cpu"), kind)

    def _tend(self) -> None:
        torch.set_num_threads(1)
        look_at = report_at = time.monotonic() + LOOK_S
        while not self._closed.wait(TURN_S):
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + REPORT_S
                _attempt(self._report)
            if time.monotonic() >= look_at:
                look_at = time.monotonic() + LOOK_S
                _attempt(self._registry.refresh)
            _attempt(self._learn)
        _attempt(self._report)
        _attempt(self._registry.close)

    def _report(self) -> None:
        self._registry.publish({}, self._auditor.news())

    def _learn(self) -> None:
        if self._learner:
            self._registry.publish(self._learner.learn(self._on_cpu), {})

    def _watch(self) -> None:
        seen: dict[str, Files] = {}
        while self._offered and not self._closed.wait(LOOK_S):
            for path, offered in self._offered.items():
                try:
                    files = Files.read(path, self._read)
                except Exception as error:
                    # Refused once, unless it is readable again by the next look.
                    files = Files(b"", b"", _why(error))
                # Seen twice, so that a folder is not judged while it is being copied.
                if files != offered and files == seen.get(path):
                    self._offered[path] = files
                seen[path] = files


def _attempt(chore: Callable[[], None]) -> None:
    """Whatever goes wrong, the thread goes on."""
    try:
        chore()
    except (DtsError, KafkaError) as error:
        log.warning("models are not shared for now: %s", _why(error))
    except Exception:
        log.exception("learning has failed, and will be tried again")


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, DtsError) else reason_for(error)


def _connect(group: Config | None) -> Registry:
    try:
        registry = Registry.create(group) if group else Registry()
        registry.refresh()
    except (DtsError, KafkaError) as error:
        log.warning("what this worker learns is not shared, and ends with it: %s", error)
        return Registry()
    return registry


def _bound(base: Imputer, kind: DeviceKind) -> Imputer:
    step_ms, channels = kind.schema
    return base.bound(channels, step_ms, dict(zip(channels, kind.kinds, strict=False)))


def _announce(kind: DeviceKind, model: Imputer) -> None:
    metrics.model(kind.id, model.info.id, model.device, model.info.channels)


# A candidate that is weak loses its contest, which is all that need be said of it.
for _name in "dts_stream.model.training.train", "dts_stream.filling":
    logging.getLogger(_name).addFilter(lambda record: record.threadName != _THREAD)
