"""Lookups in one rank's shard. They never communicate.

`index` is global, int64 or int32. The result is exactly zero where another rank owns the index, so
`comm.all_reduce(result, grad="local")` is the unsharded result.
"""

from __future__ import annotations

import typing as _t

from anyshard import _C
from anyshard._operators import library as _library
from anyshard._operators import lookups as _lookups
from anyshard._operators.library import compiling as _compiling

if _t.TYPE_CHECKING:
    from torch import Tensor

__all__ = ["masked_embedding", "masked_gather"]


def masked_gather(shard: Tensor, dim: int, index: Tensor, start: int) -> Tensor:
    """`torch.gather` on a shard that holds `[start, start + shard.size(dim))` of `dim`."""
    if _compiling():
        return _library.either(_lookups.masked_gather, _C.masked_gather, shard, dim, index, start)
    return _C.masked_gather(shard, dim, index, start)


def masked_embedding(index: Tensor, weight: Tensor, start: int) -> Tensor:
    """`F.embedding` on a shard that holds rows `[start, start + len(weight))` of the table."""
    if _compiling():
        return _library.either(
            _lookups.masked_embedding, _C.masked_embedding, index, weight, start, -1
        )
    return _C.masked_embedding(index, weight, start, -1)
