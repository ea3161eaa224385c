"""Paths into JSON, with dots between the levels."""

from collections.abc import Callable
from functools import lru_cache
from operator import methodcaller
from typing import Any


def getter(path: str) -> Callable[[Any], Any]:
    """A function that finds the path in a document, or gives None.

    A key at any level may itself have dots in it, and a number picks an item of a list.
    """
    return _finder(path) if "." in path else methodcaller("get", path)


@lru_cache(maxsize=4096)
def _finder(path: str) -> Callable[[Any], Any]:
    splits = [(path[:i], _finder(path[i + 1 :])) for i, char in enumerate(path) if char == "."]

    def find(node: Any) -> Any:
        if (value := _child(node, path)) is not None:
            return value
        for head, inner in splits:
            child = _child(node, head)
            if type(child) in (dict, list) and (value := inner(child)) is not None:
                return value
        return None

    return find


def _child(node: Any, key: str) -> Any:
    if type(node) is not list:
        return node.get(key)
    return node[int(key)] if key.isdecimal() and int(key) < len(node) else None
