"""The commit protocol: when every shard has a new root, store them all and commit a pointer.

A root is offered only once the output before it has been acknowledged. The embedded worker that
has partition 0 commits for its group, and on Beam one keyed step does.
"""

import time
from collections.abc import Callable

import msgspec

from dts_stream.state.packing import pack
from dts_stream.stream.group import CHECKPOINT, Commit, Group, Offsets
from dts_stream.stream.roots import Checkpoint, Root
from dts_stream.windows.pages import Ref


class Committer(msgspec.Struct):
    """Plain data, so that Beam can keep it in its state."""

    roots: dict[int, Root] = {}
    fresh: set[int] = set()  # shards whose root has not been committed
    last: Ref | None = None  # the checkpoint that the group had when we last looked
    least: list[int] = []  # its roots' numbers
    # Garbage is dropped one commit late, so that a commit which a restart overtook harms nothing.
    ripe: list[Ref] = []

    def offer(self, root: Root) -> None:
        if any(other.run != root.run for other in self.roots.values()):
            self.roots, self.fresh, self.ripe = (
                {},
                set(),
                [],
            )  # they came with another job's savepoint
        roots = [root, *filter(None, [self.roots.get(root.shard)])]
        newest = max(roots, key=lambda each: each.number)
        if len({each.seen for each in roots}) > 1:
            roots = [newest := root]  # the shard was restored since, so the other is void
        garbage = list(dict.fromkeys(ref for each in roots for ref in each.garbage))
        self.roots[root.shard] = msgspec.structs.replace(newest, garbage=garbage)
        self.fresh.add(root.shard)

    @property
    def due(self) -> bool:
        roots = self.roots.values()
        whole = bool(self.fresh) and all(len(roots) == root.shards for root in roots)
        return whole and all(root.final or root.shard in self.fresh for root in roots)

    def commit(
        self, group: Group, send: Callable[[Offsets], None], members: bool, last: bool
    ) -> bool:
        """Returns whether it committed, which it does not where a root is missing or outdated.

        `last` says that the run ends here.
        """
        before = group.latest()
        self._discard_outdated(group, before)
        roots = [self.roots[number] for number in sorted(self.roots)]
        if not roots or len(roots) != roots[0].shards:
            return False
        run, checkpoint = roots[0].run, Checkpoint(roots[0].run, roots)
        group.store.write_as(run)
        (ref,) = group.store.put([pack(checkpoint)], labels=[CHECKPOINT])
        next_ms = 0 if last else (time.time() + group.config.kafka.commit_s) * 1000
        self.ripe.append(ref)  # which holds if the commit fails
        send(group.offsets(Commit(ref, run, roots[0].job, members, next_ms), checkpoint.positions))
        self.ripe.pop()

        replaced = before.checkpoint if before else roots[0].seen
        dropped, self.ripe = self.ripe, [ref for root in roots for ref in root.garbage]
        group.store.drop([*dropped, *filter(None, [replaced]), *(self.ripe if last else ())])
        self.last, self.least = ref, [root.number for root in roots]
        self.fresh.clear()
        for root in roots:
            root.garbage = []
        if not before or before.run != run:
            # What earlier runs wrote after their last commit belongs to no state.
            group.store.sweep(replaced[2] + 1 if replaced else 0, ref[2], run)
        group.publisher.wait()
        return True

    def _discard_outdated(self, group: Group, before: Commit | None) -> None:
        """A runner that goes back to a checkpoint of its own brings back roots that are past."""
        if not before:
            return
        if before.checkpoint != self.last:
            self.last, self.ripe = before.checkpoint, []
            self.least = [root.number for root in group.checkpoint(before.checkpoint).roots]
        for number, root in list(self.roots.items()):
            if root.run == before.run:
                outdated = root.number < self.least[number]
            else:
                outdated = root.seen != before.checkpoint
            if outdated:
                del self.roots[number]
