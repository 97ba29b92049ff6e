"""Differentiable collectives, and messages between pairs, on plain tensors of any shape.

Everywhere, `group` is a process group, a 1-D `DeviceMesh`, or `None` for the default group; with no
process group at all there is one rank. `sizes` lists each rank's length along `dim`.

A result that every rank holds has two right gradients, so such calls take `grad`:

- `"sum"`: each rank has a loss of its own, and the ranks' gradients are added.
- `"local"`: all ranks compute the same loss, and each keeps its own gradient.

Without `grad` the call works, and a backward through it raises.
"""

from __future__ import annotations

import typing as _t

import torch as _torch

from anyshard import _C
from anyshard._ranks import calls as _calls
from anyshard._ranks import rendezvous as _rendezvous
from anyshard._ranks.groups import native as _native
from anyshard._torch.compiler import never_compile as _never_compile
from anyshard._torch.patches import frameless as _frameless

if _t.TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from torch import Tensor
    from torch.distributed import ReduceOp

    from anyshard._ranks.groups import GroupLike

    _Yes = _t.Literal[True]
    _No = _t.Literal[False]
    _Device = _torch.device | str | int | None
    _Nest = _t.TypeVar("_Nest", bound=Mapping[_t.Any, _t.Any] | list[_t.Any] | tuple[_t.Any, ...])
    _Sizes = Sequence[int] | None
    _Sized = tuple[Tensor, list[int]]
    _Grad = _t.Literal["sum", "local"] | None
    _Op = _t.Literal["sum", "avg", "max", "min"] | ReduceOp | ReduceOp.RedOpType

__all__ = [
    "all_gather",
    "all_gather_list",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "recv",
    "reduce_scatter",
    "scatter",
    "send",
    "shift",
    "split",
    "sum_grad",
    "transport",
]


