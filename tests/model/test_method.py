import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.fx.experimental.proxy_tensor import make_fx

from dts_stream import plant
from dts_stream.filling import fill_spans
from dts_stream.model.chain import Capacity, Chain
from dts_stream.model.cuda_graphs import capacity_of
from dts_stream.model.folder import PAPER, Shape
from dts_stream.model.frame import Frame
from dts_stream.model.imputer import Imputer
from dts_stream.model.network import synthesis
from dts_stream.model.network.denoiser import Denoiser
from dts_stream.model.prior import autoregression, statistics
from dts_stream.model.prior.prior import Prior
from dts_stream.model.sampling import diffusion
from dts_stream.model.sampling.guidance import GradientGuidance, PriorGuidance
from dts_stream.model.span import CORE, GRAIN, LIVE, PAST
from dts_stream.model.tensors import extend_root
from dts_stream.windows.batch import Spans
from tests.model.support import LAYOUT, fit, pretrained, spans_of, with_gaps

GAPPY = with_gaps(plant.simulate(400, 3))


@pytest.fixture(scope="module")
def paper():
    small = replace(PAPER, shape=Shape(48, 1, 32, 2, 2, 1, 2, "silu"), steps=20)
    return fit(plant.simulate(3000), 150, preset=small)


@pytest.fixture
def gaussian():
    """A small prior, some gaps (the last steps among them), and its covariance written out."""
    torch.manual_seed(0)
    taps = 0.02 * torch.randn(2, 2, autoregression.LAGS + 1)
    taps[..., 0] = torch.tensor([[1.0, -0.7], [0.0, 1.0]])
    operators, sigma = autoregression.unroll(taps[None], 12), 0.5 + torch.rand(1, 2, 12)
    observed = torch.rand(1, 2, 12) < 0.6
    observed[..., 9:] = False
    root = autoregression.by_channel(
        autoregression.by_time(sigma).T * operators.colour[0], 2
    ).flatten(1)
    return operators, sigma, observed, root.T @ root


@pytest.mark.parametrize("unknowns", [20, 2])
def test_prior_guidance_is_the_gaussian_conditional(gaussian, monkeypatch, unknowns):
    monkeypatch.setattr("dts_stream.model.sampling.unknowns._UNKNOWNS_A_BLOCK", unknowns)
    operators, sigma, observed, covariance = gaussian
    seen = observed.flatten()
    gain = covariance[:, seen] @ covariance[seen][:, seen].inverse()
    prediction, measured = torch.randn(2, 1, 2, 12)
    guidance = PriorGuidance(operators, sigma, observed[..., :10])
    guided = prediction + guidance.guide(prediction, measured)
    expected = prediction.flatten() + gain @ (measured - prediction)[observed]
    torch.testing.assert_close(guided.flatten(), expected, atol=1e-3, rtol=0)
    assert (guided - measured)[observed].abs().max() < 1e-6 < (prediction - measured).abs().min()

    draws = PriorGuidance(
        operators, sigma.expand(8000, -1, -1), observed[..., :10].expand(8000, -1, -1)
    )
    noise = draws.noise(torch.randn(8000, 2, 12)).flatten(1)
    torch.testing.assert_close(
        noise.T.cov(), covariance - gain @ covariance[seen], atol=0.1, rtol=0.1
    )


@pytest.mark.parametrize("inference", [False, True])
def test_a_large_matrix_is_inverted_by_blocks_and_fails_alone(inference):
    torch.manual_seed(0)
    factors = torch.randn(3, 157, 300)
    matrices = factors @ factors.mT / 300
    matrices[2, 150, 150] = -1
    root = torch.zeros_like(matrices)
    with torch.inference_mode(inference):
        for top, stop in pairwise([0, 40, 110, 157]):
            failed = extend_root(root[:, :stop, :stop], matrices[:, :stop, top:stop])
    assert failed.tolist() == [False, False, True]
    # NumPy's, as torch's batched inverse of this size fails once its thread count has been set.
    np.testing.assert_allclose((root.mT @ root)[:2], np.linalg.inv(matrices[:2].numpy()), atol=1e-3)


def test_a_batch_of_whole_grains_is_filled_as_any_other():
    model, spans = pretrained(), spans_of(with_gaps(plant.simulate(2400, 3)))
    whole, odd = (
        fill_spans(model, Spans(LAYOUT, spans.start[:n], spans.values[:n]), 48, horizon=12).estimate
        for n in (2 * GRAIN, 5)
    )
    np.testing.assert_allclose(whole.bands[:, :5], odd.bands, atol=0.002)
    np.testing.assert_allclose(whole.ahead.bands[:, :5], odd.ahead.bands, atol=0.002)


