"""The native calls as `torch.compile` sees them: operators, and the shapes of their results.

The operators and their derivatives are in csrc/autograd. Each function here takes the arguments of
its namesake in `_C`. It raises for a call that has no place in a graph, because its arguments are
wrong or only the other ranks know its shape. calls.py then makes that call eagerly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from anyshard._ranks import groups
from anyshard._ranks.groups import GroupLike
from anyshard._torch import compiler, operators

# As in csrc/bindings/vocab.cpp: (group, caller, settings, shared), and what is wanted of each row.
Link = tuple[Any, str, str, Sequence[Tensor]]
Rows = tuple[Tensor, Tensor | None, int, float, float, bool, bool]

_ops = torch.ops.anyshard
_REDUCTIONS = {"sum": ReduceOp.SUM, "avg": ReduceOp.AVG, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
_COLLECTIVES = {name: getattr(_ops, name).default for name in operators.COLLECTIVES}


def check_plain(x: object, argument: str) -> None:
    if not isinstance(x, Tensor) or hasattr(x, "to_local"):
        raise TypeError(f"{argument} is not a plain tensor")


def refuse(*_: Any) -> NoReturn:
    raise ValueError("the other ranks have to hear of an invalid argument")


def place_in(group: GroupLike) -> tuple[int, int]:
    return groups.describe(group)[1:]


def fixed(number: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # takes a second

    return guard_scalar(number)


def _collective(
    name: str, group: GroupLike, x: Tensor, dim: int = 0, sizes: Any = None, *,
    cat_dim: int | None = None, recv_sizes: Any = None, op: Any = "sum", grad: str | None = None,
    out: Tensor | None = None, root: int = 0, return_sizes: bool = False, async_op: bool = False,
    caller: Sequence[Any] = ("", "", ()),
) -> Any:  # fmt: skip
    if x is None or async_op or (sizes is None and "gather" in name):
        raise ValueError("only the other ranks know the shape")
    check_plain(x, "x")
    key, rank, ranks = groups.describe(group)
    root, op, shape = fixed(root), op if isinstance(op, str) else _word_for(op), list(x.shape)
    if name not in ("all_reduce", "broadcast", "sum_grad"):
        if "gather" in name:
            shape = shape or [1]
        dim = range(len(shape))[fixed(dim)]
        sizes = _chunks(shape[dim], ranks) if sizes is None else _checked(sizes)
        length = sum(sizes) if "gather" in name else sum(sizes[rank::ranks])
        shape[dim] = 0 if name == "gather" and rank != root else length
    cat_dim = dim if cat_dim is None else range(len(shape))[fixed(cat_dim)]
    if name == "all_to_all":
        sent = sizes if cat_dim == dim else [x.shape[cat_dim]] * ranks
        recv_sizes = _arriving(sent, group, ranks) if recv_sizes is None else _checked(recv_sizes)
        shape[cat_dim] = sum(recv_sizes)
    # The phase, 0, is the operator's to change once it knows that there will be a backward.
    result = _COLLECTIVES[name](
        x, shape, dim, cat_dim, root, sizes, recv_sizes, op, grad, 0, key, *caller
    )
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ValueError("`out` does not fit the result")
        result = out.copy_(result)
    return (result, recv_sizes or sizes) if return_sizes else result


def _arriving(sent: Any, group: GroupLike, ranks: int) -> list[int]:
    """One more exchange. Only `fullgraph=True` traces `tolist`: else the whole call is eager."""
    ones, counts = [1] * ranks, torch.tensor(sent, device="cpu")
    lengths: list[int] = _collective("all_to_all", group, counts, 0, ones, recv_sizes=ones).tolist()
    for length in lengths:
        compiler.assume(length >= 0)
    return lengths


def _checked(sizes: Any) -> list[int]:
    if not isinstance(sizes, list | tuple) or any(size < 0 for size in sizes):
        raise ValueError("sizes must be a list or tuple of lengths")
    return list(sizes)


def _chunks(length: int, ranks: int) -> list[int]:
    step = (length + ranks - 1) // ranks
    return [max(0, min(step, length - rank * step)) for rank in range(ranks)]


def _word_for(op: object) -> str:
    for word in _REDUCTIONS:
        if _REDUCTIONS[word] is op:  # torch 2.11 can trace this, but not ==
            return word
    return next(word for word in _REDUCTIONS if _REDUCTIONS[word] == op)


def collective(name: str, parameters: str) -> Callable[..., Any]:
    """`parameters` names what the native function takes after the group and `x`."""
    names = parameters.split()

    def traced(group: GroupLike, x: Tensor, *values: Any) -> Any:
        return _collective(name, group, x, **dict(zip(names, values, strict=False)))

    return traced


def _check_lookup(table: Tensor, index: Tensor, *numbers: Any) -> None:
    check_plain(table, "the shard")
    check_plain(index, "index")
    if not all(isinstance(number, int | torch.SymInt) for number in numbers):
        raise TypeError("dim and start must be ints")


def masked_gather(shard: Tensor, dim: int, index: Tensor, start: int) -> Any:
    _check_lookup(shard, index, dim, start)
    return _ops.masked_gather(shard, index, dim, start)


def masked_embedding(index: Tensor, weight: Tensor, start: int, padding: int) -> Any:
    _check_lookup(weight, index, start)
    return _ops.masked_embedding(weight, index, start, padding, True)


def top_indices(logits: Tensor, k: int) -> Any:
    return _ops.top_indices(logits, k)


def discover_sizes(link: Link, length: int) -> list[int]:
    if place_in(link[0])[1] > 1:
        raise ValueError("only the other ranks know their sizes")
    return [length]


def linked_all_reduce(link: Link, x: Tensor) -> Any:
    return _collective("all_reduce", link[0], x, grad="local", caller=link[1:])


def linked_sum_grad(link: Link, x: Tensor) -> Any:
    return _collective("sum_grad", link[0], x, caller=link[1:])


def linked_all_gather(link: Link, x: Tensor, sizes: Any) -> Any:
    return _collective(
        "all_gather", link[0], x, 0, sizes, grad="local", return_sizes=True, caller=link[1:]
    )


def _named(link: Link) -> Link:
    return groups.describe(link[0])[0], *link[1:]


def log_probs(link: Link, logits: Tensor, rows: Rows) -> Any:
    return _ops.log_probs(logits, *rows, *_named(link))


def head_log_probs(link: Link, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows) -> Any:
    return _ops.head_log_probs(x, weight, bias, *rows, *_named(link))


def head_total(
    link: Link, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows, factors: list[Tensor]
) -> Any:
    return _ops.head_total(x, weight, bias, *rows, factors, *_named(link))


def kl_divergence(link: Link, logits: Tensor, target: Tensor, scale: float) -> Any:
    return _ops.kl_divergence(logits, target, scale, *_named(link))[0]


def checked_index(
    group: GroupLike, index: Tensor, classes: int, ignored: int | None, what: str
) -> Any:
    return _ops.checked_index(index, classes, ignored, what, groups.describe(group)[0])
