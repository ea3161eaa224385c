"""Needs only torch, numpy, msgspec, safetensors and pytest, if run with `--noconftest`."""

import numpy as np
import pytest
import torch

from dts_stream import plant
from dts_stream.filling import forecast_spans
from dts_stream.model.imputer import Imputer
from tests.model.support import OWN, fill, fit, spans_of, versus_line, with_gaps

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
TRUTH = plant.simulate(1500, 1)


def test_cuda_agrees_with_the_cpu(tmp_path):
    fit(plant.simulate(3000), 200, device="cpu").save(tmp_path)
    gappy, results = with_gaps(TRUTH), []
    for device in ("cpu", "cuda"):
        model, spans = Imputer.load(tmp_path, device=device), spans_of(gappy)
        filled, ahead = fill(model, gappy), forecast_spans(model, spans, 12, 48).estimate
        paths = model.paths(spans.values[:2], spans.start[:2], OWN, 2)
        results.append([filled.value, filled.lo, ahead.value, ahead.hi, paths, model.generate(2)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02)


def test_training_runs_on_cuda():
    model = fit(plant.simulate(3000), 200)
    assert model.device.startswith("cuda")
    assert versus_line(model, TRUTH)[0].max() < 0.85
