"""Matrix products, by the quicker of torch's two libraries for a CPU.

With AVX-512, oneDNN multiplies twice as fast as MKL does on AMD's processors, and adds the bias and
the activation in the same sweep. But it takes a millisecond to set up for each new shape, and has
no gradient here. So it gets only products whose rows come in whole GRAINs, as in a large batch.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh, linear

GRAIN = 32
_ONE_DNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
Activation = Literal["none", "relu", "hardtanh"]
_BOUNDS = [-3.0, 3.0]  # of "hardtanh"


def affine(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
    onto: Tensor | None = None,
) -> Tensor:
    """The activation of `rows @ weight.T + bias`, which is first added `onto` a tensor if given."""
    count = rows.numel() // rows.shape[-1]
    quick = _ONE_DNN and rows.is_cpu and torch.is_inference_mode_enabled()
    if quick and count > GRAIN and count % GRAIN == 0:
        # On a slice of a larger matrix, oneDNN is a thousand times slower.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        if onto is None:
            bounds = _BOUNDS if activation == "hardtanh" else []
            return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, bounds, "")
        out = torch.ops.mkldnn._linear_pointwise.binary(rows, onto, weight, bias, "add")
    else:
        out = linear(rows, weight, bias)
        out = out if onto is None else out.add_(onto)
    if activation == "hardtanh":
        return hardtanh(out, _BOUNDS[0], _BOUNDS[1])
    return out.relu_() if activation == "relu" else out


class Dense(nn.Linear):
    def forward(
        self, rows: Tensor, activation: Activation = "none", onto: Tensor | None = None
    ) -> Tensor:
        return affine(rows, self.weight, self.bias, activation, onto)


def transform(rows: Tensor, operators: Tensor) -> Tensor:
    """`rows @ operator`, where the batch is shared evenly, in order, among the operators."""
    if len(operators) == 1 and operators.numel():
        return affine(rows, operators[0].T)
    product = (
        rows.reshape(len(operators), rows.shape[:-1].numel() // len(operators), rows.shape[-1])
        @ operators
    )
    return product.view(*rows.shape[:-1], operators.shape[-1])
