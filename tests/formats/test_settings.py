import re

import pytest

from dts_stream.config import load_config
from dts_stream.errors import DtsError

FAULTS = {
    'input.format = "xml"': 'input.format is "xml", but must be one of "avro", "influx", "json"',
    'channels.gas.kind = "meter"': 'channels.gas.kind is "meter", but must be one of "angle", ',
    'windows.window = "big"': 'windows.window is "big", but must be a whole number',
    "windows.window = 0": "windows: window is 0, but must be from 1 to 4096",
    "limits.nesting = 1": "limits.nesting is 1, but must be a whole number at least 3 and at most",
    "input.valid.temp = [1]": "input.valid.temp is [1], but must be [a number, a number]",
    "input.missing = 85": "input.missing is 85, but must be a list, each item a number or a table",
    "windows.horizont = 3": "windows.horizont is unknown; the choices are window, lookahead, ",
    "window.horizon = 3": "window is unknown; the choices are windows, channels, ",
    "channels.rh = { min = 9, max = 1 }": "channels.rh: min is 9.0, but must be below max, 1.0",
    'registry.token = "hunter2"': "registry.token is not valid, but must be a table with keys",
    'registry.url = "https://me:hunter2@registry"': "registry: url must hold no login",
    'registry.url = "registry:8081"': "registry: url must be like https://",
    'kafka.password = "hunter2"': "kafka.password is not valid, but must be a table with keys",
}


@pytest.mark.parametrize("setting", FAULTS)
def test_a_bad_setting_is_named_with_its_value_and_the_choices(setting, tmp_path):
    (tmp_path / "dts.toml").write_text(setting)
    with pytest.raises(DtsError, match=re.escape(FAULTS[setting])):
        load_config(tmp_path / "dts.toml")
