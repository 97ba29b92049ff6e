"""`anyshard.comm` under `torch.compile`: works out the shape of a result, and calls its operator.

A call whose shape only the other ranks know, or whose arguments are wrong, leaves the graph and
runs eagerly. So every rank hears of an error as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from anyshard import _groups, _private
from anyshard._operators.collectives import OPERATORS, Call, phase_of, resized
from anyshard._operators.library import check_plain, compiling, fixed

_R = TypeVar("_R")
_OPS = {"sum": ReduceOp.SUM, "avg": ReduceOp.AVG, "max": ReduceOp.MAX, "min": ReduceOp.MIN}


@_private.inline_only
def call(function: Callable[..., _R], x: Any, **options: Any) -> _R:
    if compiling():
        try:
            return _traced(function.__name__, x, **options)  # type: ignore[no-any-return]
        except Exception:
            _private.leave_graph(
                f"anyshard.comm.{function.__name__} is compiled only if it is synchronous, and "
                "has a tensor, `sizes` and valid arguments"
            )
    return function(x, **options)


def _traced(
    name: str, x: Tensor, group: _groups.GroupLike, dim: int = 0, cat_dim: int | None = None,
    sizes: Sequence[int] | None = None, recv_sizes: Sequence[int] | None = None, op: Any = "sum",
    grad: str | None = None, out: Tensor | None = None, group_src: int = 0, group_dst: int = 0,
    return_sizes: bool = False, async_op: bool = False,
) -> Any:  # fmt: skip
    if x is None or async_op or (sizes is None and "gather" in name):
        raise ValueError("only the other ranks know the shape")
    check_plain(x, "x")
    key, rank, ranks = _groups.describe(group)
    root = fixed(group_src + group_dst)
    op = op if isinstance(op, str) else _word_for(op)
    shape = list(x.shape)
    if name not in ("all_reduce", "broadcast", "sum_grad"):
        if "gather" in name:
            shape = shape or [1]
        dim = range(len(shape))[fixed(dim)]
        sizes = _chunks(shape[dim], ranks) if sizes is None else _checked(sizes)
        length = sum(sizes) if "gather" in name else sum(sizes[rank::ranks])
        shape[dim] = 0 if name == "gather" and rank != root else length
    cat_dim = dim if cat_dim is None else range(len(shape))[fixed(cat_dim)]
    if name == "all_to_all":
        if recv_sizes is None:
            sent = sizes if cat_dim == dim else [x.shape[cat_dim]] * ranks
            recv_sizes = _arriving(sent, key, ranks)
        else:
            recv_sizes = _checked(recv_sizes)
        shape = resized(shape, cat_dim, sum(recv_sizes))
    arguments = Call(shape, dim, cat_dim, root, sizes, recv_sizes, op, grad, phase_of(x), key)
    result = OPERATORS[name](x, *arguments)
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ValueError("`out` does not fit the result")
        result = out.copy_(result)
    return (result, recv_sizes or sizes) if return_sizes else result


def _arriving(sent: Any, key: str, ranks: int) -> list[int]:
    """One more exchange. Only `fullgraph=True` traces `tolist`: else the whole call is eager."""
    ones = [1] * ranks
    call = Call([ranks], sizes=ones, recv_sizes=ones, group=key)
    lengths: list[int] = OPERATORS["all_to_all"](torch.tensor(sent, device="cpu"), *call).tolist()
    for length in lengths:
        _private.assume(length >= 0)
    return lengths


def _checked(sizes: Any) -> list[int]:
    if not isinstance(sizes, list | tuple) or any(size < 0 for size in sizes):
        raise ValueError("sizes must be a list or tuple of lengths")
    return list(sizes)


def _chunks(length: int, ranks: int) -> list[int]:
    step = (length + ranks - 1) // ranks
    return [max(0, min(step, length - rank * step)) for rank in range(ranks)]


def _word_for(op: object) -> str:
    for word in _OPS:
        if _OPS[word] is op:  # torch 2.11 can trace this, but not ==
            return word
    return next(word for word in _OPS if _OPS[word] == op)
