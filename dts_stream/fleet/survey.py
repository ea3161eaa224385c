"""What a group has found and learned, from its topics. No group is joined."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.registry import Files, Registry, model_topic
from dts_stream.model.folder import read_info
from dts_stream.state import journal
from dts_stream.stream import clients
from dts_stream.stream.group import Group
from dts_stream.windows.readings import DeviceKind
from dts_stream.windows.windower import Windower


class Found(NamedTuple):
    kind: DeviceKind
    series: int
    model: str
    error: float | None  # audited, as a share of a straight line's
    learned: Files | None


def survey(config: Config, models: Sequence[str]) -> list[Found]:
    """By number of series, as of the group's last commit."""
    catalogue, counts = Catalogue.of(config, models), Counter[DeviceKind]()
    clients.check_topics(config.kafka, [config.input.topic])
    with clients.explained(config.kafka), closing(Group(config)) as group:
        if not (commit := group.latest()):
            raise DtsError(f"the group {config.kafka.group} has no commit on {config.input.topic}")
        for root in group.checkpoint(commit.checkpoint).roots:
            windower = Windower(config, catalogue.fresh(), group.store)
            journal.restore(windower, root.journal, lambda _: True)
            tracks = windower.roster.active.values()
            counts.update(track.rules.kind for track in tracks if not track.head.ended)
        shared = model_topic(config) in group.admin.list_topics()
        with closing(Registry(config if shared else None)) as registry:
            registry.refresh()
    found = []
    for kind, series in counts.most_common():
        learns, model = config.fleet.learn and not kind.model, "pretrained"
        learned = registry.models.get(kind.id) if learns else None
        if kind.model or kind.refusal:
            model = kind.model or f"none ({kind.refusal})"
        elif learned:
            model = f"learned {read_info(kind.id, learned.reader).id}"
        found.append(Found(kind, series, model, registry.errors.get(kind.id), learned))
    return found