def test_prior_guidance_has_the_true_gradient_in_the_volatility(gaussian):
    operators, sigma, observed, _ = gaussian
    prediction, measured, direction = torch.randn(3, 1, 2, 12)

    def outcome(size):
        return (
            PriorGuidance(operators, size, observed[..., :10])
            .guide(prediction, measured)
            .square()
            .sum()
        )

    (gradient,) = torch.autograd.grad(outcome(sigma.requires_grad_()), sigma)
    slope = (outcome(sigma + 0.01 * direction) - outcome(sigma - 0.01 * direction)) / 0.02
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=0.03)


def test_gradient_guidance_lowers_the_error_on_measured_values(paper):
    torch.manual_seed(0)
    model, level = paper.model, torch.tensor([0.95])
    measured = model.scaled(torch.from_numpy(plant.simulate(48 * 8, 2)).view(8, 48, 4).mT)
    observed, state = torch.rand(measured.shape) < 0.5, torch.randn(measured.shape)

    def error(eta, gamma):
        rule = GradientGuidance(model.denoise, measured, observed, lambda: state, eta, gamma)
        rule(state, level)
        return (model.denoise(state + rule.moved, level) - measured)[observed].square().mean()

    assert error(0.2, 0.01) < error(0.05, 0.01) < error(0, 0.01)
    assert error(0.05, 0.01) < error(0.05, 100)


def test_the_sampler_recovers_a_known_distribution():
    torch.manual_seed(0)

    def ideal(state, level):
        share = diffusion.signal_share(level)
        return 2 + share.sqrt() * 0.25 / (share * 0.25 + 1 - share) * (state - share.sqrt() * 2)

    levels = np.linspace(1, 0.002, 500).tolist()
    for noise in (None, lambda: torch.randn(1, 1, 20_000)):
        drawn = diffusion.sample(ideal, torch.randn(1, 1, 20_000), levels, noise)
        assert (drawn.mean(), drawn.std()) == pytest.approx((2, 0.5), abs=0.02)


def test_the_synthesis_layers_keep_a_cubic_and_the_strongest_waves():
    time = torch.arange(64) / 64
    cubic, weak = 1 + time - 3 * time**3, 0.01 * (2 * torch.pi * 20 * time).sin()
    waves = sum((2 * torch.pi * cycles * time + cycles).sin() for cycles in (4, 7, 11))
    torch.testing.assert_close(synthesis.trend_of(cubic), cubic)
    torch.testing.assert_close(synthesis.season_of(waves + weak), waves, atol=1e-4, rtol=0)


def test_the_paper_preset_fills_alike_in_any_batch_and_after_saving(paper, tmp_path):
    spans = spans_of(GAPPY)
    together = fill_spans(paper, spans, 48, parts=True).estimate
    np.testing.assert_allclose(together.parts.sum(-1), together.value)
    assert together.strength.min() > 0
    paper.save(tmp_path / "paper")
    one = Spans(LAYOUT, spans.start[2:3], spans.values[2:3])
    alone = fill_spans(Imputer.load(tmp_path / "paper"), one, 48).estimate
    np.testing.assert_allclose(alone.value[0], together.value[2], rtol=1e-3)


def test_the_paper_preset_learns_the_data(paper):
    windows, history = paper.generate(64), plant.simulate(3000)
    assert windows.shape == (64, 48, 4)
    assert (np.abs(windows.mean((0, 1)) - history.mean(0)) < history.std(0)).all()
    assert np.corrcoef(windows[..., 0].ravel(), windows[..., 1].ravel())[0, 1] < -0.5


def test_one_denoiser_serves_the_fill_and_every_step_of_a_sample(imputer, monkeypatch):
    levels, forward = [], Denoiser.forward

    def watched(self, encoding, guidance, level, state):
        levels.append(round(level.item(), 2))
        return forward(self, encoding, guidance, level, state)

    monkeypatch.setattr(Denoiser, "forward", watched)
    spans = spans_of(GAPPY[:240])
    fill_spans(imputer, spans, 48)
    assert levels == [1]
    imputer.paths(spans.values, spans.start, LAYOUT.own, 1)
    assert len(set(levels)) == imputer.info.recipe.steps and min(levels) < 0.3


def chain_of(imputer, truth):
    """With steps 12 to 28 of each core hidden; and those cells' truth."""
    spans, (group,) = spans_of(truth), imputer.model.each_group()
    _, values, start = imputer._inputs(spans.values, spans.start, LAYOUT.context, slice(8, 40))
    hidden = values.clone()
    hidden[..., PAST + 12 : PAST + 28] = torch.nan
    frame = Frame.of(hidden, start, group.prior)
    chain = Chain(imputer.model.denoiser, group, frame, torch.arange(CORE) < LIVE)
    return chain, (frame.to_local(values[..., PAST:]) - frame.core).take(chain.cells.index)


