"""The native calls that `comm`, `ops` and `vocab` make, whether or not they are being compiled.

An eager call goes straight to C++. A traced one becomes an operator, which leads to the same C++
and the same derivative. So a compiled rank and an eager one understand each other.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_compiling

from anyshard import _C
from anyshard._ranks import groups, traced
from anyshard._torch import compiler

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _either(eager: Callable[_P, _R], in_graph: Callable[..., Any]) -> Callable[_P, _R]:
    """A call that cannot be in a graph runs between two, so every rank hears of an error as usual."""

    @compiler.inline_only
    def call(*arguments: Any) -> Any:
        if is_compiling():
            try:
                return in_graph(*arguments)
            except Exception:
                compiler.leave_graph(
                    "an anyshard call is compiled only if it is synchronous, and has plain "
                    "tensors, `sizes` and valid arguments"
                )
        return eager(*arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def whole_or_eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that makes several of these calls: compiles all of them, or none."""
    compiler.inline_only(function)

    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    # torch.compile keeps its graphs on the code object, and limits how many each may have.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(entry)


def _place_in(group: Any) -> tuple[int, int]:
    native = groups.native(group)
    return native.rank, native.size


def _number(number: float) -> float:
    return number


all_gather = _either(
    _C.all_gather, traced.collective("all_gather", "dim sizes grad out return_sizes async_op")
)
all_reduce = _either(_C.all_reduce, traced.collective("all_reduce", "op grad out async_op"))
reduce_scatter = _either(
    _C.reduce_scatter, traced.collective("reduce_scatter", "dim sizes op out async_op")
)
all_to_all = _either(
    _C.all_to_all,
    traced.collective("all_to_all", "dim cat_dim sizes recv_sizes out return_sizes async_op"),
)
scatter = _either(_C.scatter, traced.collective("scatter", "dim sizes root"))
gather = _either(_C.gather, traced.collective("gather", "dim sizes root"))
broadcast = _either(_C.broadcast, traced.collective("broadcast", "root grad"))
split = _either(_C.split, traced.collective("split", "dim sizes"))
sum_grad = _either(_C.sum_grad, traced.collective("sum_grad", ""))

masked_gather = _either(_C.masked_gather, traced.masked_gather)
masked_embedding = _either(_C.masked_embedding, traced.masked_embedding)
top_indices = _either(_C.top_indices, traced.top_indices)

discover_sizes = _either(_C.discover_sizes, traced.discover_sizes)
linked_all_gather = _either(_C.linked_all_gather, traced.linked_all_gather)
linked_all_reduce = _either(_C.linked_all_reduce, traced.linked_all_reduce)
linked_sum_grad = _either(_C.linked_sum_grad, traced.linked_sum_grad)
log_probs = _either(_C.log_probs, traced.log_probs)
head_log_probs = _either(_C.head_log_probs, traced.head_log_probs)
head_total = _either(_C.head_total, traced.head_total)
kl_divergence = _either(_C.kl_divergence, traced.kl_divergence)

checked_index = _either(_C.checked_index, traced.checked_index)
check_plain = _either(_C.check_plain, traced.check_plain)
refuse = _either(_C.refuse, traced.refuse)
place_in = _either(_place_in, traced.place_in)  # this rank, and how many there are
fixed = _either(_number, traced.fixed)  # makes a compiled graph specific to this number
