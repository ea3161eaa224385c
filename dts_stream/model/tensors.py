"""Small tensor operations that the prior, the network and guidance share."""

import torch
from torch import Tensor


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


def extend_root(root: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The next rows of `inverse_root`, from the `root` so far and the matrices' next `rows`.

    These end at the diagonal. The work is in products, which outrun LAPACK's solves.
    """
    done = root.shape[-1]
    if not done:
        return inverse_root(rows)
    factor = rows[..., :done] @ root.mT
    own, failed = inverse_root(rows[..., done:].baddbmm(factor, factor.mT, alpha=-1))
    return torch.cat([-own @ factor @ root, own], -1), failed
