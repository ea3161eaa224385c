"""How windows are joined into batches, and the queue before a GPU, here before the CPU."""

import threading

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from dts_stream.stream import feeder, session
from dts_stream.stream.batching import gather
from dts_stream.stream.feeder import Feeder
from tests.stream.checks import eventually, given, highest, measurements, messages
from tests.windows.support import Run, at


def window(series):
    run = Run()
    run.add(at(*range(7), series=series))
    return list(run.windower.ready())


def names(done):
    return ["".join(heading.series for heading in ready.headings) for ready, _ in done]


@for_all(st.lists(st.tuples(st.sampled_from([1000, 2000]), st.integers(1, 5))), st.integers(1, 7))
def test_batches_are_full_and_of_one_kind_and_keep_each_window_in_order(parts, size):
    given, cells = [], window("a")[0].spans.values.size
    for number, (step_ms, count) in enumerate(parts):
        run = Run(step_ms)
        run.add(at(*range(4 * count + 3), series=str(number)))
        given += run.windower.ready()
    batches = list(gather(given, size * cells))

    def rows(parts):
        return [
            row for p in parts for row in zip(p.headings, map(bytes, p.spans.values), strict=True)
        ]

    for kind in {part.kind for part in given}:
        own = [batch for batch in batches if batch.kind == kind]
        assert rows(own) == rows(part for part in given if part.kind == kind)
        assert all(len(batch) == size for batch in own[:-1]) and len(own[-1]) <= size


@pytest.mark.parametrize("end", ["caught up", "drain", "HOLD_S", "HELD_CELLS"])
def test_on_a_backlog_windows_wait_for_more_but_not_for_ever(end, monkeypatch):
    monkeypatch.setattr(feeder, "HOLD_S", 600)
    direct = Feeder(lambda _: None, queued=False)
    assert names(direct.feed(window("a"), hold=True)) == [] and direct.busy
    if hasattr(feeder, end):
        monkeypatch.setattr(feeder, end, 0)
    done = direct.feed(window("b"), drain=end == "drain", hold=end != "caught up")
    assert names(done) == ["ab"] and not direct.busy


def test_windows_gather_while_the_model_is_busy_and_the_caller_does_not_wait():
    free = threading.Event()
    queue = Feeder(lambda _: free.wait(60), queued=True)
    assert [names(queue.feed(window(name))) for name in "abc"] == [[], [], []]
    free.set()
    assert names(queue.feed(window("d"), drain=True)) == ["a", "bcd"] and not queue.busy
    queue.close()


def test_a_full_queue_holds_the_caller_back(monkeypatch):
    monkeypatch.setattr(feeder, "DEVICE_CELLS", 2 * window("a")[0].spans.values.size)
    queue = Feeder(lambda _: None, queued=True)
    assert names(queue.feed(part for name in "abcdef" for part in window(name)))[:2] == ["ab", "cd"]
    queue.close()


def test_an_error_reaches_the_caller():
    queue = Feeder(lambda _: 1 / 0, queued=True)
    with pytest.raises(ZeroDivisionError):
        list(queue.feed(window("a"), drain=True))
    queue.close()


@pytest.mark.kafka
def test_a_queued_worker_commits_nothing_that_is_not_out(topics, running, until_end, monkeypatch):
    sent = [message for name in "abc" for message in messages(name, range(16 + 32 * 30 + 1))]
    plain, queued = topics(2), topics(2)
    for each in (plain, queued):
        each.send(sent)
    until_end(plain.config())
    monkeypatch.setattr(session, "_has_gpu", lambda _: True)
    with running(queued.config(kafka={"commit_s": 0.1})):
        eventually(queued.has_committed_all)
        assert len(highest(queued.windows())) == 90
    until_end(queued.config())
    assert measurements(queued.windows()) == given(sent)
    ours, theirs = (highest(each.windows()).items() for each in (queued, plain))
    assert {k: w["revision"] for k, w in ours} == {k: w["revision"] for k, w in theirs}
