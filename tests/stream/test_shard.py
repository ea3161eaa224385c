"""A shard's clock and slices, with time passed in."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dts_stream import Config, DtsError, plant
from dts_stream.formats.decode import Decoder, Record
from dts_stream.state.memory import MemoryStore
from dts_stream.state.packing import pack, unpack
from dts_stream.stream import steps
from dts_stream.stream.roots import Job, Root
from dts_stream.stream.shard import Shard
from dts_stream.stream.slices import Batch, Cover, Slice, Stamp, cut, shard_of
from dts_stream.windows.readings import Schema
from tests.stream.checks import messages
from tests.windows.support import windower_of

STEP_MS, NOW_MS = 1000, 1.8e12


def new_shard(store=None, root=None):
    windower = windower_of(
        Config(), Schema(STEP_MS, tuple(plant.CHANNELS)), 64, store or MemoryStore()
    )
    return Shard.resume(windower, root or Root(0, 1, Job.of(Config(), windower.catalogue)))


def slices(sent, stamp, shards=1):
    records = [Record(json.dumps(m).encode(), offset=offset) for offset, m in enumerate(sent)]
    whole = steps.decode(Decoder(Config(), plant.CHANNELS), Batch(stamp, records))
    return {shard: Slice.unpack(piece.pack()) for shard, piece in cut(whole, shards)}


def from_kafka(now_ms, start, *levels):
    covers = tuple(Cover(n, "epoch", start, 10 * (not n), level) for n, level in enumerate(levels))
    return Stamp(now_ms, covers=covers, partitions=len(levels))


def after_a_minute(first, later=None, tick_s=1, moves=False):
    """How many windows ten readings give, and then a minute without any."""
    shard, count = new_shard(), 0
    shard.take(slices(messages("a", range(10), STEP_MS), first)[0], NOW_MS)
    for second in range(tick_s, 70, tick_s):
        now_ms = NOW_MS + second * 1000
        if moves:
            shard = new_shard(shard.windower.roster.store, shard.save())
        if later:
            shard.take(slices([], later(now_ms))[0], now_ms)
        shard.advance(now_ms)
        count += sum(map(len, shard.ready()))
    return count


@pytest.mark.parametrize("moves", [False, True])
def test_silence_flushes_only_while_every_partition_is_read_to_its_end(moves):
    first = from_kafka(NOW_MS, 0, NOW_MS, NOW_MS)
    assert after_a_minute(first, lambda now: from_kafka(now, 10, now, now), moves=moves)
    assert not after_a_minute(first, lambda now: from_kafka(now, 10, now, NOW_MS), moves=moves)
    assert not after_a_minute(first, moves=moves)


@pytest.mark.parametrize("moves", [False, True])
def test_another_source_is_caught_up_once_it_is_recent_or_quiet(moves):
    assert after_a_minute(Stamp(NOW_MS, True), moves=moves)
    assert after_a_minute(Stamp(NOW_MS, False), moves=moves)


def test_a_stalled_pipeline_invents_no_outage():
    assert not after_a_minute(Stamp(NOW_MS, True), tick_s=30)


def test_shards_are_the_same_in_every_process():
    assert [shard_of(name, 8) for name in ("pump-1", "pump-2", "é")] == [6, 4, 6]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(0, 50), st.booleans())))
def test_every_reading_and_refusal_lands_in_exactly_one_slice(rows):
    sent = [
        messages(series, [step], STEP_MS)[0] | ({} if good else {"time": None})
        for series, step, good in rows
    ]
    found, refused = [], []
    for shard, piece in slices(sent, Stamp(NOW_MS), shards=3).items():
        readings = piece.readings
        for series, index, time_ms in zip(
            readings.series, readings.record, readings.time_ms, strict=True
        ):
            message = json.loads(piece.records[index].value)
            assert (message["series"], message["time"]) == (series, time_ms)
            assert shard_of(series, 3) == shard
            found.append((series, time_ms))
        refused += [json.loads(piece.records[index].value)["time"] for index in piece.refused]
    assert sorted(found) == sorted((m["series"], m["time"]) for m in sent if m["time"])
    assert refused == [None] * (len(sent) - len(found))


def test_the_journal_stays_in_proportion_to_memory_and_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr("dts_stream.state.journal.LEAST_SPARE_BYTES", 0)
    monkeypatch.setattr("dts_stream.state.journal.ENTRY_BYTES", 50_000)
    shard, series = new_shard(), [messages(f"s{n}", range(1000), STEP_MS) for n in range(20)]
    for step in range(0, 1000, 5):
        sent = [message for each in series for message in each[step : step + 5]]
        shard.take(slices(sent, Stamp(NOW_MS))[0], NOW_MS)
        list(shard.ready())
        root = shard.save()
    roster = shard.windower.roster
    sizes = [len(roster.store.get(ref)) for ref in root.journal.entries]
    assert sum(sizes) < 4 * sum(track.size for track in roster.active.values())
    assert max(sizes) < 80_000
    ours, restored = (
        [h[:4] for ready in each.ready(flush=True) for h in ready.headings]
        for each in (new_shard(roster.store, root), shard)
    )
    assert sorted(ours) == sorted(restored) != []


def test_state_of_another_version_is_refused():
    with pytest.raises(DtsError, match="version 9"):
        unpack(b"\x09" + pack(Stamp(0))[1:], Stamp)
