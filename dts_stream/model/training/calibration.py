"""What held-out cells say of a model: how wide its intervals must be, and where the line is better.

The base model is nearly calibrated on any data, so it is corrected only as far as the evidence
goes. Evidence is counted in stretches of time, since the same few events are examined many times.
"""

import torch
from torch import Tensor

from dts_stream.model.network.cells import GAP_CLASSES
from dts_stream.model.training.objective import Validation

COVER = 0.9
_STRETCH = 16  # steps
# With this many stretches, a measured factor and the base model's own count alike. A quantile
# near the tail needs about so many independent events to be known to 10%.
_EVEN_STRETCHES = 30
_EVEN_CELLS = 1000  # likewise, for one class of gap beside the others
_FOLDS = 128


def conformal_scale(cells: Validation, channels: int) -> Tensor:
    """Factors on the intervals, (channel, gap class), with which they cover COVER of the cells."""
    stretches = len((cells.step // _STRETCH).unique())
    weight, needs = stretches / (stretches + _EVEN_STRETCHES), cells.needs()

    def factor(some: Tensor, evidence: float, least: float = 0.5) -> Tensor:
        return some.quantile(COVER).clamp(least, 4) ** evidence if len(some) else torch.ones(())

    # A channel that mostly rests is covered by no interval at all, so none is narrowed by much.
    own = torch.stack([factor(needs[cells.channel == n], weight, 0.8) for n in range(channels)])
    needs = needs / own[cells.channel]
    overall = factor(needs, weight)
    by_class = (needs[cells.gap_class == n] / overall for n in range(GAP_CLASSES))
    classes = [factor(some, weight * len(some) / (len(some) + _EVEN_CELLS)) for some in by_class]
    return own[:, None] * overall * torch.stack(classes)


def shrinkage(cells: Validation, channels: int) -> Tensor:
    """The share of its departure from the line to keep, (channel, gap class).

    It is below 1 only where a smaller share wins by more than two standard errors.
    """
    shares = torch.linspace(1, 0, 5)
    errors = (cells.value[:, None] * shares - cells.truth[:, None]).abs()
    fold = (cells.step // _STRETCH).unique(return_inverse=True)[1] % _FOLDS
    # Gaps with a far end share their evidence, and so do those without.
    kind = cells.channel * 2 + cells.gap_class % 2
    gain = torch.zeros(channels * 2 * _FOLDS, len(shares))
    gain = gain.index_add_(0, kind * _FOLDS + fold, errors[:, :1] - errors).view(
        channels, 2, _FOLDS, -1
    )
    sure = gain.sum(2) - 2 * gain.std(2) * _FOLDS**0.5
    return shares[sure.argmax(-1)].repeat(1, GAP_CLASSES // 2)
