"""Windows and rows in each encoding say the same, whatever the channels are called."""

import json
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dts_stream.config import load_config
from dts_stream.errors import DtsError
from dts_stream.filling import Filled, Forecast
from dts_stream.formats.codecs import output_codec
from dts_stream.formats.columns import SUFFIXES, channels_of
from dts_stream.formats.decode import Decoder, Record
from dts_stream.formats.encode import Encoder, as_message, read_output, split
from dts_stream.model.estimate import Estimate
from dts_stream.windows.readings import Heading, Ready
from tests.formats.registry import LocalRegistry

TYPED = ["avro", "connect"]
FIRST_STEP, STEP_MS = 29_455_800, 60_000


def settings(registry, encoding, **output):
    output = {"encoding": encoding, "live_topic": "live", **output}
    return load_config(output=output, registry={"url": registry.url})


def encoded(config, what, channels=("flow", "level")):
    """The messages of two series. The second has no forecast, and the model failed on it."""
    rng, steps = np.random.default_rng(0), 1 if what == "live" else 3

    def estimate(length, parts=False):
        bands = rng.normal(size=(3, 2, length, len(channels)))
        split = rng.normal(size=(*bands.shape[1:], 3)) if parts else None
        return Estimate(bands, np.ones(2), np.ones(2), split)

    own, ahead = estimate(steps, config.output.parts), estimate(2)
    own.bands[1:, :, 0], ahead.bands[:, 1] = np.nan, np.nan
    flags = rng.integers(0, 4, own.value.shape, np.uint8)
    filled = Filled(own, flags, [None, "out of memory"], flags == 0)
    forecast = Forecast(np.full(2, FIRST_STEP + steps), ahead, [None, None])
    headings = [Heading(series, 0, 0, 2**33, 0) for series in "ab"]
    ready = Ready(None, SimpleNamespace(start=np.full(2, FIRST_STEP)), headings)
    encoder = Encoder.of(config, "model", channels, STEP_MS)
    if what == "live":
        return list(encoder.live(ready, filled, forecast, np.array([False, True])))
    return list(
        encoder.rows(ready, filled) if what == "rows" else encoder.windows(ready, filled, forecast)
    )


def as_json(registry, what, *channels, **output):
    messages = encoded(settings(registry, "json", **output), what, *channels)
    return [json.loads(message.value) for message in messages]


@pytest.mark.parametrize("encoding", TYPED)
@pytest.mark.parametrize("what", ["windows", "rows", "live"])
@pytest.mark.parametrize("parts", [False, True])
def test_an_encoding_says_what_json_does(registry, encoding, what, parts):
    config = settings(registry, encoding, parts=parts, key="id")
    messages, expected = encoded(config, what), as_json(registry, what, parts=parts)
    assert [read_output(message.value, config) for message in messages] == expected
    key = "series" if what == "live" else "id"
    assert [message.key.decode() for message in messages] == [each[key] for each in expected]


def test_a_live_row_is_a_row_with_a_forecast_and_an_offline_flag(registry):
    (first, second), final = as_json(registry, "live"), as_json(registry, "rows")[0]
    assert first.keys() - final.keys() == {"forecast", "offline"} and first["id"] == final["id"]
    assert first["forecast"]["start"] == "2026-01-02T10:01:00Z" and not first["offline"]
    assert [len(cells) for cells in first["forecast"]["channels"]["flow"].values()] == [2, 2, 2]
    assert (second["forecast"], second["offline"], second["revision"]) == (None, True, 2**33 - 1)


def test_confluents_deserializer_reads_rows_of_any_channels_from_one_subject(registry):
    config = settings(registry, "avro")
    fleets = ["flow"], ["flow__flag", "ENERGY.Power", "7"], ["flow", "offline", "time"]
    payloads = [encoded(config, "rows", channels)[0].value for channels in fleets]
    first, second, third = registry.read_avro("filled-series", payloads)
    assert len(registry.subjects["filled-series-value"]) == 3
    assert first["time"] == datetime(2026, 1, 2, 10, tzinfo=UTC)
    assert first["flow"] == as_json(registry, "rows", ["flow"])[0]["flow"]
    assert {"flow__flag__value", "ENERGY_x2E_Power__lo", "_x37_"} <= second.keys()
    assert {"offline__value", "time__value__flag"} <= third.keys()


