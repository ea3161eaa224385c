"""What a committed offset says.

The offset is the oldest one still needed, context included. Its metadata holds a second offset, up
to which all output is acknowledged: a restart reads that stretch again only to rebuild its state.
"""

import msgspec
from kafka.structs import OffsetAndMetadata

from dts_stream.errors import DtsError

VERSION = 1


class Commit(msgspec.Struct, frozen=True):
    sent: int  # every window that records before this offset made due is out
    shape: list[int] = []  # the windower's; under another shape, other windows were due
    flushed: bool = False  # so are the windows that they left open
    since_ms: int = 0  # when the group's unbroken line of commits began
    dts: int = VERSION

    def at(self, needed: int) -> OffsetAndMetadata:
        return OffsetAndMetadata(needed, msgspec.json.encode(self).decode(), -1)


def read_commit(committed: OffsetAndMetadata | None) -> Commit | None:
    """None for a new group, or one whose offsets were set by another tool."""
    try:
        commit = msgspec.json.decode(committed.metadata if committed else "", type=Commit)
    except (msgspec.DecodeError, TypeError):
        return None
    if commit.dts != VERSION:
        raise DtsError(f"the group's commits are of version {commit.dts}; use a new --group")
    return commit