def test_the_denoiser_errs_less_as_the_noise_falls_and_knows_by_how_much(imputer):
    torch.manual_seed(0)
    chain, truth = chain_of(imputer, plant.simulate(3000, 4))
    clean, errors = (truth - chain.centre) / chain.spread, []
    for level in torch.tensor([[1.0], [0.7], [0.4], [0.1]]):
        noise = chain.noise(torch.randn_like(chain.encoding.given.mean))
        median, (down, up), _ = chain.denoise(diffusion.add_noise(clean, noise, level), level)
        errors.append((median - truth).abs().mean())
        assert 0.8 < ((median - down <= truth) & (truth <= median + up)).float().mean() < 0.97
        if level == 1:
            torch.testing.assert_close(median, chain.centre, atol=1e-3, rtol=0)
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 4


def test_the_prior_recovers_a_known_autoregression():
    taps = autoregression.random_walk(2, 1.0)
    taps[0, 1, 0], taps[1, 1, 1] = -0.7, -0.5
    torch.manual_seed(0)
    values = autoregression.simulate(taps, torch.randn(1, 2, 8000))[0].T.double().numpy()
    zeros = np.zeros(len(values), int)
    record = statistics.Record(values, np.arange(len(values)), zeros, zeros, zeros == 0)
    found = statistics.fit(record, np.zeros(2), np.ones(2), 1000, 8000).taps
    torch.testing.assert_close(
        found / found[..., 0].diagonal()[:, None, None], taps, atol=0.07, rtol=0
    )


@pytest.mark.parametrize("step_ms", [420_000, 600_000, 3_600_000])
def test_the_profile_is_the_mean_day_whatever_the_drift(step_ms):
    step = 12_345 + np.arange(30 * 86_400_000 // step_ms)
    day = np.sin(2 * np.pi * step * step_ms / 86_400_000 + 1)
    zeros = np.zeros(len(step), int)
    record = statistics.Record((day + 0.01 * step)[:, None], step, zeros, zeros, zeros == 0)
    prior = Prior([statistics.fit(record, np.zeros(1), np.ones(1), step_ms, 100)])
    prior.prepare()
    np.testing.assert_allclose(
        prior.usual(torch.tensor(step[50:51]))[0, 0], day[50 : 50 + CORE], atol=0.03
    )


def test_a_whole_pass_is_one_graph_that_serves_any_batch_within_its_capacity(imputer):
    """What a GPU needs, as far as a CPU can show it. Tracing fails if the host reads a value."""
    model, places = imputer.model, [slice(8, 40), slice(56, 68)]
    tables = with_gaps(plant.simulate(400, 1)), with_gaps(plant.simulate(400, 2), seed=1)
    tables[1][:210], tables[1][-30:] = np.nan, np.nan
    inputs = [imputer._inputs(s.values, s.start, 192, places[0]) for s in map(spans_of, tables)]
    bounds = [capacity_of(spans, imputer.info.groups, places) for spans, *_ in inputs]
    capacity = Capacity(*np.max(bounds, axis=0).tolist())

    def bands(values, start, capacity=capacity):
        results = model.estimate.__wrapped__(model, values, start, places, True, None, capacity)
        return [result.bands for result in results]

    graph = make_fx(lambda values, start: bands(values, start))(*inputs[0][1:])
    assert not re.search("nonzero|unique|_local_scalar|lift_fresh", graph.code)
    for (_, values, start), bound in zip(inputs, bounds, strict=True):
        plain = bands(values, start, None)
        torch.testing.assert_close(graph(values, start), plain, atol=1e-3, rtol=0)
        torch.testing.assert_close(bands(values, start, bound), plain, atol=1e-3, rtol=0)


def test_the_model_keeps_to_its_device(imputer):
    spans = spans_of(GAPPY)
    expected = fill_spans(imputer, spans, 48, True, 12).estimate
    with torch.device("meta"):  # where a tensor lands that is made with no device
        found = fill_spans(imputer, spans, 48, True, 12).estimate
    np.testing.assert_array_equal(found.value, expected.value)


def test_a_failed_factorisation_falls_back_to_the_line(imputer, monkeypatch):
    monkeypatch.setattr("dts_stream.model.sampling.unknowns._JITTER", -2.0)
    assert all(fill_spans(imputer, spans_of(GAPPY), 48).fallback)
