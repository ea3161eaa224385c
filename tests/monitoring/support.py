"""Reading metrics as an operator does: from the port, or through a real Prometheus."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from dts_stream.jvm.java import free_port
from tests.services import unavailable

DEPLOY = Path(__file__).parents[2] / "deploy"


def tool(*names):
    """The path of a program, under the first of its names that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or unavailable(
        f"{names[0]} is not on the PATH"
    )


def eventually(check, timeout_s=120):
    """Repeat `check` until it neither fails an assertion nor finds a server missing."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return check()
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def get(url):
    with urlopen(url, timeout=30) as page:
        return page.read().decode()


def scrape(port):
    return list(text_string_to_metric_families(get(f"http://127.0.0.1:{port}/metrics")))


def values(families, name, **labels):
    return sorted(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server(program, *arguments):
    """The address of a Prometheus or Pushgateway, once it is ready."""
    address = f"127.0.0.1:{free_port()}"
    with running(program, f"--web.listen-address={address}", "--log.level=error", *arguments):
        eventually(lambda: get(f"http://{address}/-/ready"))
        yield address


@contextmanager
def prometheus(folder, target, **job):
    """A function that queries a Prometheus which scrapes `target`, with the shipped rules."""
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "prometheus/alerts.yaml")],
        "scrape_configs": [{"job_name": "dts", "static_configs": [{"targets": [target]}], **job}],
    }
    (folder / "prometheus.json").write_text(json.dumps(config))
    arguments = f"--config.file={folder}/prometheus.json", f"--storage.tsdb.path={folder}/tsdb"
    with server(tool("prometheus"), *arguments) as address:

        def query(expr):
            answer = json.loads(get(f"http://{address}/api/v1/query?{urlencode({'query': expr})}"))
            return [float(row["value"][1]) for row in answer["data"]["result"]]

        yield query