@_t.overload
def all_gather(
    x: Tensor | None, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., return_sizes: _No = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def all_gather(
    x: Tensor | None, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., return_sizes: _No = ..., async_op: _Yes,
) -> _C.Handle[Tensor]: ...  # fmt: skip
@_t.overload
def all_gather(
    x: Tensor | None, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., return_sizes: _Yes, async_op: _No = ...,
) -> _Sized: ...  # fmt: skip
@_t.overload
def all_gather(
    x: Tensor | None, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., return_sizes: _Yes, async_op: _Yes,
) -> _C.Handle[_Sized]: ...  # fmt: skip
@_t.overload
def all_gather(
    x: _Nest, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., return_sizes: _No = ..., async_op: _No = ...,
) -> _Nest: ...  # fmt: skip
@_t.overload
def all_gather(
    x: Tensor | _Nest | None, dim: int = ..., *, sizes: _Sizes = ..., grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., return_sizes: bool = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_frameless(_C.all_gather, "group x dim sizes grad out return_sizes async_op")
def all_gather(
    x: _t.Any,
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

    A dict, list or tuple of tensors, nested to any depth, gives the same with each tensor gathered.
    """
    return _calls.all_gather(group, x, dim, sizes, grad, out, return_sizes, async_op)


@_never_compile
def all_gather_list(
    x: Tensor | None, *, grad: _Grad = None, group: GroupLike = None
) -> list[Tensor]:
    """Gives every rank's tensor, in rank order. Their shapes may differ in any way.

    `None` stands for `torch.empty(0)`.
    """
    return _C.all_gather_list(group, x, grad)


@_t.overload
def all_reduce(
    x: Tensor, op: _Op = ..., *, grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def all_reduce(
    x: Tensor, op: _Op = ..., *, grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: _Yes,
) -> _C.Handle[Tensor]: ...  # fmt: skip
@_t.overload
def all_reduce(
    x: Tensor, op: _Op = ..., *, grad: _Grad = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_frameless(_C.all_reduce, "group x op grad out async_op")
def all_reduce(
    x: Tensor,
    op: _Op = "sum",
    *,
    grad: _Grad = None,
    group: GroupLike = None,
    out: Tensor | None = None,
    async_op: bool = False,
) -> _t.Any:
    """Reduces the ranks' tensors, so that all get the same bits. `out` may be `x`.

    NaN propagates through every `op`. `"max"` and `"min"` share the gradient among the winners.
    """
    return _calls.all_reduce(group, x, op, grad, out, async_op)


@_t.overload
def reduce_scatter(
    x: Tensor, dim: int = ..., *, sizes: _Sizes = ..., op: _Op = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def reduce_scatter(
    x: Tensor, dim: int = ..., *, sizes: _Sizes = ..., op: _Op = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: _Yes,
) -> _C.Handle[Tensor]: ...  # fmt: skip
@_t.overload
def reduce_scatter(
    x: Tensor, dim: int = ..., *, sizes: _Sizes = ..., op: _Op = ...,
    group: GroupLike = ..., out: Tensor | None = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_frameless(_C.reduce_scatter, "group x dim sizes op out async_op")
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
    return _calls.reduce_scatter(group, x, dim, sizes, op, out, async_op)


@_t.overload
def all_to_all(
    x: Tensor, dim: int = ..., cat_dim: int | None = ..., *, sizes: _Sizes = ...,
    recv_sizes: _Sizes = ..., group: GroupLike = ..., out: Tensor | None = ...,
    return_sizes: _No = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def all_to_all(
    x: Tensor, dim: int = ..., cat_dim: int | None = ..., *, sizes: _Sizes = ...,
    recv_sizes: _Sizes = ..., group: GroupLike = ..., out: Tensor | None = ...,
    return_sizes: _No = ..., async_op: _Yes,
) -> _C.Handle[Tensor]: ...  # fmt: skip
@_t.overload
def all_to_all(
    x: Tensor, dim: int = ..., cat_dim: int | None = ..., *, sizes: _Sizes = ...,
    recv_sizes: _Sizes = ..., group: GroupLike = ..., out: Tensor | None = ...,
    return_sizes: _Yes, async_op: _No = ...,
) -> _Sized: ...  # fmt: skip
@_t.overload
def all_to_all(
    x: Tensor, dim: int = ..., cat_dim: int | None = ..., *, sizes: _Sizes = ...,
    recv_sizes: _Sizes = ..., group: GroupLike = ..., out: Tensor | None = ...,
    return_sizes: _Yes, async_op: _Yes,
) -> _C.Handle[_Sized]: ...  # fmt: skip
@_t.overload
def all_to_all(
    x: Tensor, dim: int = ..., cat_dim: int | None = ..., *, sizes: _Sizes = ...,
    recv_sizes: _Sizes = ..., group: GroupLike = ..., out: Tensor | None = ...,
    return_sizes: bool = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_frameless(_C.all_to_all, "group x dim cat_dim sizes recv_sizes out return_sizes async_op")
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
    return _calls.all_to_all(group, x, dim, cat_dim, sizes, recv_sizes, out, return_sizes, async_op)


def scatter(
    x: Tensor | None,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    group_src: int = 0,
    group: GroupLike = None,
) -> Tensor:
    """Cuts the source's `x` along `dim`, and gives each rank its piece. Other ranks pass `None`."""
    return _calls.scatter(group, x, dim, sizes, group_src)


@_t.overload
def gather(
    x: Tensor | None, dim: int = ..., *, sizes: _Sizes = ..., group_dst: int = ...,
    group: GroupLike = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def gather(
    x: _Nest, dim: int = ..., *, sizes: _Sizes = ..., group_dst: int = ..., group: GroupLike = ...,
) -> _Nest: ...  # fmt: skip
def gather(
    x: _t.Any,
    dim: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    group_dst: int = 0,
    group: GroupLike = None,
) -> _t.Any:
    """Joins the ranks' pieces along `dim` on one rank. `x` is as for `all_gather`.

    The others get a tensor of length 0 along `dim`, and must call backward through it too.
    """
    return _calls.gather(group, x, dim, sizes, group_dst)


def broadcast(
    x: Tensor | None, *, group_src: int = 0, grad: _Grad = None, group: GroupLike = None
) -> Tensor:
    """Gives every rank a copy of the source's `x`. Other ranks pass `None`."""
    return _calls.broadcast(group, x, group_src, grad)


def split(
    x: Tensor, dim: int = 0, *, sizes: Sequence[int] | None = None, group: GroupLike = None
) -> Tensor:
    """Takes this rank's piece of a tensor that all ranks hold. Backward all-gathers."""
    return _calls.split(group, x, dim, sizes, False)


def sum_grad(x: Tensor, *, group: GroupLike = None) -> Tensor:
    """The identity, whose backward all-reduces. For a replicated input to a sharded weight."""
    return _calls.sum_grad(group, x, False)


@_t.overload
def shift(
    x: Tensor, by: int = ..., *, wrap: bool = ..., group: GroupLike = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def shift(
    x: Tensor, by: int = ..., *, wrap: bool = ..., group: GroupLike = ..., async_op: _Yes,
) -> _C.PairHandle: ...  # fmt: skip
@_t.overload
def shift(
    x: Tensor, by: int = ..., *, wrap: bool = ..., group: GroupLike = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_never_compile
def shift(
    x: Tensor, by: int = 1, *, wrap: bool = True, group: GroupLike = None, async_op: bool = False
) -> _t.Any:
    """Sends `x` to rank + `by`, and gives what rank - `by` passed, whatever its shape.

    Without `wrap`, a rank with no source gets an empty tensor, as from `send`.
    """
    return _C.shift(group, x, by, wrap, async_op)


@_t.overload
def send(
    x: Tensor, *, group_dst: int, group: GroupLike = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def send(
    x: Tensor, *, group_dst: int, group: GroupLike = ..., async_op: _Yes,
) -> _C.PairHandle: ...  # fmt: skip
@_t.overload
def send(
    x: Tensor, *, group_dst: int, group: GroupLike = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_never_compile
def send(x: Tensor, *, group_dst: int, group: GroupLike = None, async_op: bool = False) -> _t.Any:
    """Sends `x` to one rank's `recv`.

    Gives an empty tensor. Add its `sum()` to the loss, and backward fetches the gradient of `x`.
    """
    return _C.send(group, x, group_dst, async_op)


@_t.overload
def recv(
    *, group_src: int, device: _Device = ..., group: GroupLike = ..., async_op: _No = ...,
) -> Tensor: ...  # fmt: skip
@_t.overload
def recv(
    *, group_src: int, device: _Device = ..., group: GroupLike = ..., async_op: _Yes,
) -> _C.PairHandle: ...  # fmt: skip
@_t.overload
def recv(
    *, group_src: int, device: _Device = ..., group: GroupLike = ..., async_op: bool = ...,
) -> _t.Any: ...  # fmt: skip
@_never_compile
def recv(
    *, group_src: int, device: _Device = None, group: GroupLike = None, async_op: bool = False
) -> _t.Any:
    """Gives the next tensor that this rank is sent by `group_src`. Backward returns its gradient.

    Its shape, dtype and kind of device come with it, unless `device` says where to put it.
    """
    return _C.recv(group, group_src, None if device is None else _torch.device(device), async_op)


@_never_compile
def transport(group: GroupLike = None) -> str:
    """`"shm"`, `"c10d"` or `"backend"`. If the group has made no call yet, every rank must call this."""
    native = _native(group)
    if native.size == 1:
        wish = _C.wished_transport()
        return wish if wish == "backend" else _rendezvous.choose({0: wish}, {})
    return native.transport()
