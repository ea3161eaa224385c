"""Matrix products, by the quickest library that a CPU has for each kind.

On AMD's processors torch's MKL leaves AVX-512 unused, and so runs at half speed. oneDNN uses it,
and adds the bias and the activation in the same sweep. But it takes a millisecond to set up for
each new shape, so it gets only products whose rows come in whole GRAINs. Batches of small products
go to NumPy's BLAS. Neither has a gradient here.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torch.nn.functional import hardtanh, linear

from dts_stream.model.span import GRAIN

_ONE_DNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
Activation = Literal["none", "relu", "hardtanh"]
_BOUNDS = [-3.0, 3.0]  # of "hardtanh"


def padding(batch: Tensor) -> int:
    """The rows to add to a batch, where whole GRAINs save more than those rows cost."""
    spare = -len(batch) % GRAIN
    return spare if _ONE_DNN and batch.is_cpu and len(batch) > max(6 * spare, GRAIN) else 0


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


def batched(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`, of two batches of matrices. It is quickest where `right` is the thin one."""
    if not (left.is_cpu and torch.is_inference_mode_enabled()):
        return left @ right if out is None else out.copy_(left @ right)
    with np.errstate(all="ignore"):
        product = np.matmul(left.numpy(), right.numpy(), None if out is None else out.numpy())
    return torch.from_numpy(product)


class _BlasLimit:
    """The limit is the whole process's, so the first caller sets it and the last lifts it."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self._lock, self._limit, self._callers = threading.Lock(), ExitStack(), 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                self._limit.enter_context(self._blas.limit(limits=1))
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._limit.close()


one_blas_thread = _BlasLimit()


def transform(rows: Tensor, operators: Tensor) -> Tensor:
    """`rows @ operator`, where the batch is shared evenly, in order, among the operators."""
    if len(operators) == 1 and operators.numel():
        return affine(rows, operators[0].T)
    product = (
        rows.reshape(len(operators), rows.shape[:-1].numel() // len(operators), rows.shape[-1])
        @ operators
    )
    return product.view(*rows.shape[:-1], operators.shape[-1])
