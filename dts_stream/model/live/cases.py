"""From the spans of one group to all that the nowcaster reads, in training and in use."""

from typing import NamedTuple

from torch import Tensor

from dts_stream.model.frame import Frame
from dts_stream.model.group import Group
from dts_stream.model.live.evidence import Evidence, gather
from dts_stream.model.network.posterior import posterior
from dts_stream.model.network.volatility import Volatility
from dts_stream.model.span import HISTORY


class Cases(NamedTuple):
    """A row for each case."""

    evidence: Evidence
    waves: Tensor  # of the time of the week, for the adapter
    channel: Tensor
    failed: Tensor  # its span's gaps could not be solved for

    @classmethod
    def of(cls, frame: Frame, group: Group, volatility: Volatility, index: Tensor) -> "Cases":
        """`index` has their positions in the flattened (batch, channel)."""
        prior, channels = group.prior, len(group.members)
        given = posterior(frame, prior, volatility, group.adapter.volatility)
        waves = group.adapter.waves(prior, frame.start[:, None] + (HISTORY - 1))[:, 0]
        span = index // channels
        failed = given.guidance.unknowns.failed[span]
        return cls(gather(frame, prior, given, index), waves[span], index % channels, failed)
