"""From a file to the dashboard of series, by the Compose stack's settings without containers."""

import json
import os
import re
import subprocess
import time
import tomllib
import uuid
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pandas as pd
import psycopg
import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from kafka import KafkaAdminClient

from dts_stream import plant
from dts_stream.formats.codecs import CONNECT
from dts_stream.formats.columns import channels_of, stems
from dts_stream.formats.encode import as_message, read_output
from dts_stream.jvm.java import free_port
from dts_stream.stream.publisher import Publisher
from tests.deploy.database import RECIPE, Postgres, start_connect
from tests.monitoring.support import DEPLOY, tool
from tests.stream.checks import Topics, cli, eventually, highest
from tests.stream.conftest import running

__all__ = ["running"]

pytestmark = pytest.mark.deploy

SETTINGS = tomllib.loads((DEPLOY / "compose.toml").read_text())
BOARD = json.loads((DEPLOY / "grafana/series.json").read_text())
TIME = "2026-01-02T10:00:00Z"


class Stack:
    def __init__(self, kafka, folder, stack):
        admin = stack.enter_context(closing(KafkaAdminClient(bootstrap_servers=kafka)))

        def new_topic(partitions, prefix):
            name = f"{prefix}-{uuid.uuid4().hex[:8]}"
            admin.create_topics({name: {"num_partitions": partitions}}, wait_for_metadata=True)
            return name

        self.topics, self.live = Topics(kafka, new_topic), new_topic(2, "live")
        self.final, self.postgres = self.topics.output, Postgres(stack)
        self.postgres.set_up()
        self.port = free_port()
        self._connect = start_connect(
            folder, kafka, self.postgres, self.port, self.final, self.live
        )
        stack.callback(self._connect.stop, grace_s=0)
        output = SETTINGS["output"] | {"topic": self.final, "live_topic": self.live}
        self.config = self.topics.config(output=output, windows={"window": 8, "lookahead": 4})
        self._publisher = stack.enter_context(closing(Publisher(self.config.kafka)))

    def until(self, check):
        def alive_and_done():
            assert self._connect.process.poll() is None, self._connect.cause()
            return check()

        return eventually(alive_and_done, 180)

    def send(self, topic, *rows):
        """Gives a function that waits until the sink has a later row of their partition."""
        mark = row(rows[0]["series"], 1, {"mark": 1.0}) | {"id": uuid.uuid4().hex}
        self._publisher.send(topic, [as_message(each, "series", CONNECT) for each in (*rows, mark)])
        self._publisher.wait()
        return lambda: self.until(lambda: self.stored(mark["id"]))

    def stored(self, id):
        return next(iter(self.postgres.query("SELECT * FROM dts.series WHERE id = %s", id)), None)

    def ask(self, sql, **variables):
        """Expand what Grafana would."""
        for name, value in variables.items():
            sql = sql.replace(f"${{{name}:sqlstring}}", "'" + value.replace("'", "''") + "'")
        since, until = (datetime.now(UTC) + timedelta(minutes=n) for n in (-30, 1))
        between = rf"\1 BETWEEN '{since:%FT%TZ}' AND '{until:%FT%TZ}'"
        return self.postgres.query(re.sub(r"\$__timeFilter\((.*?)\)", between, sql))


@pytest.fixture(scope="module")
def stack(kafka, tmp_path_factory):
    with ExitStack() as started:
        yield Stack(kafka, tmp_path_factory.mktemp("connect"), started)


def row(series, revision, values, **more):
    fields = {"schema": 1, "id": f"{series}/{TIME}", "revision": revision, "series": series}
    fields |= {"time": TIME, "model": "m", "fallback": None}
    for stem, value in zip(stems(list(values), live=True), values.values(), strict=True):
        fields |= {stem: value, f"{stem}__flag": "measured"}
    return fields | more


