"""How embedded workers pass each other slices and roots: through the state topic.

It is a shuffle, and no store. After a rebalance, all go back to the last commit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kafka import TopicPartition

from dts_stream.config import Config
from dts_stream.state.topic import TopicStore, chunk_count, state_topic
from dts_stream.stream import clients
from dts_stream.stream.source import ASK_MS, POLL_MS

_MOST_POLLS = 16  # in one turn: more than a worker reads of its own input, which holds senders back


class Mail(NamedTuple):
    kind: str
    shard: int  # whose owner it is for
    content: bytes


class Exchange:
    def __init__(
        self, config: Config, store: TopicStore, run: str, owned: Sequence[int], start: int
    ) -> None:
        """`run` begins with the generation. `start` is an offset from before that began."""
        self._store, self._run, self._owned = store, run, set(owned)
        self._partition = TopicPartition(state_topic(config), 0)
        self._consumer = clients.consumer(
            config.kafka, fetch_max_wait_ms=POLL_MS, max_partition_fetch_bytes=4 << 20
        )
        self._consumer.assign([self._partition])
        self._consumer.seek(self._partition, start)
        self.rival = ""  # another run of our generation, which will never agree with ours
        self._chunks: dict[tuple[int, int], dict[int, bytes]] = {}

    def send(self, mail: Sequence[Mail]) -> None:
        if mail:
            labels = [f"{self._run} {each.kind} {each.shard}" for each in mail]
            self._store.put([each.content for each in mail], labels=labels)

    def receive(self) -> Iterator[Mail]:
        for _ in range(_MOST_POLLS):
            if not (records := self._consumer.poll(1, 10_000).get(self._partition)):
                return
            for label, ref, place, chunk in self._store.labelled(records):
                run, *address = label.split()
                if run != self._run and run.partition("-")[0] == self._run.partition("-")[0]:
                    self.rival = run
                if run != self._run or int(address[1]) not in self._owned:
                    continue
                chunks = self._chunks.setdefault(ref[:2], {})
                chunks[place] = chunk
                if len(chunks) == chunk_count(ref):
                    del self._chunks[ref[:2]]
                    self._store.drop([ref])
                    yield Mail(
                        address[0], int(address[1]), b"".join(map(chunks.pop, sorted(chunks)))
                    )

    def close(self) -> None:
        self._consumer.close(timeout_ms=ASK_MS)
