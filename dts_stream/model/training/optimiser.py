"""The optimiser: Muon (Jordan et al. 2024) for hidden matrices, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_MOMENTUM, _SQUARES = 0.9, 0.98
# Layers that start near zero are outputs or gates, which Muon's even steps would jolt.
_NOT_HIDDEN = ("adapt", "answer", "level", "remainder", "synthesis", "to_details", "volatility")


def hidden_matrices(weights: Mapping[str, Tensor]) -> set[str]:
    return {
        name
        for name, weight in weights.items()
        if name.endswith(".weight") and weight.ndim == 2 and not any(p in name for p in _NOT_HIDDEN)
    }


def gradient_of(loss: Tensor, weights: list[Tensor]) -> Tensor:
    """Flat, with a norm of at most 1; or zero if it is not finite. The host does not wait."""
    parts = torch.autograd.grad(loss, weights, materialize_grads=True)
    flat = torch.cat([part.flatten() for part in parts])
    size = flat.norm()
    return (flat / size.clamp(min=1)).where(size.isfinite(), 0)


class Optimiser:
    """It also keeps a running `average` of the weights, which is smoother than they are."""

    def __init__(self, weights: Mapping[str, Tensor], muon: Collection[str], decay: float) -> None:
        self.weights, self.decay = list(weights.values()), decay
        self.size = sum(weight.numel() for weight in self.weights)
        self.others = [n for n, name in enumerate(weights) if name not in muon]
        self.matrices = defaultdict[torch.Size, list[int]](list)
        for n, name in enumerate(weights):
            if name in muon:
                self.matrices[self.weights[n].shape].append(n)
        self.average = [weight.detach().clone() for weight in self.weights]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(self.weights[n]) for n in self.others]
        self.steps = [self.weights[n].new_zeros(()) for n in self.others]

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a later step depends on. Copying into them restores it."""
        kinds = "weights", "average", "momenta", "squares", "steps"
        return {f"{k}.{n}": t.detach() for k in kinds for n, t in enumerate(getattr(self, k))}

    @torch.no_grad()
    def step(self, gradient: Tensor, rate: float, forgetting: float) -> None:
        """`forgetting` is the share of the average that this step's weights replace."""
        parts = gradient.split([weight.numel() for weight in self.weights])
        gradients = [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]
        for shape, numbers in self.matrices.items():
            weights, momenta, own = (
                [tensors[n] for n in numbers] for tensors in (self.weights, self.momenta, gradients)
            )
            torch._foreach_lerp_(momenta, own, 1 - _MOMENTUM)
            direction = _orthogonal(torch.stack(own).lerp(torch.stack(momenta), _MOMENTUM))
            # Scaled so that a step is about as large as Adam's at the same rate.
            size = 0.2 * max(shape) ** 0.5
            torch._foreach_mul_(weights, 1 - rate * self.decay)
            torch._foreach_sub_(weights, direction.contiguous().unbind(), alpha=rate * size)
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
            beta2=_SQUARES,
            lr=rate,
            weight_decay=self.decay,
            eps=1e-8,
            maximize=False,
        )
        torch._foreach_lerp_(self.average, self.weights, forgetting)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Every singular value brought near 1, by Newton-Schulz steps with Muon's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        matrices = matrices.baddbmm(polynomial, matrices, beta=3.4445)
    return matrices
