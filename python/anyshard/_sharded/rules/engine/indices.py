"""Global indices: their checks, and where they lie in a piece."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import OutOfRangeError
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec, spec_of
from anyshard._sharded.core.step import Kind, Operand, Step
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._sharded.rules.engine.roles import Labels


def check_index(index: Any, length: int, together: bool = False) -> None:
    """Each rank checks the indices that it holds, so a sharded index raises only on its owner.

    With `together` every rank raises. An operation that goes on to communicate needs that.
    """
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected dtype int32/int64 for index, but got {index.dtype}")
    if together and type(index) is ShardedTensor and not index._spec.replicated and index.numel():
        index = bounds_of(index).cpu()
    own = reduced(index).to_local() if type(index) is ShardedTensor else index
    try:
        _C.checked_index(_C.Group.stand_in(), own, length, None, "index", "a length")
    except IndexError as error:
        raise OutOfRangeError(*error.args) from None


def bounds_of(x: Tensor) -> Tensor:
    """The least and the greatest value, in one collective."""
    wide = x.detach().to(torch.float64 if x.is_floating_point() else torch.int64).flatten()
    negated, most = torch.stack([-wide, wide]).amax(1)
    return torch.stack([-negated, most])


def wrapped(index: Tensor, length: int, together: bool = False) -> Tensor:
    """Checks an index, and makes its negative entries positive."""
    index = torch.where((index < 0) & (index >= -length), index + length, index)
    check_index(index, length, together)
    return index


def locator(spec: Spec, dim: int) -> Callable[[Tensor], tuple[Tensor, int]]:
    """Gives a function from global indices to `(index, start)`, where `index - start` is the local
    index, or is out of range if another rank owns it."""
    start, length = spec.hull(dim)
    if length == spec.local_shape()[dim]:
        return lambda index: (index, start)

    period = math.lcm(*(runs.period for runs in spec.cuts_along(dim).values()))
    one_period = _C.held_stretches(
        [period] * (dim + 1), spec.layout._cuts, spec.mesh.coordinates, dim
    )
    stretches = torch.tensor(one_period, device="cpu").T.contiguous()
    held = spec.local_shape()[dim]
    return lambda index: (_C.local_indices(index, stretches, period, held), 0)


def labels(ndim: int, dim: int, name: Hashable) -> Labels:
    return tuple(name if d == dim else f"dim {d}" for d in range(ndim))


def corner(x: Tensor, index: Tensor, but: int | None) -> Tensor:
    """The part of `x` that `index` covers, in each dimension other than `but`."""
    if x.dim() != index.dim():
        raise RuntimeError("Index tensor must have the same number of dimensions as input tensor")
    for d, (has, needs) in enumerate(zip(x.shape, index.shape, strict=True)):
        if d != but and needs > has:
            raise RuntimeError(
                f"Size does not match at dimension {d}: expected index {tuple(index.shape)} to be "
                f"no larger than {tuple(x.shape)} apart from dimension {but}"
            )
        if d != but and needs < has:
            x = x.narrow(d, 0, needs)
    return x


@operation
def positions(x: Operand, dim: int) -> Step:
    """Each element's global index along `dim`, to be broadcast against `x`."""
    spec = x.spec
    parts = tuple(part if m in spec.cutting(dim) else None for m, part in enumerate(spec.parts))
    result = spec_of(x.mesh, tuple(n if d == dim else 1 for d, n in enumerate(x.shape)), parts)
    shape = result.local_shape()
    return Step(Kind.NEW, result, lambda piece: spec.indices(dim, piece.device).view(shape), ())
