"""Caches of decisions. Each is bounded, since ragged batches bring new shapes without end."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from anyshard import _C

_T = TypeVar("_T")

_caches: list[Any] = []


def cached(function: Callable[..., _T], most: int = 4096) -> Callable[..., _T]:
    _caches.append(functools.lru_cache(maxsize=most)(function))
    return _caches[-1]  # type: ignore[no-any-return]


def clear() -> None:
    _C.forget_steps()
    for cache in _caches:
        cache.cache_clear()
