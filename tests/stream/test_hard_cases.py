"""Wild readings, long gaps, held values and counters in a live stream: as `fill` gives them."""

import json

import numpy as np
import pandas as pd
import pytest

import dts_stream
from dts_stream import plant
from dts_stream.config import ChannelConfig, load_config
from dts_stream.fleet.catalogue import Catalogue
from dts_stream.fleet.models import Models
from dts_stream.formats.decode import Decoder, Record
from dts_stream.monitoring import metrics
from dts_stream.state import journal
from dts_stream.state.memory import MemoryStore
from dts_stream.stream import steps
from dts_stream.stream.live import LiveFiller
from dts_stream.windows.windower import Windower
from tests.stream.checks import FIRST_MS, as_table, highest

ROWS = 1400
TIMES = pd.to_datetime(FIRST_MS + np.arange(ROWS) * plant.STEP_MS, unit="ms", utc=True)


def table():
    frame = pd.DataFrame(plant.simulate(ROWS, 3), TIMES.rename("time"), list(plant.CHANNELS))
    return frame.assign(valve=np.nan, energy=frame["power"].cumsum())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    history = table().assign(valve=np.arange(ROWS) // 200 % 3 * 40.0)
    kinds = {"valve": ChannelConfig("held"), "energy": ChannelConfig("counter")}
    config = dts_stream.Config(channels=kinds)
    folder = tmp_path_factory.mktemp("hard") / "model"
    dts_stream.train(history, budget=0, config=config).save(folder)
    return folder


class Stream:
    """Readings arrive at their own pace, and the state is saved and restored as they do."""

    def __init__(self, model, **settings):
        self.config = load_config(**settings)
        self.catalogue = Catalogue.of(self.config, [str(model)])
        self.model = Models(self.config, [str(model)])
        self.model.close()  # of its own thread, which these tests do not need
        self.store, self.saved, self.windows = MemoryStore(), journal.Journal(), []
        self.windower = Windower(self.config, self.catalogue, self.store)

    def send(self, frame):
        for first in range(0, len(frame), 20):
            rows = frame[first : first + 20]
            self.add(rows.dropna(how="all"))
            self.windower.roster.clock.silence_ms += len(rows) * plant.STEP_MS
            self.take()
            self.saved = journal.save(self.windower, self.saved)
            self.windower = Windower(self.config, self.catalogue, self.store)
            self.windower.roster.clock = self.saved.clock
            journal.restore(self.windower, self.saved, lambda _: True)

    def add(self, rows):
        sent = json.loads(
            rows.reset_index()
            .assign(series="a")
            .to_json(orient="records", date_format="iso", double_precision=15)
        )
        records = [Record(json.dumps(message).encode()) for message in sent]
        decoded = Decoder(self.config, self.catalogue.columns).decode(records, 2e12)
        assert self.windower.add(decoded.readings).refused == []

    def take(self, **options):
        for ready in self.windower.ready(revisions=True, **options):
            messages = steps.process(self.model, ready, self.config).messages
            self.windows += [json.loads(message.value) for message in messages]

    @property
    def table(self):
        return as_table(self.windows).loc["a"]


def check_equals_fill(stream, model, frame, channels, **options):
    stream.take(flush=True)
    filled = dts_stream.load(model).fill(frame, **options)
    ours = stream.table.loc[filled.index]
    for name in channels:
        assert list(ours[f"{name}__flag"]) == list(filled[f"{name}__flag"])
        for column in (name, f"{name}__lo", f"{name}__hi"):
            np.testing.assert_allclose(ours[column], filled[column], rtol=1e-4, atol=1e-3)
    return ours


def test_a_wild_reading_and_a_stuck_sensor_are_listed_counted_and_move_no_estimate(model):
    clean = table()
    clean.iloc[300:306, 0] = np.nan
    wild = clean.copy()
    wild.iloc[298, 0], wild.iloc[700:900, 3] = 1e6, wild.iloc[700, 3]
    metrics.reset()
    streams = [Stream(model) for _ in range(2)]
    for stream, frame in zip(streams, (clean, wild), strict=True):
        stream.send(frame)
    flows = [stream.table["flow"].to_numpy() for stream in streams]
    assert flows[1][298] == 1e6 and np.abs(flows[1] - flows[0])[300:306].max() < 1
    suspects = {
        (name, number * 32 + place)
        for number, (_, window) in enumerate(sorted(highest(streams[1].windows).items()))
        for name, cells in window["channels"].items()
        for place in cells.get("suspect", ())
    }
    assert {step for name, step in suspects if name == "flow"} == {298}
    assert set(range(800, 864)) <= {step for name, step in suspects if name == "temperature"}
    counted = {sample.name: sample.value for m in metrics.collect() for sample in m.samples}
    assert counted["dts_suspect_values_total"] >= len(suspects)


def test_rows_mark_a_suspect(model):
    frame, stream = table()[:400], Stream(model, output={"format": "rows"})
    frame.iloc[298, 0] = 1e6
    stream.send(frame)
    assert {row["flow"] for row in stream.windows if row["flow__suspect"]} == {1e6}


@pytest.mark.parametrize("lost", [["flow"], slice(None)])
def test_a_long_gap_goes_out_while_it_lasts_and_is_revised_when_its_far_end_arrives(model, lost):
    frame, stream = table(), Stream(model, windows={"max_gap": "5d"})
    frame.loc[TIMES[700:1200], lost] = np.nan
    stream.send(frame[:1180])
    before = stream.table["flow"][TIMES[700:1100]]
    assert set(stream.table["flow__flag"][TIMES[700:1100]]) == {"imputed"}
    stream.send(frame[1180:])
    ours = check_equals_fill(stream, model, frame, ["flow"], max_gap="5d")
    assert (ours["flow"][TIMES[1000:1100]] != before[TIMES[1000:1100]]).all()


def test_a_held_value_stands_for_longer_than_any_span_and_a_late_report_revises_it(model):
    frame, stream = table(), Stream(model)
    frame.loc[TIMES[[10, 1200]], "valve"] = 40.0, 80.0
    frame.iloc[500:700] = np.nan
    stream.send(frame)
    frame.loc[TIMES[400], "valve"] = 0.0
    stream.add(frame.loc[TIMES[[400]], ["valve"]])
    ours = check_equals_fill(stream, model, frame, ["valve"])
    assert list(ours["valve"][10:]) == [40.0] * 390 + [0.0] * 800 + [80.0] * 200


def test_of_a_held_channels_reports_in_one_step_the_last_stands(model):
    frame, stream = table()[:64], Stream(model)
    times = TIMES[10] + pd.to_timedelta([3, 0, -2], unit="min")
    stream.add(pd.DataFrame({"valve": [20.0, 80.0, 40.0]}, times.rename("time")))
    stream.send(frame)
    stream.take(flush=True)
    assert set(stream.table["valve"][10:64]) == {20.0}


def test_a_counters_rise_is_spread_over_its_gap_once_the_end_is_known(model):
    frame, stream = table(), Stream(model)
    frame.loc[TIMES[500:545], "energy"] = np.nan
    stream.send(frame)
    rises = np.diff(check_equals_fill(stream, model, frame, ["energy"])["energy"][499:546])
    assert 0 < rises.min() <= rises.max() < 2 * rises.mean()


def live_rows(model, frame, history, **windows):
    """After the history, each step's reading comes on time. Gives the rows by step."""
    stream, rows = Stream(model, windows=windows, output={"live_topic": "live"}), []
    live_filler, roster = LiveFiller(stream.model, stream.config), stream.windower.roster
    for step in range(history, len(frame)):
        for late_ms in (0, 0.6 * plant.STEP_MS):
            roster.clock.now_ms = roster.clock.level_ms = FIRST_MS + step * plant.STEP_MS + late_ms
            roster.clock.silence_ms = roster.clock.now_ms
            if not late_ms:
                stream.add(frame[step * (step > history) : step + 1].dropna(how="all"))
            rows += [m for part in live_filler.process(stream.windower.live.due()) for m in part[0]]
        stream.take()
        roster.tidy()
    rows = pd.DataFrame([json.loads(message.value) for message in rows])
    return rows.set_index(TIMES.get_indexer(pd.to_datetime(rows["time"])))


def test_live_rows_hold_a_value_never_lower_a_counter_and_ignore_a_wild_reading(model):
    truth = table()[:640].assign(valve=[40.0, *[np.nan] * 639])
    frame = truth.copy()
    frame.iloc[600:612] = np.nan
    frame.loc[TIMES[620], ["temperature", "flow"]] = 1e6, np.nan
    rows = live_rows(model, frame, 590).loc[590:]
    assert list(rows.index) == list(range(590, 640)) and set(rows["valve"]) == {40}
    assert rows["energy"].loc[599:611].is_monotonic_increasing
    assert rows["temperature"][620] == 1e6 and rows["temperature__suspect"][620]
    assert abs(rows["flow"][620] - truth["flow"].iloc[620]) < truth["flow"].std()
    ahead = [row["channels"]["temperature"]["values"] for row in rows["forecast"]]
    assert np.max(ahead) < 2 * truth["temperature"].max()


def test_live_rows_go_on_through_a_gap_as_long_as_a_raised_max_gap(model):
    truth = table()[:1000].assign(valve=40.0)
    frame = truth.copy()
    frame.loc[TIMES[600] :, "flow"] = np.nan
    rows = live_rows(model, frame, 595, max_gap={"flow": 390}).loc[600:]
    assert list(rows["flow__flag"]) == ["imputed"] * 390 + ["missing"] * 10
    flow, gap = truth["flow"].to_numpy()[600:990], rows[:390]
    assert np.mean((gap["flow__lo"] <= flow) & (flow <= gap["flow__hi"])) > 0.7
    assert np.abs(gap["flow"] - flow).mean() < np.abs(truth["flow"].iloc[599] - flow).mean()
