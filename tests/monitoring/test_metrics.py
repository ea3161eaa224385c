import numpy as np

from dts_stream.filling import Filled, Flag
from dts_stream.model.estimate import Estimate
from dts_stream.monitoring import metrics
from tests.monitoring.support import values


def recorded(name, **labels):
    return values(metrics.collect(), name, **labels)


def test_a_batch_is_counted_by_flag_and_only_guided_windows_report_guidance():
    flags = np.full((3, 4, 2), Flag.MEASURED, np.uint8)
    flags[0, :3, 0], flags[1, 0, 1] = Flag.IMPUTED, Flag.MISSING
    estimate = Estimate.blank(flags.shape)
    estimate.strength[0], estimate.residual[0] = 0.25, 0.5
    filled = Filled(estimate, flags, [None] * 3, flags == Flag.MISSING)
    metrics.inferred(filled, None, seconds=0.125)
    metrics.delivered(metrics.count_values(filled))
    assert recorded("dts_suspect_values_total") == [1]
    counts = [recorded("dts_values_total", flag=flag.name.lower()) for flag in Flag]
    assert counts == [[20], [3], [0], [1]]
    assert recorded("dts_windows_total") == [3]
    assert recorded("dts_inference_seconds_sum") == [0.125]
    assert recorded("dts_guidance_strength_count") == [1]
    assert recorded("dts_guidance_strength_sum") == [0.25]
    assert recorded("dts_guidance_residual_sum") == [0.5]


def test_reasons_are_bounded_and_none_goes_uncounted():
    metrics.dead_letters(f"reason {number}" for number in range(1000))
    counts = recorded("dts_dead_letters_total")
    assert len(counts) <= metrics.MAX_REASONS + 1
    assert sum(counts) == 1000


def test_a_level_sums_the_latest_reports_and_forgets_a_part_that_moved_away(monkeypatch):
    metrics.lag("a", 900)
    metrics.lag("a", 5)
    metrics.lag("b", 30)
    assert recorded("dts_lag_messages") == [35]
    monkeypatch.setattr(metrics, "LEVEL_EXPIRY_S", -1)
    assert recorded("dts_lag_messages") == [0]


def test_labels_by_kind_and_channel_are_bounded():
    for kind in range(200):
        metrics.model(str(kind), "first", "cpu", map(str, range(40)))
    metrics.model("0", "second", "cpu", ())
    assert len(recorded("dts_model_info")) == metrics.MAX_KINDS
    assert recorded("dts_model_info", kind="0", model="first") == []
    assert len(recorded("dts_audit_values_total")) <= metrics.MAX_AUDITED + metrics.MAX_KINDS + 1
