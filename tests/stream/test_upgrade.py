"""A group that ran on release 0.1.0 carries on."""

import subprocess
import threading

import numpy as np
import pytest

from dts_stream.beam.launch import run_pipeline
from dts_stream.state import released
from dts_stream.state.topic import state_topic
from dts_stream.stream.worker import run_worker
from dts_stream.windows.rules import FIRST_REVISION
from tests.stream.checks import cli, eventually, given, highest, messages
from tests.stream.released import FIELDS, MODEL, NAMES, measured
from tests.windows.support import Run, at

pytestmark = pytest.mark.kafka


def fleet(steps, names="abc"):
    return [m for step in steps for name in names for m in messages(name, [step])]


@pytest.fixture
def old(release, tmp_path):
    def command(topics, *options, settings=""):
        (tmp_path / "old.toml").write_text(FIELDS + settings)
        arguments = "--model", MODEL, *topics.options, "--config", tmp_path / "old.toml"
        return subprocess.Popen(cli("run", *arguments, "--metrics-port=0", *options), **release)

    return command


def new(topics, runner="embedded"):
    config = topics.config(input={"fields": NAMES})
    if runner == "embedded":
        run_worker(str(MODEL), config, True, threading.Event())
    else:
        run_pipeline(str(MODEL), config, runner, [], until_end=True)


@pytest.mark.parametrize(
    ("runner", "deleted"), [("embedded", "needless"), ("direct", "needless"), ("embedded", "none")]
)
def test_a_group_goes_on_with_nothing_lost_and_outranks_its_old_revisions(
    topics, old, runner, deleted
):
    topics, sent = topics(2), fleet(range(3000))
    late = [sent.pop(3 * step) for step in (2890, 100)]
    topics.send(sent[:8700])
    assert old(topics, "--until-end").wait(120) == 0
    needed = {number: at.offset for number, at in topics.committed().items()}
    assert sum(needed.values()) > 2000
    if deleted == "needless":
        topics.delete_input(needed)
    before = topics.windows()
    topics.send([*sent[8700:], *late])
    new(topics, runner)
    windows, letters = topics.windows(), [headers["reason"] for _, headers in topics.dead_letters()]
    # Only where the whole input can be read again is the whole past open to revision.
    taken, refused = (late, []) if deleted == "none" else (late[:1], ["late"])
    assert measured(windows) == given(sent + taken) and letters == refused
    revised = windows[len(before) :]
    assert min(w["revision"] for w in revised) > FIRST_REVISION > max(w["revision"] for w in before)
    assert len(highest(revised)) < 30 and topics.has_committed_all()


def test_what_retention_took_from_the_old_group_is_not_outranked(topics, old):
    topics, sent = topics(), messages("a", range(600))
    topics.send(sent[:500])
    assert old(topics, "--until-end").wait(120) == 0
    topics.delete_input({0: 460})
    topics.send(sent[500:])
    new(topics)
    assert measured(topics.windows()) == given(sent)


def test_a_series_that_had_expired_keeps_its_measurements(topics, old):
    topics, sent = topics(), messages("a", range(200))
    topics.send(sent[:70])
    worker = old(topics, settings="limits.expire_s = 1\nkafka.commit_s = 0.2")
    try:
        eventually(lambda: topics.committed() and topics.has_committed_all())
    finally:
        worker.terminate()
    assert worker.wait(60) == 0
    topics.delete_input()
    topics.send([sent[71], *sent[96:]])
    new(topics)
    assert measured(topics.windows()) == given([*sent[:70], *sent[96:]])
    assert [headers["reason"] for _, headers in topics.dead_letters()] == ["late"]
    last = {record.key: record.value for record in topics.records(state_topic(topics.config()))}
    assert [value for key, value in last.items() if b"/expired/" in key] == [None]


DUMPS = """
import sys
import numpy as np
from dts_stream.config import load_config
from dts_stream.windows.readings import Readings
from dts_stream.windows.windower import Windower

windower = Windower(load_config(), 2, 1000, 152)
for name, steps in (("whole", np.arange(500)), ("changes", np.arange(500, 510))):
    values = np.column_stack([steps, -steps]).astype(float)
    windower.add(Readings(["a"] * len(steps), steps * 1000, values, steps, steps * 0, steps))
    windower.skip()
    open(f"{sys.argv[1]}/{name}", "wb").write(windower.dump(changes=name == "changes"))
"""


def test_the_beam_state_of_a_job_with_its_own_source_is_taken_over(release, tmp_path):
    subprocess.run([*cli()[:1], "-c", DUMPS, tmp_path], check=True, **release)
    run = Run(windows={}, context=152)
    released.load_dumps(run.windower, [(tmp_path / n).read_bytes() for n in ("whole", "changes")])
    run.restart()
    assert run.add(at(*range(510, 600), 100)) == ["late"]
    run.take(flush=True)
    assert run.lacks(range(416, 600)) == [] and not np.isnan(run.top["a", 13][1]).any()
    assert min(run.top) == ("a", 13)
