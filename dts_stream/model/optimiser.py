"""The optimiser: Muon (Jordan et al. 2024) for hidden matrices, and AdamW for the rest."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_MOMENTUM = 0.9


class Optimiser:
    def __init__(self, weights: list[Tensor], matrices: list[Tensor], decay: float) -> None:
        """`matrices` are those of `weights` that Muon steps."""
        self.weights, self.decay = weights, decay
        chosen = [any(weight is one for one in matrices) for weight in weights]
        self.matrices = [n for n, is_matrix in enumerate(chosen) if is_matrix]
        self.others = [n for n, is_matrix in enumerate(chosen) if not is_matrix]
        self.momenta = [torch.zeros_like(weight) for weight in weights]
        self.squares = [torch.zeros_like(weights[n]) for n in self.others]
        self.steps = [weights[n].new_zeros(()) for n in self.others]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], rate: float) -> None:
        for n in self.matrices:
            matrix, gradient, momentum = self.weights[n], gradients[n], self.momenta[n]
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonal(gradient.lerp(momentum, _MOMENTUM))
            # Scaled so that a step is about as large as Adam's at the same rate.
            size = 0.2 * max(matrix.shape) ** 0.5
            matrix.mul_(1 - rate * self.decay).sub_(direction, alpha=rate * size)
        # The function, because the class imports torch's compiler, which takes two seconds.
        adamw(
            [self.weights[n] for n in self.others],
            [gradients[n] for n in self.others],
            [self.momenta[n] for n in self.others],
            self.squares,
            [],
            self.steps,
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=0.98,
            lr=rate,
            weight_decay=self.decay,
            eps=1e-8,
            maximize=False,
        )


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