def test_the_table_keeps_the_highest_revision_and_the_later_on_a_tie(stack):
    def version(revision, flow, **more):
        return row("a", revision, {"flow": flow}, **more)

    def stored():
        found = stack.stored(f"a/{TIME}")
        return found["revision"], found["flow"]

    live = {"offline": False, "forecast": None}
    stack.send(stack.live, version(3, 1.0, **live), version(1, 2.0, **live))()
    assert stored() == (3, 1.0)
    stack.send(stack.final, version(20, 3.0), version(20, 0.1 + 0.2), version(19, 5.0))()
    assert stored() == (20, 0.1 + 0.2)
    stack.postgres.set_up()  # as at each start of the stack
    stack.send(stack.live, version(5, 6.0, **live))()
    assert stored() == (20, 0.1 + 0.2)
    stack.send(stack.final, row("a", 2**40, {"flow": 7.0, "added": 8.0}))()
    assert stored() == (2**40, 7.0)
    assert stack.stored(f"a/{TIME}")["time"] == datetime(2026, 1, 2, 10)


def test_any_channel_name_gets_columns_of_its_own(stack):
    names = [
        *("Temp", "temp", "ENERGY.Power", "T (°C)", "rh %", "m/s", "a-b", "温度", "7", " pad "),
        *("id", "time", "offline", "forecast", "xmin", "select", "x", "x__flag", "y__flag"),
        *('q" text); DROP TABLE dts.series; --', "it's", "a`b", "{h-schema}", ":p", "?", "a\\b"),
        *("long" * 20 + "1", "long" * 20 + "2", "é" * 40, "[b]", "new\nline"),
    ]
    values = {name: float(number) for number, name in enumerate(names, 100)}
    stack.send(stack.final, row("odd", 1, values), row("other", 1, {"y": 1.0, "TEMP": 2.0}))()
    found = stack.stored(f"odd/{TIME}")
    assert sorted(cell for cell in found.values() if type(cell) is float) == list(values.values())
    for name in ("Temp", "temp", "ENERGY.Power", "T (°C)", "温度"):
        assert found[name] == values[name]
    assert stack.stored(f"other/{TIME}")["TEMP"] == 2


def test_grafanas_user_cannot_write(stack):
    stack.send(stack.final, row("kept", 1, {"flow": 1.0}))()
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        stack.postgres.query("DELETE FROM dts.series RETURNING id")


def test_a_replayed_fleet_reaches_the_table_and_the_dashboard(stack, running, tmp_path):
    fleet = {"o'pump": ["flow", "forecast"], "meter": ["kW: total"]}
    queries = {each["name"]: each["query"] for each in BOARD["templating"]["list"]}
    history, forecast = (target["rawSql"] for target in BOARD["panels"][0]["targets"])

    def has_forecasts():
        for series, channels in fleet.items():
            listed = [each["left"] for each in stack.ask(queries["channel"], series=series)]
            for channel in listed:
                ahead = stack.ask(forecast, series=series, channel=channel)
                if len(ahead) != stack.config.windows.horizon or None in ahead[0].values():
                    return False
                assert all(at["forecast lo"] <= at["forecast"] <= at["forecast hi"] for at in ahead)
                assert ahead[1]["time"] - ahead[0]["time"] == timedelta(seconds=0.5)
            if len(listed) != len(channels):
                return False
        return True

    with running(stack.config, []), ExitStack() as replays:
        for series, channels in fleet.items():
            times = pd.date_range(TIME, periods=1500, freq="h", name="time")
            values = plant.simulate(len(times))[:, : len(channels)]
            pd.DataFrame(values, times, channels).to_csv(file := tmp_path / f"{series}.csv")
            options = "--bootstrap-servers", stack.topics.address, "--topic", stack.topics.input
            replay = subprocess.Popen(cli("replay", file, *options, "--gaps=0.2", "--live=0.5"))
            replays.enter_context(replay)
            replays.callback(replay.kill)
        stack.until(has_forecasts)

    records = [*stack.topics.records(stack.final), *stack.topics.records(stack.live)]
    rows = (read_output(record.value, stack.config) for record in records)
    best = highest(each for each in rows if each["series"] in fleet)

    def shown(series, channel):
        return {at.pop("time"): at for at in stack.ask(history, series=series, channel=channel)}

    def expected(series, name):
        points = {}
        for each in (each for each in best.values() if each["series"] == series):
            stem = channels_of(each)[name]
            value, measured = each[stem], each[f"{stem}__flag"] == "measured"
            points[datetime.fromisoformat(each["time"][:-1])] = {
                "measured": value if measured else None,
                "estimated": None if measured else value,
                "lo": value if measured else each[f"{stem}__lo"],
                "hi": value if measured else each[f"{stem}__hi"],
            }
        assert all(any(at[key] for at in points.values()) for key in ("measured", "estimated"))
        return points

    assert set(fleet) <= {each["name"] for each in stack.ask(queries["series"])}
    for series, name, column in (
        ("o'pump", "flow", "flow"),
        ("o'pump", "forecast", "forecast__value"),
        ("meter", "kW: total", "kW_x3A_ total"),
    ):
        wanted = expected(series, name)
        stack.until(lambda: shown(series, column) == wanted)  # noqa: B023


