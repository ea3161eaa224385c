"""A set of whole numbers, as the sorted edges of its runs: [start, stop, start, stop, ...]."""

from bisect import bisect_left, bisect_right

import numpy as np

Edges = list[int]


def add(edges: Edges, start: int, stop: int) -> None:
    if start < stop:
        first, last = bisect_left(edges, start), bisect_right(edges, stop)
        edges[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


def overlaps(edges: Edges, start: int, stop: int) -> bool:
    first = bisect_right(edges, start)
    return first % 2 == 1 or (first < len(edges) and edges[first] < stop)


def holds(edges: Edges, numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges, numbers, "right") % 2 == 1


def reach(edges: Edges) -> int:
    """The first number from 0 that is not in the set."""
    return edges[1] if edges and edges[0] <= 0 else 0
