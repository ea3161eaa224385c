"""Arrays to a device and back. A GPU's go through pinned memory, which it reads at full speed."""

import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)


def upload(array: np.ndarray, device: str) -> Tensor:
    """As float64. On a CPU it may share the array's memory."""
    tensor = torch.from_numpy(np.require(array, np.float64, "W"))
    return _pinned(tensor).to(device, non_blocking=True) if pins(device) else tensor.to(device)


def download(tensor: Tensor, into: np.ndarray) -> None:
    staged = _pinned(tensor.contiguous()) if pins(str(tensor.device)) else tensor
    torch.from_numpy(into).copy_(staged)


@cache
def pins(device: str) -> bool:
    """Whether pinned copies work, by one there and back. A container may forbid them."""
    if torch.device(device).type != "cuda":
        return False
    sample = torch.arange(1 << 16, dtype=torch.float64)
    try:
        if not torch.equal(_pinned(_pinned(sample).to(device, non_blocking=True)), sample):
            raise RuntimeError("a copy differs from its source")
    except RuntimeError as error:
        log.warning("going on without pinned memory, more slowly: %s", error)
        return False
    return True


def _pinned(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
