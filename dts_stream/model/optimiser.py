"""The optimiser: Muon (Jordan et al. 2024) for hidden matrices, and AdamW for the rest."""

import torch
from torch import Tensor

_MOMENTUM = 0.9


class Optimiser:
    def __init__(self, weights: list[Tensor], matrices: list[Tensor], decay: float) -> None:
        """`matrices` are those of `weights` that Muon steps."""
        self.matrices, self.decay = matrices, decay
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]
        others = [weight for weight in weights if not any(weight is one for one in matrices)]
        self.adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=decay, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            if matrix.grad is not None:
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = _orthogonal(matrix.grad.lerp(momentum, _MOMENTUM))
                # Scaled so that a step is about as large as Adam's at the same rate.
                size = 0.2 * max(matrix.shape) ** 0.5
                matrix.mul_(1 - rate * self.decay).sub_(direction, alpha=rate * size)


def _orthogonal(matrix: Tensor) -> Tensor:
    """Every singular value brought near 1, by Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix
