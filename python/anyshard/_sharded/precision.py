"""The terms of a partial sum can overflow or cancel where their total does not.

So where terms would be rounded more coarsely they are added first. The result is still a Partial,
with the total on the first rank and zeros on the others. All of this works on pieces.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard._sharded import moving
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, label_new


def is_narrower(dtype: torch.dtype, than: torch.dtype) -> bool:
    new, old = torch.finfo(dtype), torch.finfo(than)
    return new.max < old.max or new.eps > old.eps


def is_widened(factors: Sequence[Tensor]) -> bool:
    """Whether a product's terms are made in float32. In float16 they overflow easily, but on a GPU
    the wider product would take many times as long."""
    halves = all(x.dtype == torch.float16 and x.is_cpu for x in factors)
    return halves and not torch.is_autocast_enabled("cpu")


def rounded(terms: Tensor, spec: Spec, dtype: torch.dtype) -> ShardedTensor:
    """The tensor whose piece is `terms`, in `dtype`."""
    total = moving.move(terms, spec, spec.reduced()).to(dtype)
    return label_new(moving.move(total, spec.reduced(), spec), spec.with_parts(spec.parts))


def settled(terms: Tensor, spec: Spec) -> Tensor:
    """The piece of the same tensor, once at most one of its terms is not zero."""
    return rounded(terms, spec, terms.dtype)
