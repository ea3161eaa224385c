import json
import random
import signal
import subprocess
from contextlib import closing

import pandas as pd
import pytest
from kafka import KafkaAdminClient, KafkaProducer

from dts_stream import plant
from dts_stream.jvm.java import free_port
from dts_stream.stream.history import read_history
from tests.stream.checks import (
    FIRST_MS,
    QUICK_STEP_MS,
    Fleet,
    cli,
    eventually,
    given,
    highest,
    measurements,
    messages,
    own_lines,
    scrape,
    succeed,
)

pytestmark = pytest.mark.kafka


def revisions(topics):
    return {name: window["revision"] for name, window in highest(topics.windows()).items()}


def test_twenty_series_come_out_as_fill_gives_them_with_metrics(topics, model_dir, tmp_path):
    fleet, topics, port = Fleet(tmp_path, model_dir), topics(3), free_port()
    fleet.send(topics)
    run = ["run", "--model", fleet.model, *topics.options, "--metrics-port", port]
    with subprocess.Popen(cli(*run)) as worker:
        try:
            eventually(lambda: scrape(port).get("dts_messages_total") == len(fleet.readings))
            eventually(lambda: scrape(port)["dts_window_latency_seconds_count"] >= 80)
            seen = scrape(port)
        finally:
            worker.send_signal(signal.SIGTERM)
    assert worker.returncode == 0
    assert seen["dts_guidance_strength_sum"] > 0 and seen["dts_inference_seconds_sum"] > 0
    succeed(*run, "--until-end")
    windows = topics.windows()
    fleet.check(windows)
    assert len(windows) == len(highest(windows)), "a clean stop repeats nothing"
    assert topics.dead_letters() == []


def test_runs_to_the_end_continue_each_other(topics, until_end):
    sent, pieces, whole = messages("a", range(3000)), topics(), topics()
    whole.send(sent)
    until_end(whole.config())
    for piece in (sent[:1200], sent[1200:2500], [], sent[2500:]):
        pieces.send(piece)
        until_end(pieces.config())
    assert revisions(pieces) == revisions(whole)
    assert measurements(pieces.windows()) == given(sent)
    assert len({(w["id"], w["revision"]) for w in pieces.windows()}) == len(pieces.windows())
    assert pieces.has_committed_all()


def test_a_run_to_the_end_of_an_empty_topic_ends(topics, until_end):
    topics = topics(2)
    until_end(topics.config())
    assert topics.windows() == []


def test_a_worker_may_start_before_its_topic_exists(topics, running, caplog):
    topics = topics()
    topics.input += "-later"
    with running(topics.config()):
        eventually(lambda: "waiting for it" in caplog.text)
        topics.send(messages("a", range(50)))
        eventually(topics.windows)


def test_junk_keeps_its_bytes_origin_and_reason(topics, until_end):
    topics, good = topics(), messages("a", range(1, 200))
    ahead = messages("a", [10**6])[0]
    topics.send([b"\xff{", *good, ahead, b""])
    until_end(topics.config())
    origin = {"topic": topics.input, "partition": "0"}
    assert topics.dead_letters() == [
        (b"\xff{", origin | {"reason": "bad_json", "offset": "0"}),
        (json.dumps(ahead).encode(), origin | {"reason": "future", "offset": "200"}),
        (b"", origin | {"reason": "empty", "offset": "201"}),
    ]
    assert measurements(topics.windows()) == given(good)


def test_junk_too_large_for_the_dead_letters_is_cut_and_stops_nothing(topics, until_end):
    topics, good = topics(), messages("a", range(10))
    with closing(KafkaAdminClient(bootstrap_servers=topics.address)) as admin:
        topics.dead += "-small"
        admin.create_topics({topics.dead: {"configs": {"max.message.bytes": "20000"}}})
    topics.send([b"x", random.Random(0).randbytes(50_000), b"y", *good])
    until_end(topics.config())
    letters = {headers["offset"]: headers.get("truncated") for _, headers in topics.dead_letters()}
    assert letters == {"0": None, "1": "50000", "2": None}
    assert measurements(topics.windows()) == given(good)


def test_compressed_and_transactional_input_is_read_and_aborted_input_is_not(topics, until_end):
    topics, sent = topics(), messages("a", range(50))
    for n, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        topics.send(sent[n * 10 : n * 10 + 10], compression_type=codec)
    options = {"bootstrap_servers": topics.address, "transactional_id": topics.group}
    with closing(KafkaProducer(**options)) as producer:
        producer.init_transactions()
        for batch, end in (
            (sent[40:], producer.commit_transaction),
            (messages("b", range(5)), producer.abort_transaction),
        ):
            producer.begin_transaction()
            for message in batch:
                producer.send(topics.input, json.dumps(message).encode())
            producer.flush()
            end()
    until_end(topics.config())
    assert measurements(topics.windows()) == given(sent)


