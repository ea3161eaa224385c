"""Small tensor operations that the prior, the network and guidance share."""

from itertools import pairwise

import torch
from torch import Tensor

from dts_stream.model.products import batched

_WORTH_HALVING = 96  # rows of a triangle


def pick(signal: Tensor, index: Tensor) -> Tensor:
    """`signal.take(index)`, three times as fast."""
    return signal.flatten().index_select(0, index.flatten()).view(index.shape)


def squash(ratio: Tensor) -> Tensor:
    """Linear near zero and bounded by 3 far from it, so that no input can swamp the network."""
    return ratio * torch.addcmul(ratio.new_ones(()), ratio, ratio, value=1 / 9).rsqrt_()


def positions(marked: Tensor, size: int) -> Tensor:
    """The first `size` marked places of each row, padded with 0: `nonzero` with a fixed shape."""
    slot = (marked.cumsum(-1) * marked).long().clamp_(max=size + 1)
    place = torch.arange(marked.shape[-1], device=marked.device).expand_as(slot)
    return slot.new_zeros(*slot.shape[:-1], size + 2).scatter_(-1, slot, place)[..., 1:-1]


def inverse_root(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """R with R'R the inverse of each positive definite matrix, and which ones were not that.

    Only the lower triangle is read. The root of a failed one is zero.
    """
    factor, failed = torch.linalg.cholesky_ex(matrices)
    identity = torch.eye(matrices.shape[-1], device=matrices.device).expand_as(matrices)
    root = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    failed = failed != 0
    return root.masked_fill_(failed[:, None, None], 0), failed


def extend_root(root: Tensor, columns: Tensor) -> Tensor:
    """Set the last rows of `inverse_root`, from its others and the matrices' last `columns`.

    Returns which failed. The work is in products, which outrun LAPACK's solves.
    """
    done = root.shape[-1] - columns.shape[-1]
    if not done:
        root[:], failed = inverse_root(columns)
        return failed
    # By halves, which leaves out a quarter that is zero.
    edges = (0, done // 16 * 8, done) if done >= _WORTH_HALVING else (0, done)
    factor = torch.empty_like(columns[:, :done])
    for first, stop in pairwise(edges):
        batched(root[:, first:stop, :stop], columns[:, :stop], factor[:, first:stop])
    own, failed = inverse_root(columns[:, done:] - batched(factor.mT, factor))
    root[:, done:, done:], mixed = own, batched(factor, -own.mT).mT
    for first, stop in pairwise(edges):
        batched(mixed[..., first:], root[:, first:done, first:stop], root[:, done:, first:stop])
    return failed
