"""A real PostgreSQL and a real Kafka Connect on loopback, set up by the files in deploy/connect."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from psycopg.rows import dict_row

from dts_stream.jvm.java import LOGGER, Jvm, fetch, free_port, missing_tools
from tests.monitoring.support import DEPLOY
from tests.services import unavailable
from tests.stream.checks import eventually

RECIPE = DEPLOY / "connect"
CONNECT = ("org.apache.kafka:connect-runtime:4.2.0", "org.apache.kafka:connect-json:4.2.0", *LOGGER)
SINK = ("io.debezium:debezium-connector-jdbc:3.4.0.Final",)
PASSWORDS = {"dts_writer": "it's $a \\ writer", "dts_reader": "a reader"}


class Postgres:
    def __init__(self, stack: ExitStack):
        found = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        self._bin = Path(found or unavailable("PostgreSQL is not installed")).resolve().parent
        # The server refuses to run as root, and another user cannot enter pytest's folders.
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dts-postgres-"))
        self._as = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
        if self._as:
            shutil.chown(self._folder, "nobody")
        self.port, self._data = free_port(), f"{self._folder}/data"
        options = "--auth-local=trust", "--auth-host=scram-sha-256", "--username=postgres"
        command = [self._bin / "initdb", *options, "--no-sync", "-EUTF8", "--no-locale", self._data]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()
        stack.callback(self.stop)

    def start(self):
        where = "-h", "127.0.0.1", "-p", str(self.port), "-k", self._folder
        command = [self._bin / "postgres", "-F", "-D", self._data, *where]
        self._server = subprocess.Popen(command, **self._as)
        eventually(lambda: self._client("pg_isready", "--quiet").returncode == 0)

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def set_up(self):
        env = {"DTS_DATABASE_PASSWORD": PASSWORDS["dts_writer"]}
        env["DTS_READER_PASSWORD"] = PASSWORDS["dts_reader"]
        self._client("psql", "--quiet", "--file", RECIPE / "setup.sql", env=env).check_returncode()

    def query(self, sql, *parameters):
        """As Grafana's user. No rows until the sink has made the table."""
        login = {"user": "dts_reader", "password": PASSWORDS["dts_reader"], "dbname": "postgres"}
        with psycopg.connect(host="127.0.0.1", port=self.port, **login) as connection:
            try:
                cursor = connection.cursor(row_factory=dict_row)
                return cursor.execute(sql, parameters or None).fetchall()
            except psycopg.errors.UndefinedTable:
                return []

    def _client(self, name, *arguments, env=None):
        where = "-h", self._folder, "-p", str(self.port), "-U", "postgres"
        return subprocess.run([self._bin / name, *where, *arguments], env=os.environ | (env or {}))


def start_connect(folder, kafka, postgres, port, final_topic, live_topic):
    """Only the topics, the groups, a folder and the port differ from the recipe."""
    if missing := missing_tools(CONNECT):
        unavailable(f"no Kafka Connect: {missing}")
    (plugins := folder / "plugins").joinpath("jdbc").mkdir(parents=True)
    for jar in fetch(SINK).iterdir():
        if not jar.name.startswith("jackson-"):  # the worker has its own, and the two would clash
            (plugins / "jdbc" / jar.name).symlink_to(jar)
    changes = {
        "filled-rows": final_topic,
        "live-series": live_topic,
        "/kafka/connect": str(plugins),
        ":8083": f":{port}",
    }
    files = [folder / f"{name}.properties" for name in ("worker", "series", "latest")]
    for file in files:
        text = (RECIPE / file.name).read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        file.write_text(f"{text}consumer.override.group.id={live_topic}-{file.stem}\n")
    env = {
        "DTS_KAFKA": kafka,
        "DTS_DATABASE_URL": f"jdbc:postgresql://127.0.0.1:{postgres.port}/postgres",
        "DTS_DATABASE_PASSWORD": PASSWORDS["dts_writer"],
    }
    # Times must come out in UTC, wherever the worker stands.
    options = (
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-Duser.timezone=Asia/Tokyo",
    )
    main = "org.apache.kafka.connect.cli.ConnectStandalone"
    return Jvm([fetch(CONNECT)], [*options, main, *map(str, files)], folder / "connect.log", env)
