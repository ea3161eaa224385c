"""Using several cores: whole batches side by side, each on one thread.

Torch's own way, splitting every small operation, gains less here. And its threads wait for each
other by spinning, which makes it many times slower once anything else wants a core.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

# Spans times channels in one pass: few enough to stay in a CPU's cache, enough to fill a GPU.
_CHUNK_ROWS = {"cpu": 2048, "cuda": 32_768}


def chunk_size(device: str, count: int, channels: int) -> int:
    """The number of spans in a pass, so that each thread gets an even share of `count`."""
    most = _CHUNK_ROWS[torch.device(device).type] // max(channels, 4)
    ways = max(min(_threads(device), count * 8 // most), 1)
    return math.ceil(count / (math.ceil(count / most / ways) * ways)) if count else 1


def in_chunks(device: str, count: int, size: int, work: Callable[[slice], None]) -> None:
    chunks = [slice(row, min(row + size, count)) for row in range(0, count, size)]
    with cores(device) as each:
        list(each(torch.no_grad()(work), chunks))


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps one pass's memory for the next.

    Otherwise it hands that back each time, and up to a fifth of the time goes on page faults.
    """
    np.empty(31 << 20, np.uint8)


def _threads(device: torch.device | str) -> int:
    """As many as torch is allowed, which `OMP_NUM_THREADS` sets."""
    return torch.get_num_threads() if torch.device(device).type == "cpu" else 1


@contextmanager
def cores(device: torch.device | str) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over the threads that the device may use."""
    if (allowed := _threads(device)) == 1:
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