def test_an_unkeyed_backlog_over_several_partitions_equals_a_keyed_one(topics, until_end):
    sent = [m for pair in zip(*(messages(s, range(8000)) for s in "ab"), strict=True) for m in pair]
    keyed, spread = topics(), topics(4)
    keyed.send(sent)
    spread.send(sent, keyed=False, partition=lambda index: index // 7 % 3)
    for each in (keyed, spread):
        until_end(each.config(windows={"horizon": 0}))
    assert spread.dead_letters() == []
    assert revisions(spread) == revisions(keyed)


def test_silence_gives_provisional_windows_that_a_returning_device_revises(
    topics, running, quick_model
):
    topics, sent = topics(2), messages("a", range(70), QUICK_STEP_MS)
    config = topics.config(kafka={"commit_s": 0.2}, limits={"expire_s": 3})

    def flags():
        windows = highest(topics.windows()).values()
        return [flag for window in windows for flag in window["channels"]["flow"]["flags"]]

    with running(config, quick_model):
        topics.send(sent[:40])
        eventually(lambda: flags() == ["measured"] * 40 + ["imputed"] * 48 + ["missing"] * 8)
    with running(config, quick_model):
        topics.send([sent[41], sent[66]])
        eventually(
            lambda: measurements(topics.windows()) == given([*sent[:40], sent[41], sent[66]])
        )
    assert topics.dead_letters() == []


def test_a_failing_model_still_sends_the_window_with_the_reason(
    topics, until_end, imputer, monkeypatch
):
    def exhausted(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(type(imputer), "impute", exhausted)
    monkeypatch.setattr(type(imputer), "forecast", exhausted)
    topics = topics()
    topics.send(messages("a", [0, 1, 3]))
    until_end(topics.config())
    (window,) = topics.windows()
    assert window["fallback"] == "MemoryError: out of memory"
    flow = window["channels"]["flow"]
    assert flow["flags"][:4] == ["measured", "measured", "fallback", "measured"]
    assert flow["lo"][2] <= flow["values"][2] <= flow["hi"][2]


def test_rows_are_the_window_one_step_at_a_time_with_its_parts(topics, until_end):
    whole, flat = topics(), topics()
    for each, format in ((whole, "window"), (flat, "rows")):
        each.send(messages("a", [n for n in range(32) if n != 9]))
        until_end(each.config(output={"format": format, "parts": True}))
    flow, rows = whole.windows()[0]["channels"]["flow"], pd.DataFrame(flat.windows())
    assert list(rows["flow"]) == pytest.approx(flow["values"])
    assert list(rows["flow__flag"]) == flow["flags"]
    assert list(rows["flow__trend"]) == pytest.approx(flow["trend"])
    assert rows["id"].is_unique and pd.Timestamp(rows["time"][0]).value == FIRST_MS * 10**6
    parts = flow["trend"][9] + flow["season"][9] + flow["residual"][9]
    assert parts == pytest.approx(flow["values"][9], rel=1e-4)


def test_history_finds_the_channels_and_leaves_out_junk(topics):
    topics, sent = topics(2), messages("a", range(300)) + messages("b", range(300))
    topics.send([*sent, b"{", sent[0] | {"flwo": 1, "note": "text", "power": -9999}])
    frame = read_history(topics.config(input={"missing": [-9999]}))
    assert list(frame) == ["series", "time", *plant.CHANNELS]
    assert len(frame) == 601 and frame["power"].isna().sum() == 1


def test_replay_cuts_gaps_in_each_copy_and_alters_nothing(topics, tmp_path):
    topics, sent = topics(), messages("a", range(500))
    table = pd.DataFrame(sent).drop(columns="series")
    table.assign(time=pd.to_datetime(table["time"], unit="ms")).to_csv(
        tmp_path / "a.csv", index=False
    )
    options = "--bootstrap-servers", topics.address, "--topic", topics.input
    succeed("replay", tmp_path / "a.csv", *options, "--gaps", 0.2, "--copies", 2, "--rate", 2000)
    kept = []
    for _, copy in read_history(topics.config()).groupby("series"):
        copy["time"] = copy["time"].dt.as_unit("ms").astype("int64")
        kept.append(given(copy.assign(series="a").replace(float("nan"), None).to_dict("records")))
        assert kept[-1].items() < given(sent).items()
        assert 0.7 < len(kept[-1]) / len(given(sent)) < 0.9
    assert len(kept) == 2 and kept[0] != kept[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--model", "nowhere"], "nowhere"),
        (["--input-topic", "absent", "--until-end"], "no topic absent"),
        (["--bootstrap-servers", "http://x:1"], "HOST:PORT"),
        (["--window", "0"], "window is 0"),
        (["--output-topic", "a b"], "'a b'"),
    ],
)
def test_a_wrong_setting_gives_one_line(topics, model_dir, change, cause):
    command = cli("run", "--model", model_dir, *topics().options, "--metrics-port", 0, *change)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and cause in done.stderr and len(own_lines(done.stderr)) == 1, (
        done.stderr
    )