def services(**settings):
    command = tool("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"
    env = {"PATH": os.environ["PATH"], "DTS_DATA": "/my/data.csv", **settings}
    return json.loads(subprocess.check_output(command, env=env))["services"]


def test_the_health_check_brings_the_sink_back_after_the_database_was_away(stack):
    stack.send(stack.final, row("patient", 1, {"flow": 1.0}))()
    _, *check = services(GRAFANA_PASSWORD="chosen")["connect"]["healthcheck"]["test"]
    check = [tool(check[0]), *(each.replace(":8083", f":{stack.port}") for each in check[1:])]
    stack.postgres.stop()
    stack.postgres.start()
    stack.send(stack.final, row("patient", 2, {"flow": 2.0}))
    stack.send(stack.live, row("patient", 1, {"flow": 3.0}))

    def is_back():
        time.sleep(1)
        subprocess.run([*check, "--noproxy", "*"], capture_output=True)
        latest = stack.postgres.query("SELECT FROM dts.latest WHERE series = 'patient'")
        return latest and stack.stored(f"patient/{TIME}")["flow"] == 2

    stack.until(is_back)


def test_the_stack_gives_the_recipe_its_topics_and_variables():
    found = services(GRAFANA_PASSWORD="chosen")
    recipe = "".join(file.read_text() for file in RECIPE.glob("*.properties"))
    job = found["job"]["command"]
    assert f"topics={SETTINGS['output']['topic']},{job[job.index('--live-topic') + 1]}\n" in recipe
    assert set(re.findall(r"\$\{env:(\w+)\}", recipe)) <= set(found["connect"]["environment"])
    assert "ports" not in found["postgres"] | found["connect"]


@pytest.mark.parametrize("own", [{}, {"DATABASE_PASSWORD": "another"}])
def test_the_database_has_a_password_that_the_user_chose(own):
    found = services(GRAFANA_PASSWORD="chosen", **own)
    del found["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"]
    settings = [pair for each in found.values() for pair in each.get("environment", {}).items()]
    passwords = {value for name, value in settings if name.endswith("PASSWORD")}
    assert passwords == {own.get("DATABASE_PASSWORD", "chosen")}


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_grafana_knows_the_dashboards_keys_and_its_data_source():
    register_default_plugins()
    understood = json.loads(JSONEncoder().encode(Dashboard.from_json(BOARD)))
    (panel,), (known,) = BOARD["panels"], understood["panels"]
    assert BOARD.keys() <= understood.keys() and panel.keys() <= known.keys()
    assert panel["fieldConfig"]["overrides"] == known["fieldConfig"]["overrides"]
    provisioned = (DEPLOY / "grafana/provisioning/datasources/postgresql.yaml").read_text()
    assert panel["datasource"].items() <= yaml.safe_load(provisioned)["datasources"][0].items()
