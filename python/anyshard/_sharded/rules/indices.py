"""Global indices: their checks, and where they lie in a piece."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import OutOfRangeError
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.rules.roles import Labels
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor


def check_index(index: Any, length: int, together: bool = False) -> None:
    """On the index as it was given: where that is whole, every rank raises.

    `together` is for an operation that may go on to communicate. Every rank then raises in any case.
    """
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"Expected dtype int32/int64 for index, but got {index.dtype}")
    if together and type(index) is ShardedTensor and not index._spec.replicated and index.numel():
        index = torch.tensor(span_of(index), device="cpu")
    try:
        _C.check_range(reduced(index).to_local() if type(index) is ShardedTensor else index, length)
    except IndexError as error:
        raise OutOfRangeError(*error.args) from None


def span_of(x: Tensor) -> list[Any]:
    """The least and the greatest value, in one collective."""
    wide = x.detach().to(torch.float64 if x.is_floating_point() else torch.int64).flatten()
    most, least = torch.stack([wide, -wide]).amax(1).tolist()
    return [-least, most]


def wrapped(index: Tensor, length: int, together: bool = False) -> Tensor:
    """For an index that may count from the end."""
    index = torch.where((index < 0) & (index >= -length), index + length, index)
    check_index(index, length, together)
    return index


def locator(spec: Spec, dim: int) -> Callable[[Tensor], tuple[Tensor, int]]:
    """From global indices to an index and a start for the masked kernels, which know one run."""
    start, length = spec.hull(dim)
    if length == spec.local_shape()[dim]:
        return lambda index: (index, start)

    period = math.lcm(*(runs.period for runs in spec.cuts_along(dim).values()))
    one_period = _C.held_stretches(
        [period] * (dim + 1), spec.layout._cuts, spec.mesh.coordinates, dim
    )
    stretches = torch.tensor(one_period, device="cpu").T.contiguous()
    in_period, held = int(stretches[1].sum()), spec.local_shape()[dim]

    def among_runs(index: Tensor) -> tuple[Tensor, int]:
        starts, lengths = stretches.to(index.device, non_blocking=True)
        within = (index % period).contiguous()
        run = (torch.searchsorted(starts, within, right=True) - 1).clamp(min=0)
        offset = within - starts[run]
        local = index // period * in_period + (lengths.cumsum(0) - lengths)[run] + offset
        local = torch.where((offset >= 0) & (offset < lengths[run]), local, held)
        return torch.where(index < 0, index, local), 0

    return among_runs


def labels(ndim: int, dim: int, name: Hashable) -> Labels:
    return tuple(name if d == dim else f"dim {d}" for d in range(ndim))


def corner(x: Tensor, index: Tensor, but: int | None) -> Tensor:
    """The part of `x` that an index which is smaller in other dimensions reaches."""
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
