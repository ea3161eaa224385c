"""Using several cores: whole batches side by side, each on one thread.

Torch's own way, splitting every small operation, gains less here. And its threads wait for each
other by spinning, which makes it many times slower once anything else wants a core.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def cores(device: torch.device | str) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over as many threads as torch was allowed, which `OMP_NUM_THREADS` sets."""
    allowed = torch.get_num_threads()
    if allowed == 1 or torch.device(device).type != "cpu":
        yield map
        return
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(allowed)
    try:
        yield lambda work, items: pool.map(work, items) if len(items) > 1 else map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(allowed)
