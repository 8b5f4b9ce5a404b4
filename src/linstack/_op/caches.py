"""The caches of plans and of what they rest on. None of them holds a tensor."""

import functools
from collections.abc import Callable
from typing import TypeVar

_R = TypeVar("_R")
_CLEARS: list[Callable[[], None]] = []


def bounded(function: Callable[..., _R]) -> "functools._lru_cache_wrapper[_R]":
    cached = functools.lru_cache(maxsize=1024)(function)
    _CLEARS.append(cached.cache_clear)
    return cached


def clear_all() -> None:
    """Make every call plan anew, because a backend has come or gone."""
    for clear in _CLEARS:
        clear()
