import re
from pathlib import Path

import pytest

from dts_stream.config import Config, load_config

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["configuration.md", "messages.md", "fleets.md", "formats.md"])
def test_the_example_settings_load(page, tmp_path):
    (example,) = re.findall(r"```toml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (tmp_path / "dts.toml").write_text(example)
    assert load_config(tmp_path / "dts.toml") != Config()


@pytest.mark.parametrize("section", ["windows", "input", "output", "kafka", "limits"])
def test_every_setting_is_documented(section):
    text = (DOCS / "configuration.md").read_text().split(f"## {section}\n")[1].split("\n## ")[0]
    assert [k for k in getattr(Config(), section).__struct_fields__ if f"`{k}`" not in text] == []
