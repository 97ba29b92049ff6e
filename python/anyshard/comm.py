"""Differentiable collectives on plain tensors of any shape.

Everywhere, `group` is a process group, a 1-D `DeviceMesh`, or `None` for the default group; with no
process group at all there is one rank. `sizes` lists each rank's length along `dim`.

A result that every rank holds has two right gradients, so such calls take `grad`:

- `"sum"`: each rank has a loss of its own, and the ranks' gradients are added.
- `"local"`: all ranks compute the same loss, and each keeps its own gradient.

Without `grad` the call works, and a backward through it raises.
"""

from __future__ import annotations

import typing as _t

from anyshard import _C, _private, _rendezvous
from anyshard._groups import native as _native
from anyshard._operators.library import compiling as _compiling
from anyshard._operators.tracing import call as _traced

if _t.TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor
    from torch.distributed import ReduceOp

    from anyshard._groups import GroupLike

    _Grad = _t.Literal["sum", "local"] | None
    _Op = _t.Literal["sum", "avg", "max", "min"] | ReduceOp | ReduceOp.RedOpType

__all__ = [
    "all_gather",
    "all_gather_list",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "reduce_scatter",
    "scatter",
    "split",
    "sum_grad",
    "transport",
]


def all_gather(
    x: Tensor | None,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    return_sizes: bool = False,
    grad: _Grad = None,
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> _t.Any:
    """Joins the ranks' pieces along `dim`, where their lengths may differ.

    A rank with no data may pass `None` or `torch.empty(0)`, and 0-d tensors give a vector. `sizes`
    may hold several runs a rank, dealt to the ranks in turn. Returns the whole tensor, or with
    `return_sizes` also its sizes, or with `async_op` a handle whose `wait()` returns that.
    """
    if _compiling():
        return _traced(
            all_gather, x, dim=dim, sizes=sizes, return_sizes=return_sizes, grad=grad, group=group,
            out=out, async_op=async_op,
        )  # fmt: skip
    return _C.all_gather(_native(group), x, dim, sizes, grad, out, return_sizes, async_op)


@_private.never_compile
def all_gather_list(x: Tensor, *, grad: _Grad = None, group: GroupLike = None) -> list[Tensor]:
    """Gives every rank's tensor, in rank order. Their shapes may differ in any way."""
    return _C.all_gather_list(_native(group), x, grad)


def all_reduce(
    x: Tensor,
    op: _Op = "sum",
    *,
    grad: _Grad = None,
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> _t.Any:
    """Reduces the ranks' tensors, in rank order, so that all get the same bits. `out` may be `x`.

    NaN propagates through every `op`. `"max"` and `"min"` share the gradient among the winners.
    """
    if _compiling():
        return _traced(all_reduce, x, op=op, grad=grad, group=group, out=out, async_op=async_op)
    return _C.all_reduce(_native(group), x, op, grad, out, async_op)


def reduce_scatter(
    x: Tensor,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    op: _Op = "sum",
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> _t.Any:
    """Reduces the ranks' tensors, and gives each rank its piece along `dim`.

    Without `sizes` the pieces are those of `torch.chunk`, with empty ones at the end.
    """
    if _compiling():
        return _traced(
            reduce_scatter, x, dim=dim, sizes=sizes, op=op, group=group, out=out, async_op=async_op,
        )  # fmt: skip
    return _C.reduce_scatter(_native(group), x, dim, sizes, op, out, async_op)


def all_to_all(
    x: Tensor,
    dim: int = 0,
    cat_dim: int | None = None,
    *,
    sizes: Sequence[int] | None = None,
    recv_sizes: Sequence[int] | None = None,
    return_sizes: bool = False,
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> _t.Any:
    """Cuts `x` along `dim` by this rank's `sizes`, and joins what arrives along `cat_dim`.

    `cat_dim` is `dim` by default. `recv_sizes` and the sizes that `return_sizes` gives are the
    lengths along `cat_dim` of what each rank sends this one.
    """
    if _compiling():
        return _traced(
            all_to_all, x, dim=dim, cat_dim=cat_dim, sizes=sizes, recv_sizes=recv_sizes,
            return_sizes=return_sizes, group=group, out=out, async_op=async_op,
        )  # fmt: skip
    return _C.all_to_all(
        _native(group), x, dim, cat_dim, sizes, recv_sizes, out, return_sizes, async_op
    )


def scatter(
    x: Tensor | None,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    group_src: int = 0,
    group: GroupLike = None,
) -> Tensor:
    """Cuts the source's `x` along `dim`, and gives each rank its piece. Other ranks pass `None`."""
    if _compiling():
        return _traced(scatter, x, dim=dim, sizes=sizes, group_src=group_src, group=group)
    return _C.scatter(_native(group), x, dim, sizes, group_src)


def gather(
    x: Tensor | None,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    group_dst: int = 0,
    group: GroupLike = None,
) -> Tensor:
    """Joins the ranks' pieces along `dim` on one rank.

    The others get a tensor of length 0 along `dim`, and must call backward through it too.
    """
    if _compiling():
        return _traced(gather, x, dim=dim, sizes=sizes, group_dst=group_dst, group=group)
    return _C.gather(_native(group), x, dim, sizes, group_dst)


def broadcast(
    x: Tensor | None, *, group_src: int = 0, grad: _Grad = None, group: GroupLike = None
) -> Tensor:
    """Gives every rank a copy of the source's `x`. Other ranks pass `None`."""
    if _compiling():
        return _traced(broadcast, x, group_src=group_src, grad=grad, group=group)
    return _C.broadcast(_native(group), x, group_src, grad)


def split(
    x: Tensor, dim: int = 0, *, sizes: Sequence[int] | None = None, group: GroupLike = None
) -> Tensor:
    """Takes this rank's piece of a tensor that all ranks hold. Backward all-gathers."""
    if _compiling():
        return _traced(split, x, dim=dim, sizes=sizes, group=group)
    return _C.split(_native(group), x, dim, sizes, False)


def sum_grad(x: Tensor, *, group: GroupLike = None) -> Tensor:
    """The identity, whose backward all-reduces. For a replicated input to a sharded weight."""
    if _compiling():
        return _traced(sum_grad, x, group=group)
    return _C.sum_grad(_native(group), x, False)


@_private.never_compile
def transport(group: GroupLike = None) -> str:
    """`"shm"` or `"c10d"`. If the group has made no call yet, every rank must call this."""
    native = _native(group)
    return native.transport() if native.size > 1 else _rendezvous.choose([_rendezvous.wish()], [])
