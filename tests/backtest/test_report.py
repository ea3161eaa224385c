import json
import shlex
import shutil
import subprocess
import tomllib

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner

from dts_stream import plant
from dts_stream.cli.main import cli
from dts_stream.config import load_config
from dts_stream.model import training
from tests.services import unavailable

NAMES = ["<script>", "</td><img src=x onerror=alert(1)>", r"$\bad{ $", 'a "b" ]\\ {{ 1 }}']
FILE = "it's $(an) export.csv"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """The folder, the terminal's text, and the history that training was given."""
    folder, given = tmp_path_factory.mktemp("evaluate"), []
    times = pd.date_range("2026-01-01", periods=1000, freq="10min", name="<b>when</b>")
    table = pd.DataFrame(plant.simulate(1000), times, NAMES).assign(series="<i>pump</i>")
    table.iloc[100:103, 0] = -9999
    table.to_csv(folder / FILE)
    rules = f"missing = [{{ '{NAMES[2]}' = -7 }}]\nvalid = {{ '{NAMES[2]}' = [-inf, 1e9] }}"
    (folder / "given.toml").write_text(f"[input]\n{rules}\ntime_floor = 2020-01-01")

    def train(history, *arguments, real=training.train, **settings):
        given.extend(history)
        return real(history, *arguments, **settings, max_steps=2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "train", train)
        patch.chdir(folder)
        options = ["--report=r.html", "--json=r.json", "--missing=-9999", "--max-gap=30"]
        options.append("--config=given.toml")
        result = CliRunner().invoke(
            cli, ["evaluate", FILE, *options, f"--kind={NAMES[3]}=gauge:0:"], catch_exceptions=False
        )
    assert result.exit_code == 0, result.output
    return folder, result.stdout, given


def test_training_sees_only_the_earlier_rows(evaluated):
    (series,) = evaluated[2]
    np.testing.assert_array_equal(series.values[:, 1], plant.simulate(1000)[:700, 1])


def test_the_terminal_and_the_json_agree(evaluated):
    folder, text, _ = evaluated
    figures = json.loads((folder / "r.json").read_text())
    assert figures["verdict"] in text
    assert [row["channel"] for row in figures["by_channel"]] == NAMES
    assert [row["ahead"] for row in figures["by_horizon"]] == list(range(1, 13))
    assert f"{figures['by_channel'][0]['model']:.4g}" in text
    assert sum(row["values"] for row in figures["by_gap"]) == figures["overall"]["values"]


def test_the_closing_commands_and_config_can_be_used_as_printed(evaluated):
    folder = evaluated[0]
    page = BeautifulSoup((folder / "r.html").read_text("utf-8"), "html.parser")
    (folder / "dts-stream.toml").write_text(page.find(id="config").text, "utf-8")
    config = load_config(folder / "dts-stream.toml")
    assert (config.windows.max_gap, config.input.missing, config.channels[NAMES[3]].min) == (
        30,
        ({NAMES[2]: -7}, -9999),
        0,
    )
    given = load_config(folder / "given.toml").input
    assert (config.input.valid, config.input.time_floor) == (given.valid, given.time_floor)
    optional = page.find(id="config").text.replace("# time", "time")
    assert tomllib.loads(optional)["input"]["time"] == "<b>when</b>"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train, run = (
            cli.get_command(None, words[1]).make_context(words[1], words[2:]).params
            for words in map(shlex.split, page.find(id="commands").text.splitlines())
        )
    assert (train["files"][0].name, train["missing"]) == (FILE, ("-9999",))
    assert run["model"] == (str(train["out"]),)


@pytest.mark.browser
def test_in_a_browser_the_pictures_load_and_names_stay_text(evaluated, tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not browser:
        unavailable("needs Chromium")
    # The page may run no script, so one in a frame around it reads what the browser made of it.
    (tmp_path / "frame.html").write_text(
        f"""<iframe src="{(evaluated[0] / "r.html").as_uri()}" onload="
        const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
        document.body.textContent = JSON.stringify({{
            first: all('h1')[0].innerText, rows: all('tbody th').map(cell => cell.innerText),
            injected: all('script, b, [onerror], [href]').length,
            images: all('img').map(image => image.src.startsWith('data:') && image.naturalWidth),
        }})"></iframe>"""
    )
    flags = (
        "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking "
        "--disable-component-update --allow-file-access-from-files --dump-dom"
    )
    offline, profile = (
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    )
    command = [browser, *flags.split(), offline, profile, (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    seen = json.loads(BeautifulSoup(dom, "html.parser").body.text)
    assert seen["first"].startswith("dts-stream")
    assert (seen["rows"][:4], seen["injected"]) == (NAMES, 0)
    assert len(seen["images"]) == 10
    assert all(seen["images"])
