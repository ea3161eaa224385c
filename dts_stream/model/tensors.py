"""Small tensor operations that the prior, the network and guidance share."""

import torch
from torch import Tensor

_BLOCK = 36  # rows of the largest matrix that is better not halved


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

    Only the lower triangle is read. The root of a failed one is of no use.
    """
    if matrices.is_cpu and matrices.shape[-1] > 2 * _BLOCK:
        root = torch.zeros_like(matrices)
        return root, _by_halves(matrices, root)
    factor, failed = torch.linalg.cholesky_ex(matrices)
    identity = torch.eye(matrices.shape[-1], device=matrices.device).expand_as(matrices)
    root = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    failed = failed != 0
    return root.masked_fill_(failed[:, None, None], 0), failed


def _by_halves(matrices: Tensor, root: Tensor) -> Tensor:
    """`inverse_root` into `root`, by Schur complements. Its products outrun LAPACK's solves."""
    if matrices.shape[-1] <= _BLOCK:
        root[:], failed = inverse_root(matrices)
        return failed
    head, tail = slice(matrices.shape[-1] // 2), slice(matrices.shape[-1] // 2, None)
    first, second = root[:, head, head], root[:, tail, tail]
    failed = _by_halves(matrices[:, head, head], first)
    factor = matrices[:, tail, head] @ first.mT
    failed |= _by_halves(matrices[:, tail, tail].baddbmm(factor, factor.mT, alpha=-1), second)
    root[:, tail, head] -= second @ (factor @ first)
    return failed
