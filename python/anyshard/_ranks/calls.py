"""The native calls of `comm`, `ops` and `vocab`, in a form that Dynamo can put in a graph.

Dynamo reads Python and cannot look into C++. So it records each call whole, with the group's name in
place of the group. The compiler then runs the call under a tracer, and the gate in
csrc/kernels/tracers.h turns it into operators. A compiled rank and an eager one send the same headers.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from anyshard import _C
from anyshard._ranks import groups
from anyshard._torch import compiler, operators  # noqa: F401  # it registers the fake forms

_P = ParamSpec("_P")
_R = TypeVar("_R")
_REDUCTIONS = {"sum": ReduceOp.SUM, "avg": ReduceOp.AVG, "max": ReduceOp.MAX, "min": ReduceOp.MIN}


def _in_graph(name: str, group: str | None, link: Any, *arguments: Any) -> Any:
    """Dynamo leaves a call that raises NotImplementedError out of the graph, and makes it eagerly.
    So every rank hears of an invalid argument as usual."""
    first = [] if group is None else [(groups.named(group), *link) if link else groups.named(group)]
    try:
        return getattr(_C, name)(*first, *arguments)
    except Exception as error:
        if _C.is_traced():
            raise NotImplementedError(f"anyshard cannot compile this call: {error}") from error
        raise


@compiler.constant_result
def _allow_in_graph() -> None:
    """Dynamo runs this as it reads it. To call it any earlier would import Dynamo with anyshard."""
    torch.compiler.allow_in_graph(_in_graph)


def _native(function: Callable[_P, _R], *, has_group: bool = True) -> Callable[_P, _R]:
    """Wraps a native function for Dynamo. If it `has_group`, its first argument is a group, or a
    tuple that starts with one."""
    name = function.__name__

    @compiler.inline_only
    def call(*arguments: Any) -> Any:
        if not is_dynamo_compiling():
            return function(*arguments)  # type: ignore[call-arg]
        _allow_in_graph()
        if not has_group:
            return _in_graph(name, None, (), *arguments)
        group, *link = arguments[0] if type(arguments[0]) is tuple else arguments[:1]
        return _in_graph(name, groups.describe(group)[0], link, *map(_as_constant, arguments[1:]))

    return call  # type: ignore[return-value]


def _as_constant(argument: Any) -> Any:
    """A graph can hold the name of a ReduceOp, but not the object."""
    for word in _REDUCTIONS:
        if _REDUCTIONS[word] is argument:
            return word
    return argument


_all_gather, _all_to_all = _native(_C.all_gather), _native(_C.all_to_all)
all_reduce, reduce_scatter = _native(_C.all_reduce), _native(_C.reduce_scatter)
scatter, gather, broadcast = _native(_C.scatter), _native(_C.gather), _native(_C.broadcast)
split, sum_grad = _native(_C.split), _native(_C.sum_grad)
log_probs, kl_divergence = _native(_C.log_probs), _native(_C.kl_divergence)
head_log_probs, head_total = _native(_C.head_log_probs), _native(_C.head_total)
checked_index = _native(_C.checked_index)
masked_gather = _native(_C.masked_gather, has_group=False)
masked_embedding = _native(_C.masked_embedding, has_group=False)
top_indices = _native(_C.top_indices, has_group=False)


@compiler.inline_only
def all_gather(
    group: Any, x: Any, dim: int, sizes: Any, grad: Any, out: Any, return_sizes: bool, later: bool
) -> Any:
    if is_dynamo_compiling() and return_sizes:  # a call in a graph can give only tensors
        return _all_gather(group, x, dim, sizes, grad, out, False, later), list(sizes or ())
    return _all_gather(group, x, dim, sizes, grad, out, return_sizes, later)


@compiler.inline_only
def all_to_all(
    group: Any, x: Any, dim: int, cat_dim: Any, sizes: Any, arriving: Any, out: Any,
    return_sizes: bool, later: bool,
) -> Any:  # fmt: skip
    if not is_dynamo_compiling():
        return _all_to_all(group, x, dim, cat_dim, sizes, arriving, out, return_sizes, later)
    if arriving is None:
        arriving = _arriving(group, x, dim, cat_dim, sizes)
    result = _all_to_all(group, x, dim, cat_dim, sizes, arriving, out, False, later)
    return (result, list(arriving)) if return_sizes else result


def _arriving(group: Any, x: torch.Tensor, dim: int, cat_dim: Any, sizes: Any) -> list[int]:
    """Learns the lengths that will arrive, by one more exchange. Dynamo traces its `tolist` only
    under `fullgraph=True`, and otherwise runs the whole call eagerly."""
    ranks = groups.describe(group)[2]
    if cat_dim is not None and (cat_dim - dim) % x.dim():
        sizes = [x.shape[cat_dim]] * ranks
    elif sizes is None:
        step = (x.shape[dim] + ranks - 1) // ranks
        sizes = [max(0, min(step, x.shape[dim] - rank * step)) for rank in range(ranks)]
    ones, counts = [1] * ranks, torch.tensor(sizes, device="cpu")
    lengths: list[int] = _all_to_all(group, counts, 0, 0, ones, ones, None, False, False).tolist()
    for length in lengths:
        compiler.assume(length >= 0)
    return lengths


@compiler.inline_only
def discover_sizes(link: Any, length: int) -> list[int]:
    if is_dynamo_compiling():
        if groups.describe(link[0])[2] == 1:
            return [length]
        compiler.leave_graph("without `sizes`, only the other ranks know theirs")
    return _C.discover_sizes(link, length)


@compiler.inline_only
def check_plain(x: object, argument: str) -> None:
    if not (is_dynamo_compiling() and isinstance(x, torch.Tensor) and not hasattr(x, "to_local")):
        _check_plain(x, argument)


@compiler.inline_only
def place_in(group: Any) -> tuple[int, int]:
    """This rank, and how many there are."""
    if is_dynamo_compiling():
        return groups.describe(group)[1:]
    native = groups.native(group)
    return native.rank, native.size


@compiler.inline_only
def fixed(number: float) -> float:
    """Makes a compiled graph specific to this number."""
    if not is_dynamo_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


_check_plain = compiler.never_compile(lambda x, argument: _C.check_plain(x, argument))
refuse = compiler.never_compile(lambda group, error: _C.refuse(group, error))


def whole_or_eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that makes several of these calls: compiles all of them, or none."""
    compiler.inline_only(function)

    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    # torch.compile keeps its graphs on the code object, and limits how many each may have.
    entry.__code__ = entry.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(entry)
