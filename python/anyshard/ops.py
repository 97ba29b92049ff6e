"""Lookups in one rank's shard. They never communicate.

`index` is global, int64 or int32. The result is exactly zero where another rank owns the index, so
`comm.all_reduce(result, grad="local")` is the unsharded result.
"""

from __future__ import annotations

import typing as _t

from anyshard._ranks import calls as _calls

if _t.TYPE_CHECKING:
    from torch import Tensor

__all__ = ["masked_embedding", "masked_gather"]


def masked_gather(shard: Tensor, dim: int, index: Tensor, start: int) -> Tensor:
    """`torch.gather` on a shard that holds `[start, start + shard.size(dim))` of `dim`."""
    return _calls.masked_gather(shard, dim, index, start)


def masked_embedding(index: Tensor, weight: Tensor, start: int) -> Tensor:
    """`F.embedding` on a shard that holds rows `[start, start + len(weight))` of the table."""
    return _calls.masked_embedding(index, weight, start, -1)
