import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from dts_stream import plant
from dts_stream.filling import fill_spans
from dts_stream.model import diffusion, network, prior
from dts_stream.model.folder import PAPER, Shape
from dts_stream.model.guidance import GradientGuidance, PriorGuidance
from dts_stream.model.imputer import Imputer
from dts_stream.windows.batch import Spans
from tests.model.support import LAYOUT, fill, fit, spans_of, with_gaps

GAPPY = with_gaps(plant.simulate(400, 3))


@pytest.fixture(scope="module")
def paper():
    small = replace(PAPER, shape=Shape(48, 1, 32, 2, 2, 1, 2), steps=20)
    return fit(plant.simulate(3000), 150, preset=small)


@pytest.fixture
def gaussian():
    """A small prior, some gaps (the last steps among them), and its covariance written out."""
    torch.manual_seed(0)
    taps = 0.02 * torch.randn(2, 2, prior.LAGS + 1)
    taps[..., 0] = torch.tensor([[1.0, -0.7], [0.0, 1.0]])
    operators, sigma = prior.unroll(taps, 12), 0.5 + torch.rand(1, 2, 12)
    observed = torch.rand(1, 2, 12) < 0.6
    observed[..., 9:] = False
    root = prior.by_channel(prior.by_time(sigma).T * operators.colour, 2).flatten(1)
    return operators, sigma, observed, root.T @ root


@pytest.mark.parametrize("unknowns", [20, 2])
def test_prior_guidance_is_the_gaussian_conditional(gaussian, monkeypatch, unknowns):
    monkeypatch.setattr("dts_stream.model.unknowns._UNKNOWNS_A_SLAB", unknowns)
    operators, sigma, observed, covariance = gaussian
    seen = observed.flatten()
    gain = covariance[:, seen] @ covariance[seen][:, seen].inverse()
    prediction, measured = torch.randn(2, 1, 2, 12)
    guidance = PriorGuidance(operators, sigma, observed)
    guided = prediction + guidance.guide(prediction, measured)
    expected = prediction.flatten() + gain @ (measured - prediction)[observed]
    torch.testing.assert_close(guided.flatten(), expected, atol=1e-3, rtol=0)
    assert (guided - measured)[observed].abs().max() < 1e-6 < (prediction - measured).abs().min()

    draws = PriorGuidance(operators, sigma.expand(8000, -1, -1), observed.expand(8000, -1, -1))
    noise = draws.noise(torch.randn(8000, 2, 12)).flatten(1)
    torch.testing.assert_close(
        noise.T.cov(), covariance - gain @ covariance[seen], atol=0.1, rtol=0.1
    )


def test_prior_guidance_has_the_true_gradient_in_the_volatility(gaussian):
    operators, sigma, observed, _ = gaussian
    prediction, measured, direction = torch.randn(3, 1, 2, 12)

    def outcome(size):
        return PriorGuidance(operators, size, observed).guide(prediction, measured).square().sum()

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
    torch.testing.assert_close(network.trend_of(cubic), cubic)
    torch.testing.assert_close(network.season_of(waves + weak), waves, atol=1e-4, rtol=0)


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


def test_the_model_keeps_to_its_device_and_never_waits_for_it_in_the_sampler(imputer, monkeypatch):
    """What a GPU needs, as far as a CPU can show it."""
    operations, sample = set(), diffusion.sample

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    def watched(*given):
        with Watch():
            return sample(*given)

    spans = spans_of(GAPPY)
    expected = fill_spans(imputer, spans, 48, True, 12).estimate
    monkeypatch.setattr(diffusion, "sample", watched)
    with torch.device("meta"):  # where a tensor lands that is made with no device
        found = fill_spans(imputer, spans, 48, True, 12).estimate
    np.testing.assert_array_equal(found.value, expected.value)
    assert "index_select" in operations
    assert not operations & {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "_unique2"}


def test_the_default_takes_two_guided_steps(imputer, monkeypatch):
    calls, guide = [], PriorGuidance.guide
    monkeypatch.setattr(PriorGuidance, "guide", lambda *given: calls.append(1) or guide(*given))
    fill(imputer, GAPPY)
    assert len(calls) == 2
