"""Using several cores: whole batches side by side, each on one thread.

Torch's own way, splitting every small operation, gains less here. And its threads wait for each
other by spinning, which makes it many times slower once anything else wants a core.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


def threads(device: torch.device | str) -> int:
    """As many as torch is allowed, which `OMP_NUM_THREADS` sets."""
    return torch.get_num_threads() if torch.device(device).type == "cpu" else 1


@contextmanager
def cores(device: torch.device | str) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over `threads(device)` threads."""
    if (allowed := threads(device)) == 1:
        yield map
        return
    pool = _pool(allowed, os.getpid())
    torch.set_num_threads(1)
    try:
        yield lambda work, items: pool.map(work, items) if len(items) > 1 else map(work, items)
    finally:
        torch.set_num_threads(allowed)


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """Kept, because a new thread's first batch is slow. A forked process needs its own."""
    return ThreadPoolExecutor(size, "dts-model", torch.set_num_threads, (1,))
