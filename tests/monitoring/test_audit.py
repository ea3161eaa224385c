import numpy as np
import pytest

from dts_stream import plant
from dts_stream.config.channels import ChannelConfig
from dts_stream.config.windows import WindowConfig
from dts_stream.model.training import train
from dts_stream.monitoring import audit, metrics
from dts_stream.windows.batch import Layout, Series, Spans
from tests.monitoring.support import values

CONFIG = WindowConfig()


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(audit, "BATCH_WINDOWS", 1)


@pytest.fixture
def spans(imputer):
    layout = Layout.of(CONFIG, imputer.info.context)
    rows = plant.simulate(6000, seed=1)
    first = np.arange(10, 180) * layout.window - plant.FIRST_STEP % layout.window
    index = first[:, None] + np.arange(layout.span) - layout.context
    return Spans(layout, plant.FIRST_STEP + first, rows[index])


def audited(imputer, *batches, share=1.0):
    """The values hidden, those covered, our error and the line's."""
    metrics.reset()
    auditor = audit.Auditor(share)
    metrics.model("pump", imputer.info.id, "cpu", imputer.info.channels)
    for batch in batches:
        auditor.choose("pump", imputer, batch, CONFIG.max_gap)
        auditor.audit()
    return [
        sum(values(metrics.collect(), f"dts_audit_{name}_total", **labels))
        for name, labels in [
            ("values", {}),
            ("covered", {}),
            ("error", {"method": "model"}),
            ("error", {"method": "linear"}),
        ]
    ]


def test_the_audit_scores_the_model_and_leaves_the_windows_alone(imputer, spans):
    before = spans.values.copy()
    hidden, covered, ours, line = audited(imputer, spans)
    assert np.array_equal(spans.values, before)
    assert 0 < ours < line
    assert 0.75 < covered / hidden < 1


def test_the_share_is_the_same_windows_however_they_are_batched(imputer, spans):
    parts = [Spans(spans.layout, spans.start[i::3], spans.values[i::3]) for i in range(3)]
    whole = audited(imputer, spans, share=0.25)
    assert audited(imputer, *parts, share=0.25) == pytest.approx(whole, rel=1e-2)
    assert 0.1 < whole[0] / audited(imputer, spans)[0] < 0.4
    assert audited(imputer, spans, share=0) == [0, 0, 0, 0]


def test_flat_absent_and_huge_channels_leave_the_totals_finite(imputer, spans):
    spans.values[..., 0], spans.values[..., 1] = 0.1, np.nan
    spans.values[::2, :, 2] *= 1e300
    assert np.isfinite(audited(imputer, spans)).all()
    counts = [
        values(metrics.collect(), "dts_audit_values_total", channel=c) for c in plant.CHANNELS
    ]
    assert counts[0] == counts[1] == [0] != counts[3]


def test_small_batches_gather_into_one_model_call(imputer, spans, monkeypatch):
    singles = [Spans(spans.layout, spans.start[[i]], spans.values[[i]]) for i in range(9)]
    expected = audited(imputer, *singles)
    monkeypatch.setattr(audit, "BATCH_WINDOWS", 8)
    monkeypatch.setattr(audit, "BATCH_WAIT_S", np.inf)
    assert audited(imputer, *singles) == pytest.approx(expected, rel=1e-2)
    assert values(metrics.collect(), "dts_stage_seconds_count", stage="audit") == [2]


def test_a_small_fleet_is_audited_at_once_but_not_at_every_batch(imputer, spans, monkeypatch):
    monkeypatch.setattr(audit, "BATCH_WINDOWS", 8)
    monkeypatch.setattr(audit, "BATCH_WAIT_S", np.inf)
    once = audited(imputer, spans, share=1e-9)[0]
    assert 8 <= once == audited(imputer, spans, spans, share=1e-9)[0]


def test_an_angle_is_scored_round_the_circle():
    wind = np.random.default_rng(0).normal(0, 3, (3000, 1)) % 360
    kinds = {"wind": ChannelConfig("angle")}
    vane = train([Series("mast", 0, wind)], ["wind"], 60_000, kinds=kinds, max_steps=5)
    layout = Layout.of(CONFIG, vane.info.context)
    starts = np.arange(10, 80) * layout.window
    index = starts[:, None] + np.arange(layout.span) - layout.context
    hidden, covered, ours, _ = audited(vane, Spans(layout, starts, wind[index]))
    assert ours / hidden < 0.1
    assert covered / hidden > 0.7
