"""Each series' step, channels and model, from its own readings."""

import random

import pytest

from dts_stream import plant
from dts_stream.errors import DtsError
from dts_stream.model.training import train
from dts_stream.windows.batch import Series
from tests.fleet.support import Core, numbers, readings
from tests.stream.checks import FIRST_MS, highest, measurements

NAMES = ["pump-1", "pump-2", "weather-1", "meter-1"]


def site(rows=150, **options):
    sent = (message for name in NAMES for message in readings(name, rows, **options))
    return sorted(sent, key=lambda message: message["time"])


def narrow(sent):
    return [
        {"series": m["series"], "time": m["time"], "tag": name, "value": m[name]}
        for m in sent
        for name in list(m)[2:]
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (step_ms, channels, simulate) in plant.DEVICES.items():
        train([Series(name, 0, simulate(300))], channels, step_ms, budget_s=0).save(folder / name)
    return folder


@pytest.mark.parametrize("jitter", [0, 0.002, 0.1])
@pytest.mark.parametrize("form", ["wide", "narrow", "shuffled"])
def test_each_series_gets_its_own_step_and_channels_and_loses_nothing(form, jitter):
    sent = site(lost=0.1, jitter=jitter)
    if form == "narrow":
        core = Core(input={"format": "narrow"}).send(narrow(sent))
    else:
        core = Core().send(random.Random(0).sample(sent, len(sent)) if form == "shuffled" else sent)
    assert measurements(core.windows) == numbers(sent) and not core.rejected
    for series, kind in core.kinds.items():
        step_ms, channels, _ = plant.DEVICES[series.partition("-")[0]]
        assert kind.schema == (step_ms, tuple(sorted(channels)))
    assert len({kind.id for kind in core.kinds.values()}) == 3


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_series_that_falls_silent_after_a_few_readings_goes_out(count):
    sent = readings("pump-1", count)
    core = Core().send(sent, flush=False)
    assert not core.windows
    core.windower.roster.clock.silence_ms += 3 * 86_400_000
    core.take()
    assert measurements(core.windows) == numbers(sent)


def test_ids_times_and_sequence_numbers_are_no_channels():
    sent = readings("pump-1", 100, lost=0.1)
    for count, message in enumerate(sent):
        labels = {
            "deviceId": 7,
            "n": 500 + count,
            "tick": (message["time"] - FIRST_MS) // plant.STEP_MS,
        }
        message |= labels | {"sent_at": message["time"] / 1000 + 2.5, "sim": 894_900_000_000_123}
        message |= {"litres": 3 * count + count % 2} | ({"seq_no": count} if count > 50 else {})
    assert Core().send(sent).kinds["pump-1"].schema.channels == tuple(
        sorted([*plant.CHANNELS, "litres"])
    )


def test_a_device_with_no_steady_rate_is_not_held_back():
    rng, sent = random.Random(0), readings("pump-1", 120)
    for message in sent:
        message["time"] += round(rng.uniform(-0.45, 0.45) * plant.STEP_MS)
    assert Core().send(sent, flush=False).windows


def test_a_series_that_began_with_only_an_id_is_served_once_it_measures():
    sent = readings("pump-1", 80)
    first = [{"series": "pump-1", "time": m["time"], "id": 4} for m in sent[:30]]
    assert measurements(Core().send(first + sent[30:]).windows) == numbers(sent[30:])


def test_a_new_tag_becomes_a_channel():
    sent = readings("pump-1", 400)
    for message in sent[300:]:
        message["axle"] = message["flow"] / 7
    sent.append({"series": "pump-1", "time": sent[5]["time"], "axle": 1.5})
    assert measurements(Core().send(sent).windows) == numbers(sent)


@pytest.mark.parametrize("at", range(96, 128, 5))
@pytest.mark.parametrize("new_ms", [60_000, 300_000, 1_800_000])
def test_a_device_that_changes_its_rate_is_followed_and_loses_nothing(new_ms, at):
    first = readings("pump-1", at, jitter=0.001)
    later = readings("pump-1", 200, -(-at * plant.STEP_MS // new_ms), jitter=0.001, step_ms=new_ms)
    late = first.pop(20)
    core = Core().send([*first, *later, late], batch=3)
    assert core.kinds["pump-1"].schema.step_ms in (new_ms, plant.STEP_MS)
    assert {window["step_ms"] for window in core.windows} == {plant.STEP_MS, new_ms}
    assert measurements(core.windows) == numbers(
        [*first, *later, late], lambda _: min(new_ms, plant.STEP_MS)
    )


def test_heavy_loss_and_repeats_are_no_change_of_rate():
    sent = readings("pump-1", 30) + readings("pump-1", 1500, 30, lost=0.5, jitter=0.2)
    core = Core().send([copy for message in sent for copy in [message] * 2])
    assert {window["step_ms"] for window in core.windows} == {plant.STEP_MS}


def test_settings_pin_a_step_channels_kinds_or_a_model(models):
    pins = [
        {"match": "pump-1", "step": "20min", "kinds": {"flow": {"kind": "held"}}},
        {"match": "pump-*", "channels": ["power", "flow"]},
        {"match": "meter-?", "model": str(models / "meter")},
    ]
    core = Core(fleet={"pin": pins}).send(site())
    assert (
        core.kinds["pump-1"].schema.step_ms == 1_200_000
        and core.kinds["pump-1"].kinds[0].kind == "held"
    )
    assert core.kinds["pump-2"].schema == (plant.STEP_MS, ("power", "flow"))
    assert (
        core.kinds["meter-1"].model == str(models / "meter") and not core.kinds["weather-1"].model
    )
    assert core.rejected["unknown_channel", "pressure"] == 150
    with pytest.raises(DtsError, match="duration"):
        Core(fleet={"pin": [{"step": "often"}]})


def test_limits_bound_the_channels_and_kinds_that_junk_makes():
    junk = [m | {f"x{n}": 1.5} for n, m in enumerate(readings("pump-9", 200))]
    junk += [m | {f"y{n}": 0.5} for n in range(9) for m in readings(f"meter-{n}", 20)]
    core = Core(limits={"series_channels": 30, "kinds": 5}).send(
        readings("pump-1", 20) + junk, batch=400
    )
    assert len(core.kinds["pump-9"].schema.channels) == 30 and len(core.kinds) == 5
    assert {reason for reason, _ in core.rejected} == {"too_many_channels", "too_many_kinds"}
    assert numbers(readings("pump-9", 200)).items() <= measurements(core.windows).items()


@pytest.mark.parametrize("form", ["wide", "narrow"])
@pytest.mark.parametrize("given", [["pump"], ["pump", "meter"]])
def test_a_series_goes_to_the_model_that_it_matches_and_the_rest_is_counted(models, given, form):
    sent = [m | {"rssi": -70.5, "seq": 4} if m["series"] == "pump-2" else m for m in site()]
    core = Core(*(models / name for name in given), input={"format": form.replace("wide", "json")})
    core.send(narrow(sent) if form == "narrow" else sent)
    served = [m for m in sent if m["series"].partition("-")[0] in given]
    assert measurements(core.windows) == numbers(served, skip=("rssi", "seq"))
    assert all(kind.model.endswith(series.partition("-")[0]) for series, kind in core.kinds.items())
    assert core.rejected["no_model", "weather-1"] == 4 * 150
    assert {whose for why, whose in core.rejected if why == "unknown_channel"} == {"rssi"}


def test_a_series_with_one_of_a_models_channels_and_no_other_is_served_by_a_sole_model(models):
    sent = [{key: m[key] for key in ("series", "time", "flow")} for m in readings("pump-1", 60)]
    assert measurements(Core(models / "pump").send(sent).windows) == numbers(sent)
    core = Core(models / "pump", models / "meter").send(sent)
    assert not core.windows and core.rejected["no_model", "pump-1"] == 60


def test_a_newcomers_revision_does_not_depend_on_when_a_repeat_comes():
    sent = readings("pump-1", 60)
    rival, revisions = sent[1] | {"time": sent[1]["time"] + 900}, []
    for place in (3, 30):  # before the series is settled, and after
        core = Core().send([*sent[:2], rival, *sent[2:place], sent[1], *sent[place:]])
        revisions.append({name: each["revision"] for name, each in highest(core.windows).items()})
    assert revisions[0] == revisions[1]
