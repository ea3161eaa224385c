"""A real Prometheus watches `dts-stream run`, which reads from a real Kafka."""

import json
import re
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from kafka import KafkaProducer

from dts_stream import plant
from dts_stream.jvm import flink
from dts_stream.jvm.java import free_port, missing_tools
from tests.monitoring.support import DEPLOY, eventually, prometheus, running
from tests.services import unavailable

pytestmark = [pytest.mark.monitoring, pytest.mark.kafka]

SERIES, STEPS, SENTINEL = 8, 320, -9999.0
CONFIG = f"input.missing = [{SENTINEL}]\nmetrics.audit_share = 1.0\nwindows.horizon = 1\n"


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel.get("targets", [])):
        yield re.sub(r"\$__\w+", "10m", target["expr"]).replace("$group", "watched.*")


class Pipeline:
    def __init__(self, process, send, query):
        self._process, self._send, self.query = process, send, query
        self.steps = self.messages = 0

    def total(self, selector):
        if self._process.poll() is not None:
            pytest.fail(f"dts-stream run ended with status {self._process.returncode}")
        return sum(self.query(selector))

    def send(self, series, step, row):
        reading = {"series": f"pump-{series}", "time": (plant.FIRST_STEP + step) * plant.STEP_MS}
        reading |= {name: x for name, x in zip(plant.CHANNELS, row, strict=True) if not np.isnan(x)}
        self.send_bytes(json.dumps(reading).encode(), reading["series"].encode())

    def send_bytes(self, value, key=None):
        self._send(value, key)
        self.messages += 1

    def feed(self, change=lambda rows, rng: rows):
        """Send each series' next steps, a tenth of the values hidden, and wait for the windows."""
        rng = np.random.default_rng(self.steps)
        for series in range(SERIES):
            rows = change(plant.simulate(5 * STEPS, series + 1)[self.steps :][:STEPS], rng)
            for step, row in enumerate(np.where(rng.random(rows.shape) < 0.1, np.nan, rows)):
                if step != STEPS - 40:
                    self.send(series, self.steps + step, row)
        self.steps += STEPS
        eventually(self.settled)

    def report_now(self):
        """A further series, whose reading for the present step comes after its estimate."""
        rows, now = plant.simulate(40), int(time.time() * 1000 // plant.STEP_MS) - plant.FIRST_STEP
        for step in (*range(-37, 0), 1, 2):
            self.send(SERIES, now + step, rows[step - 3])

        def has_gone_out():
            assert self.total('dts_live_wait_seconds_count{step="missed"}')

        eventually(has_gone_out)
        self.send(SERIES, now, rows[-3])

    def settled(self):
        assert self.total("dts_messages_total") == self.messages
        windows = self.total("dts_windows_total")
        assert windows >= SERIES * (self.steps // 32 - 2)
        assert self.total("dts_window_latency_seconds_count") == windows


@pytest.fixture
def pipeline(request, kafka, new_topic, model_dir, tmp_path):
    runner = getattr(request, "param", "embedded")
    if runner == "flink" and (missing := missing_tools(flink.ARTIFACTS)):
        unavailable(missing)
    (tmp_path / "config.toml").write_text(CONFIG)
    topic, port = new_topic(2), free_port()
    options = {
        "model": model_dir,
        "config": tmp_path / "config.toml",
        "bootstrap-servers": kafka,
        "input-topic": topic,
        "output-topic": new_topic(),
        "dead-letter-topic": new_topic(),
        "live-topic": new_topic(),
        "group": f"watched-{topic}",
        "metrics-port": port,
        "runner": runner,
    }
    command = sys.executable, "-m", "dts_stream", "run", *(f"--{k}={v}" for k, v in options.items())
    with (
        running(*command) as process,
        prometheus(tmp_path, f"127.0.0.1:{port}") as query,
        closing(KafkaProducer(bootstrap_servers=kafka)) as producer,
    ):
        watched = Pipeline(process, lambda value, key: producer.send(topic, value, key), query)

        def scraped():
            assert watched.total("dts_heartbeat_timestamp_seconds")

        eventually(scraped, timeout_s=240)
        yield watched


@pytest.mark.parametrize(
    "pipeline", ["embedded", pytest.param("flink", marks=pytest.mark.flink)], indirect=True
)
def test_every_panel_and_alert_has_data_from_a_running_pipeline(pipeline):
    for _ in range(2):
        pipeline.feed()
        pipeline.send_bytes(b"not JSON")
        pipeline.send(0, pipeline.steps - 40, [SENTINEL, 4.5, 11.0, 45.0])

    pipeline.report_now()

    def check():
        pipeline.settled()
        for expr in dashboard_queries():
            answer = pipeline.query(expr)
            assert answer and np.isfinite(answer).all(), expr
        for name in re.findall(r"dts_\w+", (DEPLOY / "prometheus/alerts.yaml").read_text()):
            assert pipeline.query(name), name
        # Most series exist from the start, at zero, so having data does not show that they are fed.
        assert pipeline.total("dts_dead_letters_total") == 2
        assert pipeline.total('dts_rejected_values_total{reason="sentinel"}') == 2
        assert pipeline.total("dts_late_readings_total") > 0
        assert pipeline.total('dts_series{state="live"}') == SERIES + 1
        assert pipeline.total("dts_readings_total") > 3 * pipeline.messages
        assert pipeline.total('dts_values_total{flag="imputed"}') > 0
        assert pipeline.total("dts_guidance_strength_sum") > 0
        assert min(pipeline.query("sum by (stage) (dts_stage_seconds_sum)")) > 0

    eventually(check, timeout_s=60)


def test_a_drifted_stream_moves_the_audit(pipeline):
    def wander(rows, rng):
        """The channels lose their cycles and their ties to each other."""
        return rows[0] + rng.normal(0, rows.std(axis=0) / 4, rows.shape).cumsum(axis=0)

    def errors_after(*change):
        for _ in range(2):
            pipeline.feed(*change)
        methods = "model", "linear"
        return np.array([pipeline.total(f'dts_audit_error_total{{method="{m}"}}') for m in methods])

    before = errors_after()
    after = errors_after(wander) - before
    assert before[0] / before[1] < 0.8
    # On a random walk the model draws with the line. Some windows still hold earlier rows.
    assert after[0] / after[1] > 0.9
