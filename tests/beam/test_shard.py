"""A shard's clock and state, with time passed in."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dts_stream import Config, DtsError, plant
from dts_stream.beam.elements import Batch, Stamp, pack, unpack
from dts_stream.beam.shard import Head, Shard
from dts_stream.beam.slices import Slice, cut, shard_of
from dts_stream.formats.decode import Decoder, Record
from dts_stream.windows.windower import Windower
from tests.stream.checks import messages

STEP_MS, NOW_MS = 1000, 1.8e12


def new_shard():
    return Shard(0, Head(1), Windower(Config(), len(plant.CHANNELS), STEP_MS, 64))


def slices(sent, stamp, shards=1):
    records = [Record(json.dumps(message).encode()) for message in sent]
    readings, refused, _ = Decoder(Config(), plant.CHANNELS).decode(records, NOW_MS)
    pieces = cut(Batch(stamp, records), readings, refused, shards)
    return {shard: unpack(pack(piece), Slice) for shard, piece in pieces}


def sent_by(work):
    ready = [each.ready for each in work if each.ready]
    return [(*row,) for r in ready for row in zip(r.series, r.spans.start, r.revision, strict=True)]


def after_a_minute(first, heard_every_s=None, tick_s=1):
    """What ten readings and then a minute without any give."""
    shard = new_shard()
    work = list(shard.take(slices(messages("a", range(10), STEP_MS), first)[0]))
    for second in range(tick_s, 70, tick_s):
        now_ms = NOW_MS + second * 1000
        if heard_every_s and second % heard_every_s == 0:
            work += shard.take(slices([], Stamp(now_ms, first.caught_up, shard.head.next))[0])
        work += shard.tick(now_ms)
    return sent_by(work)


def test_silence_flushes_only_while_the_kafka_reader_says_that_it_is_caught_up():
    assert after_a_minute(Stamp(NOW_MS, True, 0), heard_every_s=5)
    assert not after_a_minute(Stamp(NOW_MS, False, 0), heard_every_s=5)
    assert not after_a_minute(Stamp(NOW_MS, True, 0))


def test_another_source_is_caught_up_once_it_is_recent_or_quiet():
    assert after_a_minute(Stamp(NOW_MS, True))
    assert after_a_minute(Stamp(NOW_MS, False))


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
    for shard, piece in slices(sent, Stamp(NOW_MS, True, 0), shards=3).items():
        readings = piece.readings(len(plant.CHANNELS))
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


def test_the_log_stays_in_proportion_to_the_state_and_restores_it():
    shard, log = new_shard(), []
    series = [messages(f"s{n}", range(600), STEP_MS) for n in range(20)]
    for step in range(0, 600, 5):
        sent = [m for each in series for m in each[step : step + 5]]
        list(shard.take(slices(sent, Stamp(NOW_MS, False, shard.head.next))[0]))
        entry, whole = shard.dump()
        log = [entry] if whole else [*log, entry]
    restored = new_shard()
    for entry in log:
        restored.windower.load(entry)
    assert sum(map(len, log)) < 4 * len(shard.windower.dump())
    assert sent_by(restored.finish(NOW_MS)) == sent_by(shard.finish(NOW_MS)) != []


def test_state_of_another_version_is_refused():
    with pytest.raises(DtsError, match="version 9"):
        unpack(b"\x09" + pack(Head(1))[1:], Head)
