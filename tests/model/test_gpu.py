"""Run with `--noconftest`, these need neither Beam nor Kafka."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dts_stream import plant
from dts_stream.filling import fill_spans, forecast_spans
from dts_stream.model import copies, cuda_graphs
from dts_stream.model.imputer import Imputer
from tests.model.support import OWN, fill, fit, pretrained, spans_of, versus_line, with_gaps

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
TRUTH = plant.simulate(1500, 1)


def test_cuda_agrees_with_the_cpu(tmp_path):
    fit(plant.simulate(3000), device="cpu").save(tmp_path)
    gappy, results = with_gaps(TRUTH), []
    for device in ("cpu", "cuda"):
        model, spans = Imputer.load(tmp_path, device=device), spans_of(gappy)
        filled, ahead = fill(model, gappy), forecast_spans(model, spans, 40, 48).estimate
        paths = model.paths(spans.values[:2], spans.start[:2], OWN, 2)
        now = model.nowcast(spans.values, spans.start, np.ones((len(spans), 4), bool), 12)
        results.append([filled.value, filled.lo, ahead.value, ahead.hi, paths, model.generate(2)])
        results[-1] += now.bands, now.ahead.bands
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02)
    assert model.graphs.usable


@pytest.mark.parametrize(("channels", "missing"), [(1, 0.1), (4, 0.6), (27, 0.1)])
def test_a_replayed_graph_fills_other_windows_as_the_cpu_does(channels, missing):
    cpu, cuda = pretrained(channels, "cpu"), pretrained(channels, "cuda")
    for seed, rows in enumerate([1000, 1000, 900, 300]):
        values = np.hstack([plant.simulate(rows, seed + n) for n in range(7)])[:, :channels]
        values[np.random.default_rng(seed).random(values.shape) < missing] = np.nan
        ours, theirs = (fill_spans(m, spans_of(values), 48, True, 12) for m in (cuda, cpu))
        assert not any(ours.fallback)
        np.testing.assert_allclose(ours.estimate.bands, theirs.estimate.bands, atol=0.02)
        np.testing.assert_allclose(ours.estimate.ahead.hi, theirs.estimate.ahead.hi, atol=0.02)
    assert cuda.graphs.usable


def test_copies_are_pinned_and_exact():
    values = with_gaps(TRUTH)
    back = np.empty_like(values)
    copies.download(copies.upload(values, "cuda"), back)
    np.testing.assert_array_equal(back, values)
    assert copies.pins("cuda")


def test_threads_share_the_graphs():
    model, tables = pretrained(4, "cuda"), [with_gaps(TRUTH, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda values: fill(model, values).bands, tables))
    for values, bands in zip(tables, together, strict=True):
        np.testing.assert_allclose(bands, fill(model, values).bands, atol=0.002)
    assert model.graphs.usable


def test_a_graph_that_disagrees_is_not_used(monkeypatch, caplog):
    """Too small a capacity leaves cells out, as a faulty recording might."""
    model, gappy = pretrained(4, "cuda"), with_gaps(TRUTH)
    monkeypatch.setattr(cuda_graphs, "Capacity", lambda *_: (4, 4))
    for _ in range(2):
        found = fill(model, gappy).value
        np.testing.assert_allclose(found, fill(pretrained(4, "cpu"), gappy).value, atol=0.02)
    assert "without CUDA graphs" in caplog.text


def test_fine_tuning_runs_on_cuda():
    model = fit(plant.simulate(3000), 40)
    assert model.device.startswith("cuda") and model.info.training_steps
    assert versus_line(model, TRUTH)[0].max() < 0.85
