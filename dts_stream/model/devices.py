"""Choosing a device, and using several cores: whole batches side by side, one a thread.

Torch's own way, splitting every small operation, gains less here. And its threads wait for each
other by spinning, which makes it many times slower once anything else wants a core.
"""

import ctypes
import logging
import math
import os
import platform
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch

from dts_stream.errors import DtsError
from dts_stream.model.products import one_blas_thread
from dts_stream.model.span import GRAIN
from dts_stream.model.view import Map

log = logging.getLogger(__name__)

T = TypeVar("T")

# Spans times channels in one pass. A CPU's must stay in its cache, yet be so long that threads
# seldom meet at the interpreter's lock. A GPU's must fill it.
_CHUNK_ROWS = {"cpu": 3136, "cuda": 32_768}
_FEWEST_ROWS = 448  # for a thread: on fewer, two are slower than one
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. A thread's heaps are of 64 MB each.
_MALLOC_OPTIONS = {-1: 64 << 20, -2: 64 << 20, -3: 32 << 20}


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


def passes(device: str, count: int, channels: int, at_once: float = math.inf) -> list[slice]:
    """`count` spans in even shares, as many for each thread, and of whole GRAINs where many.

    All threads together get about `at_once` spans at most.
    """
    most = _CHUNK_ROWS[torch.device(device).type] // max(channels, 4)
    most = int(max(min(most, at_once / _threads(device)), 1))
    ways = max(min(_threads(device), count * channels // _FEWEST_ROWS), 1)
    shares = min(math.ceil(count / most / ways) * ways, count)
    grain = GRAIN if count >= shares * GRAIN else 1
    grains = math.ceil(count / grain)
    edges = [grains * share // shares * grain for share in range(shares)]
    return [slice(*ends) for ends in pairwise([*edges, count])]


def in_chunks(device: str, chunks: list[slice], work: Callable[[slice], None]) -> None:
    with cores(device) as each:
        list(each(torch.no_grad()(work), chunks))


def side_by_side(device: str, work: Callable[[slice], T], chunks: Sequence[slice]) -> Iterator[T]:
    """The chunks' results in order. Each is made on one thread, a little before it is asked for."""
    if (allowed := _threads(device)) == 1 or len(chunks) < allowed:
        yield from map(work, chunks)
        return
    begun: deque[Future[T]] = deque()
    try:
        for chunk in chunks:
            begun.append(_pool(allowed, os.getpid()).submit(work, chunk))
            if len(begun) > 2 * allowed:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        for each in begun:
            each.cancel()


@cache
def keep_freed_memory() -> None:
    """Have glibc keep one pass's memory for the next, in every thread.

    Otherwise it hands that back each time, and up to a fifth of the time goes on page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def _threads(device: torch.device | str) -> int:
    """As many as torch is allowed, which `OMP_NUM_THREADS` sets."""
    return torch.get_num_threads() if torch.device(device).type == "cpu" else 1


@contextmanager
def cores(device: torch.device | str) -> Iterator[Map]:
    """A `map` over the threads that the device may use."""
    if (allowed := _threads(device)) == 1:
        with one_blas_thread():
            yield map
        return
    pool = _pool(allowed, os.getpid())
    torch.set_num_threads(1)
    try:
        with one_blas_thread():
            yield lambda work, items: (pool.map if len(items) > 1 else map)(work, items)
    finally:
        torch.set_num_threads(allowed)


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """Kept, because a new thread's first batch is slow. A forked process needs its own."""
    pool, started = ThreadPoolExecutor(size, "dts-model"), threading.Barrier(size)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(1)
        started.wait()

    list(pool.map(start, range(size)))
    torch.set_num_threads(size)  # which is also what the program's later threads start with
    return pool
