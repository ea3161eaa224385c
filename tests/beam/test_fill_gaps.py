"""`FillGaps` in users' own pipelines, with no Kafka."""

import json
import random
from datetime import UTC, datetime

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.localfilesystem import LocalFileSystem
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.testing.util import assert_that, equal_to

from dts_stream import DtsError, FillGaps, Model, load_config, plant
from dts_stream.beam.launch import Launch
from dts_stream.beam.worker import Parking
from dts_stream.model.imputer import Imputer
from tests.beam.support import gappy
from tests.stream.checks import as_table, given, measurements, messages

SENT = gappy(["a", "b", "c", "d", "e"], range(300))


@pytest.fixture
def fill(model_dir, tmp_path):
    """Run a source through `FillGaps`; gives the windows and the dead letters."""

    def run(source, runner="FnApiRunner", model=model_dir, args=(), **settings):
        def keep(element, name):
            with (tmp_path / name).open("a") as file:
                print(json.dumps(element, default=bytes.decode), file=file)

        names = "windows", "dead"
        for name in names:
            (tmp_path / name).write_text("")
        with beam.Pipeline(runner, PipelineOptions(list(args))) as pipeline:
            outputs = pipeline | source | FillGaps(model, **settings).with_dead_letters()
            for name, output in zip(names, outputs, strict=True):
                output | name >> beam.Map(keep, name)
        return [list(map(json.loads, (tmp_path / n).read_text().splitlines())) for n in names]

    return run


@pytest.mark.parametrize("runner", [None, "FnApiRunner"])
def test_a_bounded_source_in_any_order_is_flushed_and_equals_fill(fill, model_dir, runner):
    windows, dead = fill(beam.Create(random.Random(0).sample(SENT, len(SENT))), runner)
    assert measurements(windows) == given(SENT) and not dead
    frame = pd.DataFrame(SENT).assign(time=lambda f: pd.to_datetime(f.time, unit="ms", utc=True))
    expected = Model.load(model_dir).fill(frame, key="series").set_index(["series", "time"])
    table = as_table(windows).loc[expected.index]
    for name in plant.CHANNELS:
        assert list(table[f"{name}__flag"]) == list(expected[f"{name}__flag"])
        np.testing.assert_allclose(table[name], expected[name], atol=1e-3)


def test_the_default_runner_can_group_the_windows(model_dir):
    with beam.Pipeline() as pipeline:
        windows = pipeline | beam.Create(messages("a", range(64))) | FillGaps(model_dir)
        assert_that(windows | beam.combiners.Count.Globally(), equal_to([2]))


def test_a_message_may_be_a_dict_a_row_json_or_a_pair(fill):
    sent = messages("a", range(6))
    moment = datetime.fromtimestamp(sent[4]["time"] / 1000, UTC)
    elements = [
        json.dumps(sent[0]),
        json.dumps(sent[1]).encode(),
        (b"a", json.dumps(sent[2] | {"series": None}).encode()),
        ("a", sent[3] | {"series": None, "flow": np.float64(sent[3]["flow"])}),
        sent[4] | {"time": pd.Timestamp(moment), "note": {1, 2}},
        beam.Row(**sent[5]),
    ]
    windows, dead = fill(beam.Create(elements))
    assert measurements(windows) == given(sent) and not dead


def test_junk_becomes_dead_letters_and_the_rest_goes_on(fill):
    sent = messages("a", range(40))
    junk = [b"{oops", 7, None, sent[0] | {"time": "1980-01-01T00:00:00Z"}]
    windows, dead = fill(beam.Create([*junk, *sent]))
    assert measurements(windows) == given(sent)
    reasons = sorted(letter["reason"] for letter in dead)
    assert reasons == ["bad_json", "before_floor", "empty", "not_an_object"]
    assert {"reason": "bad_json", "key": None, "value": "{oops"} in dead


@pytest.mark.parametrize("moves", [False, True])
def test_an_unbounded_source_keeps_its_pages_in_the_runners_state(fill, monkeypatch, moves):
    if moves:  # as where a key goes to another process with each bundle
        monkeypatch.setattr(Parking, "take", lambda *_: None)
    monkeypatch.setattr("dts_stream.beam.bags.CHUNK_BYTES", 3000)
    sent, stream = messages("a", range(900)), Stream()
    late = [sent.pop(870), sent.pop(10)]
    for first in range(0, len(sent), 100):
        stream.add_elements(sent[first : first + 100]).advance_watermark_to(first + 1)
    stream.add_elements(late).advance_watermark_to_infinity()
    config = load_config(kafka={"commit_s": 0}, metrics={"port": 0})
    windows, dead = fill(stream, None, args=["--streaming"], config=config)
    assert measurements(windows) == given(sent + late) and not dead
    assert len(windows) > len({window["id"] for window in windows})


def test_one_model_call_serves_the_series_of_several_shards(fill, monkeypatch):
    sizes, impute = [], Imputer.impute
    monkeypatch.setattr(
        Imputer, "impute", lambda m, v, *a: sizes.append(len(v)) or impute(m, v, *a)
    )
    fill(beam.Create(gappy([f"s{n}" for n in range(40)], range(30))))
    assert max(sizes) >= 30


def test_windows_still_go_out_when_the_model_fails(fill, monkeypatch):
    def fail(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(Imputer, "impute", fail)
    windows, _ = fill(beam.Create(SENT))
    assert measurements(windows) == given(SENT)
    assert set(as_table(windows)["flow__flag"]) - {"missing"} == {"measured", "fallback"}
    assert any("out of memory" in window.get("fallback", "") for window in windows)


def test_the_config_applies(fill):
    config = load_config(windows={"window": 10}, input={"missing": [-9999]}, metrics={"port": 0})
    sent = messages("a", range(10))
    sent[5]["flow"] = -9999
    windows, _ = fill(beam.Create(sent), config=config)
    flags = [flag for window in windows for flag in window["channels"]["flow"]["flags"]]
    assert flags.count("measured") == 9
    assert {len(window["channels"]["flow"]["flags"]) for window in windows} == {10}


class _Vault(LocalFileSystem):
    """A filesystem that only Beam can read."""

    @classmethod
    def scheme(cls):
        return "vault"

    def open(self, path, *more, **options):
        return super().open(path.removeprefix("vault://"), *more, **options)


def test_a_model_loads_from_any_of_beams_filesystems(fill, model_dir):
    assert isinstance(FileSystems.get_filesystem("vault://x"), _Vault)
    windows, _ = fill(beam.Create(SENT[:50]), model=f"vault://{model_dir}")
    assert measurements(windows) == given(SENT[:50])


@pytest.mark.parametrize("model", ["/no/such/model", "nowhere://model"])
def test_a_wrong_model_gives_one_line(model):
    with (
        pytest.raises(DtsError, match=r"^\S+ is not a model folder") as caught,
        Launch("direct", endless=False).pipeline() as pipeline,
    ):
        pipeline | beam.Create(SENT[:1]) | FillGaps(model)
    assert "\n" not in str(caught.value)
