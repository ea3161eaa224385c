"""Matrix products, by the quicker of torch's two libraries for a CPU.

With AVX-512, oneDNN multiplies twice as fast as MKL does on AMD's processors, and adds the bias and
the activation in the same sweep. But it takes a millisecond to set up for each new shape, and has
no gradient here. So it gets only products whose rows come in whole GRAINs, as in a large batch.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

GRAIN = 32
_ONE_DNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def affine(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """`rows @ weight.T + bias`; then perhaps added `onto` a tensor of that shape, and rectified."""
    count = rows.numel() // rows.shape[-1]
    quick = _ONE_DNN and rows.is_cpu and torch.is_inference_mode_enabled()
    if not (quick and count > GRAIN and count % GRAIN == 0 and len(weight)):
        out = linear(rows, weight, bias)
        out = out if onto is None else out.add_(onto)
        return out.relu_() if relu else out
    # On a slice of a larger matrix, oneDNN is a thousand times slower.
    weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    if onto is None:
        activation = "relu" if relu else "none"
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], "")
    out = torch.ops.mkldnn._linear_pointwise.binary(rows, onto, weight, bias, "add")
    return out.relu_() if relu else out


class Dense(nn.Linear):
    def forward(self, rows: Tensor, relu: bool = False, onto: Tensor | None = None) -> Tensor:
        return affine(rows, self.weight, self.bias, relu, onto)


def transform(rows: Tensor, operators: Tensor) -> Tensor:
    """`rows @ operator`, where the batch is shared evenly, in order, among the operators."""
    if len(operators) == 1 and operators.numel():
        return affine(rows, operators[0].T)
    product = (
        rows.reshape(len(operators), rows.shape[:-1].numel() // len(operators), rows.shape[-1])
        @ operators
    )
    return product.view(*rows.shape[:-1], operators.shape[-1])
