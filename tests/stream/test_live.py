"""Live rows from the embedded worker, on a real broker and in real time."""

import signal
import subprocess

import pytest

from dts_stream import DtsError, plant
from dts_stream.monitoring import metrics
from dts_stream.stream.tail import lines
from tests.stream import live as devices
from tests.stream.checks import cli, eventually, messages
from tests.stream.live import WINDOWS, has_every_sort, is_settled, live_rows, report

pytestmark = pytest.mark.kafka


def total(name, **labels):
    samples = (each for family in metrics.collect() for each in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def tail(topics, *options):
    command = cli("tail", "--bootstrap-servers", topics.address, "--until-end", *options)
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_discovered_series_get_live_rows_that_are_audited_and_outranked(topics, running):
    topics = topics(2)
    live = f"live-{topics.input}"
    config = topics.config(windows=WINDOWS, output={"live_topic": live, "format": "rows"})
    topics.send(messages("replayed", range(200)))

    def is_audited():
        scored = (total("dts_live_audit_values_total", estimate=e) for e in ("live", "forecast"))
        return all(scored) and has_every_sort(live_rows(topics, live))

    with running(config, []):
        eventually(topics.has_committed_all)
        sent = report(topics, is_audited)
        eventually(lambda: is_settled(live_rows(topics, live), topics.windows()))
        eventually(topics.has_committed_all)
        assert total("dts_offline_rows_total") >= 3
        assert all(total("dts_live_wait_seconds_count", step=s) for s in ("measured", "missed"))
        assert all(total("dts_live_audit_error_total", method=m) for m in ("model", "last"))
    rows = live_rows(topics, live)
    assert {row["series"] for row in rows} == set(devices.SERIES)
    devices.check(rows, topics.windows(), sent)

    shown = tail(topics, "--live-topic", live, "--series", "*-a", "--last", 10**6)
    assert len(shown) == sum(row["series"] == "pump-a" for row in rows)
    assert shown[-1].split()[1:] == ["pump-a", "offline"] and any("±" in line for line in shown)


def test_kills_lose_no_final_value_and_no_live_row_outranks_one(topics, live_model, tmp_path):
    (path := tmp_path / "dts.toml").write_text(f"kafka.commit_s = 1\n{devices.SETTINGS}")
    topics = topics(2)
    live = f"live-{topics.input}"
    options = "--model", live_model, "--live-topic", live, "--config", path, "--metrics-port=0"
    workers, counts = [subprocess.Popen(cli("run", *topics.options, *options))], [0]

    def has_been_killed_twice():
        if len(rows := live_rows(topics, live)) > counts[-1] + 30 and len(workers) < 3:
            workers[-1].send_signal(signal.SIGKILL)
            workers.append(subprocess.Popen(workers[-1].args))
            counts.append(len(live_rows(topics, live)))
        return len(workers) == 3 and len(rows) > counts[-1] + 30

    try:
        eventually(topics.committed)
        sent = report(topics, has_been_killed_twice)
        eventually(lambda: is_settled(live_rows(topics, live), topics.windows()))
        eventually(topics.has_committed_all)
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()
    devices.check(live_rows(topics, live), topics.windows(), sent)


def test_the_live_topic_must_be_one_of_its_own(topics, until_end):
    topics = topics()
    with pytest.raises(DtsError, match="must differ"):
        until_end(topics.config(output={"live_topic": topics.input}))


def test_tail_shows_a_window_step_by_step_and_no_name_as_a_command(topics, until_end):
    topics, sent = topics(), messages("pump\x1b[2J", [n for n in range(32) if n != 5])
    topics.send(sent)
    until_end(topics.config())
    shown = tail(topics, "--topic", topics.output, "--forecast")
    assert len(shown) == 33 and not any("\x1b" in line for line in shown)
    assert [n for n, line in enumerate(shown) if "~" in line] == [5, 32]
    assert f"{plant.CHANNELS[0]} {sent[0][plant.CHANNELS[0]]:.10g} " in shown[0]


def test_an_estimate_is_shown_with_the_digits_that_its_interval_warrants():
    row = {"series": "s", "time": "2027-01-01T00:00:00Z"}
    for name, *cells in [
        ("a", 12.3456, "imputed", 12.2, 12.5, False),
        ("b", 1e6, "measured", None, None, True),
        ("c", None, "missing", None, None, False),
    ]:
        row |= zip(
            (name + s for s in ("", "__flag", "__lo", "__hi", "__suspect")), cells, strict=True
        )
    (line,) = lines(row, forecast=True)
    assert line.split()[2:] == ["a", "~12.35", "±0.15", "b", "1000000?", "c", "-"]


def test_a_final_row_with_a_channel_named_offline_is_shown_as_any_other():
    cells = {"offline": 1.0, "offline__flag": "measured", "offline__lo": None, "offline__hi": None}
    (line,) = lines({"series": "s", "time": "2027-01-01T00:00:00Z"} | cells, forecast=False)
    assert line.split()[2:] == ["offline", "1"]