PIECES = st.sampled_from(["a", "_", "x2E", ".", "id", "offline", "xmin", "__value", *SUFFIXES[:2]])
NAMES = st.lists(PIECES | st.text(max_size=40), max_size=4).map("".join)


@pytest.mark.parametrize("encoding", ["json", *TYPED])
def test_no_two_channels_share_a_column(encoding):
    with closing(LocalRegistry()) as registry:

        @given(st.lists(NAMES, min_size=1, max_size=12, unique=True), st.sampled_from(["", "l"]))
        def check(channels, live):
            registry.subjects.clear()  # checking each against all before would take long
            config = settings(registry, encoding, live_topic=live)
            row = read_output(encoded(config, "rows", channels)[0].value, config)
            window = as_json(registry, "windows", channels)[0]["channels"]
            found = {name: row[stem] for name, stem in channels_of(row).items()}
            assert found == {name: cells["values"][0] for name, cells in window.items()}

        check()


def test_json_rows_keep_a_channels_name_where_nothing_clashes(registry):
    (row, *_) = as_json(registry, "rows", ["forecast", "power__lo"], live_topic="")
    assert {"forecast", "forecast__flag", "power__lo", "power__lo__flag"} <= row.keys()


@pytest.mark.parametrize("encoding", ["json", *TYPED])
@pytest.mark.parametrize("what", ["windows", "rows", "live"])
def test_the_parts_of_a_message_make_the_whole(registry, encoding, what):
    config = settings(registry, encoding)
    message = encoded(config, what, ["a", "b.c", "time"])[0]
    whole, topic = read_output(message.value, config), "live" if what == "live" else "filled-series"
    first, second = (
        read_output(part.value, config) for part in split(message, 2, output_codec(config), topic)
    )
    assert (first["id"], second["id"]) == (whole["id"], f"{whole['id']}#time")
    joined = second | first
    if what == "windows":
        assert list(second["channels"]) == ["time"]
        joined["channels"] |= second["channels"]
    else:
        assert list(channels_of(second)) == ["time"]
    if what != "rows":
        assert list(second["forecast"]["channels"]) == ["time"]
        joined["forecast"]["channels"] |= second["forecast"]["channels"]
    assert joined == whole


@pytest.mark.parametrize("encoding", TYPED)
@pytest.mark.parametrize("what", ["windows", "rows"])
def test_a_users_own_fields_are_written_or_refused_but_never_dropped(registry, encoding, what):
    config = settings(registry, encoding)

    def through(message):
        return read_output(as_message(message, "id", output_codec(config), "t").value, config)

    plain = as_json(registry, what)[0]
    added = plain | {"site": "north", "alarm level": 3, "score": np.float32(0.5), "ok": True}
    assert through(added) == added
    with pytest.raises(DtsError, match="the added field 'tags'"):
        through(plain | {"tags": ["a"]})
    with pytest.raises(DtsError, match="lacks model"):
        through(plain | {"model": None})
    if what == "windows":
        plain["channels"]["flow"]["unit"] = "l/s"
        with pytest.raises(DtsError, match=r"the added field channels\.flow\.unit"):
            through(plain)


def test_another_programs_message_is_no_output(registry):
    config, foreign = settings(registry, "avro"), registry.add('"long"') + b"\2"
    for payload in (None, b"", b"[1]", b'{"a": 1}', b'{"schema":{}}', b"\0\0\0\0\7", foreign):
        assert read_output(payload, config) is None


@pytest.mark.parametrize(("encoding", "refused"), [("json", {}), ("connect", {0: "bad_series"})])
def test_a_series_that_postgresql_cannot_store_never_reaches_a_sink(registry, encoding, refused):
    message = json.dumps({"series": "pump\0", "time": FIRST_STEP * STEP_MS, "flow": 1}).encode()
    decoder = Decoder(settings(registry, encoding), ["flow"])
    assert decoder.decode([Record(message)], 2e12).refused == refused
