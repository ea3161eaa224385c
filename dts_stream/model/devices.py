"""Choosing a device, and using several cores: whole batches side by side, one a thread.

Torch's own way, splitting every small operation, gains less here. And its threads wait for each
other by spinning, which makes it many times slower once anything else wants a core.
"""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from dts_stream.errors import DtsError

log = logging.getLogger(__name__)

# Spans times channels in one pass: few enough to stay in a CPU's cache, enough to fill a GPU.
_CHUNK_ROWS = {"cpu": 1536, "cuda": 32_768}


def pick_device(name: str | None = None) -> torch.device:
    """`auto`, or None, is CUDA if there is a device that works. Asked for by name, it must."""
    if name in (None, "auto"):
        return torch.device("cpu" if _cuda_fault("cuda") else "cuda")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise DtsError(f"the device is {name!r}, but must be cpu, cuda or auto")
    if name != "cpu" and (fault := _cuda_fault(name)):
        raise DtsError(f"the device {name} cannot be used: {fault}; choose cpu to run without it")
    return torch.device(name)


@cache
def _cuda_fault(name: str) -> str | None:
    if not torch.cuda.is_available():
        if not (needs := torch.version.cuda):
            return f"torch {torch.__version__} is built without CUDA"
        return f"torch {torch.__version__} finds no CUDA device with a driver for CUDA {needs}"
    try:
        # It also loads CUDA's linear algebra, whose first call is not safe among threads.
        torch.linalg.cholesky(torch.ones(2, 1, 1, device=name))
    except RuntimeError as error:
        log.warning("%s does not work: %s", name, error)
        return str(error).splitlines()[0]
    return None


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making a network: its first weights follow the seed, and torch's own state is kept."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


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
