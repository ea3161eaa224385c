"""Users keep their model folders. If this fails, raise FORMAT and go on reading the old one."""

import zlib

import msgspec
import numpy as np
import safetensors.numpy

from dts_stream.filling import fill_spans
from dts_stream.model import folder
from dts_stream.model.imputer import Imputer, build
from tests.model.support import spans_of

INFO = b"""{
  "format": 1, "step_ms": 600000, "context": 152, "groups": [[0, 1]],
  "columns": [{"name": "a", "centre": 1, "scale": 2}, {"name": "b", "centre": 0, "scale": 1}],
  "recipe": {"preset": "default", "steps": 2, "eta": 1, "gamma": 0, "fourier": 1, "shape": {
    "length": 72, "patch": 12, "width": 32, "heads": 1, "expand": 2,
    "encoder_blocks": 1, "decoder_blocks": 1}}
}"""
# Values, lo and hi, recorded at release.
FILL = [0.691931, 0.180627, 0.354815, -0.180814, 0.92015, 0.564692]
FORECAST = [0.386553, 0.076182, 0.704447]


def test_a_folder_of_format_1_keeps_its_meaning(tmp_path):
    info = msgspec.json.decode(INFO, type=folder.ModelInfo)
    tensors = {}
    for name, blank in build(info).state_dict().items():
        wave = np.sin(np.arange(blank.numel()) ** 1.5 + zlib.crc32(name.encode()) % 1000)
        # Weights are made up from their names; what training fits in closed form stays near blank.
        fitted = name.startswith("groups")
        tensors[name] = (blank.numpy() * fitted + 0.02 * wave.reshape(blank.shape)).astype("f")
    tensors["groups.0.taps"][..., 0] += np.eye(2)
    tensors["groups.0.framer.typical"][:] = 0.1
    weights = safetensors.numpy.save(tensors)
    folder.write_folder(tmp_path, info.signed(weights), weights)

    values = np.sin(np.arange(240)[:, None] / [5, 7])
    values[200:206, 0] = np.nan
    estimate = fill_spans(Imputer.load(tmp_path), spans_of(values), 48, horizon=12).estimate
    np.testing.assert_allclose(estimate.bands[:, 0, [8, 11], 0].ravel(), FILL, atol=1e-4)
    np.testing.assert_allclose(estimate.ahead.bands[:, 0, 11, 1], FORECAST, atol=1e-4)
