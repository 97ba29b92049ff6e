"""One operator for each synchronous collective. Their backward mirrors autograd/collectives.cpp."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _C, _groups
from anyshard._operators import callers
from anyshard._operators.library import define, no_gradients


class Call(NamedTuple):
    """An operator's arguments after `x`."""

    # The result's. As an argument it keeps the ranks' graphs apart in the compiler's cache.
    shape: Sequence[int]
    dim: int = 0
    cat_dim: int = 0
    root: int = 0
    sizes: Sequence[int] | None = None
    recv_sizes: Sequence[int] | None = None
    op: str = "sum"
    grad: str | None = None
    phase: str = "inference"  # or "forward", which will have a "backward"
    group: str = ""
    caller: str = ""
    settings: str = ""
    shared: Sequence[Tensor] = ()


_ARGUMENTS = (
    "Tensor x, SymInt[] shape, int dim, int cat_dim, int root, SymInt[]? sizes, "
    f"SymInt[]? recv_sizes, str op, str? grad, str phase, {callers.SCHEMA}"
)


def phase_of(x: Tensor) -> str:
    return "forward" if x.requires_grad and torch.is_grad_enabled() else "inference"


def _communicate(name: str, x: Tensor, call: Call) -> tuple[Tensor, list[int]]:
    caller = callers.caller_of(call.caller, call.settings, call.shared, callers.is_checked(x))
    return _C.collective(
        _groups.named(call.group), name, x, (call.dim, call.cat_dim, call.root), call.sizes,
        call.recv_sizes, call.op, call.grad, caller, call.phase,
    )  # fmt: skip


def _operator(name: str) -> Any:
    def run(x: Tensor, *arguments: Any) -> Tensor:
        call = Call(*arguments)
        result, _ = _communicate(name, x, call)
        if result.shape != tuple(call.shape) or result.dtype != x.dtype:
            raise RuntimeError(
                f"{name} was compiled for a {x.dtype} result of shape {tuple(call.shape)}, but the "
                f"other ranks make it {result.dtype} {tuple(result.shape)}. A rank with no data "
                "must pass None, or a tensor with the others' dtype and dimensions."
            )
        return result.clone(memory_format=torch.contiguous_format) if name == "sum_grad" else result

    return define(
        f"{name}({_ARGUMENTS}) -> Tensor",
        run,
        lambda x, shape, *_: x.new_empty(shape),
        functools.partial(_backward, name),
        _keep,
        ordered=True,
    )


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.call, ctx.shape = Call(*inputs[1:])._replace(shared=()), inputs[0].shape
    ctx.others = no_gradients(inputs[1:])
    if ctx.call.op in ("max", "min"):
        ctx.save_for_backward(inputs[0], output)


def _backward(name: str, ctx: Any, g: Tensor) -> tuple[Any, ...]:
    return _gradient(name, ctx.call, ctx.shape, g, *ctx.saved_tensors), *ctx.others


def _gradient(name: str, call: Call, shape: torch.Size, g: Tensor, *saved: Tensor) -> Any:
    group = _groups.named(call.group)

    def undo(name: str, x: Tensor, result: Sequence[int] = shape, /, **options: Any) -> Any:
        back = Call(result, phase="backward", group=call.group, caller=call.caller, **options)
        return OPERATORS[name](x, *back)

    def through_op(g: Tensor, x: Any = None, reduced: Any = None) -> Tensor:
        if call.op in ("sum", "avg"):
            return g if call.op == "sum" else g / group.size
        wins = x.eq(reduced) | x.isnan()
        return torch.where(wins, g / undo("all_reduce", wins.int(), grad="local"), 0)

    cut = {"dim": call.dim, "sizes": call.sizes}
    piece = "reduce_scatter" if call.grad == "sum" else "split"
    if call.grad is None and name in ("all_gather", "all_reduce", "broadcast"):
        return _unsaid_gradient(g, shape, name)
    match name:
        case "all_gather":
            return undo(piece, g, shape or (1,), **cut).view(shape)
        case "broadcast":
            runs = [g.numel() if rank == call.root else 0 for rank in range(group.size)]
            own = undo(piece, g.flatten(), [runs[group.rank]], sizes=runs)
            return own.view(shape) if group.rank == call.root else g.new_zeros(shape)
        case "split":
            return undo("all_gather", g, grad="local", **cut)
        case "reduce_scatter":
            whole = undo("all_gather", g, grad="sum", **cut)
            if saved:
                saved = saved[0], undo("all_gather", saved[1].detach(), grad="sum", **cut)
            return through_op(whole, *saved)
        case "all_reduce":
            if call.grad == "sum":
                g = undo("all_reduce", g, grad="sum")
            elif torch.is_grad_enabled():
                g = undo("sum_grad", g)
            return through_op(g, *saved)
        case "sum_grad":
            return undo("all_reduce", g, grad="local")
        case "all_to_all":
            swapped = {"sizes": call.recv_sizes, "recv_sizes": call.sizes}
            return undo("all_to_all", g, dim=call.cat_dim, cat_dim=call.dim, **swapped)
        case "scatter":
            if group.rank == call.root:
                return undo("gather", g, root=call.root, **cut)
            nothing = undo("gather", g, resized(shape, call.dim, 0), root=call.root, **cut)
            return nothing.sum().expand(shape)
    return undo("scatter", g, shape or (1,), root=call.root, **cut).view(shape)


def resized(shape: Sequence[int], dim: int, length: int) -> list[int]:
    lengths = list(shape)
    lengths[dim] = length
    return lengths


def _refuse_gradient(g: Tensor, shape: Sequence[int], name: str) -> Tensor:
    # A compiled backward runs for all of its graph's results, with zeros for those not in use.
    if g.any():
        raise RuntimeError(
            f"backward reached an {name} that was called without `grad`. Pass "
            'grad="sum" if each rank has a loss of its own and the gradients are to be added, or '
            'grad="local" if all ranks compute the same loss.'
        )
    return g.new_zeros(shape)


_unsaid_gradient = define(
    "unsaid_gradient(Tensor g, SymInt[] shape, str name) -> Tensor",
    _refuse_gradient,
    lambda g, shape, name: g.new_empty(shape),
)

_NAMES = "all_gather all_reduce reduce_scatter all_to_all scatter gather broadcast split sum_grad"
OPERATORS = {name: _operator(name) for name in _NAMES.split()}
