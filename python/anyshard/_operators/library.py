"""Registers operators, and says how `torch.compile` is to treat the Python around them."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from anyshard import _C, _private

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Function = Callable[..., Any]

_library = torch.library.Library("anyshard", "DEF")

compiling = torch.compiler.is_compiling


def no_backward(ctx: Any, *grads: Any) -> None:
    raise RuntimeError("compiled anyshard calls can be differentiated once only")


def define(
    schema: str,
    run: _Function,
    fake: _Function,
    backward: _Function = no_backward,
    keep: _Function | None = None,
    *,
    ordered: bool = False,
) -> Any:
    """An `ordered` operator is never moved past another, repeated or dropped."""
    name = _library.define(schema)
    qualified = f"anyshard::{name}"
    _library.impl(name, _private.never_compile(run), "CompositeExplicitAutograd")
    operator = getattr(torch.ops.anyshard, name).default

    def traced(*arguments: Any) -> Any:
        if ordered:
            _private.keep_in_order_in_inductor(operator)
        return fake(*arguments)

    torch.library.register_fake(qualified, traced, lib=_library)
    torch.library.register_autograd(qualified, backward, setup_context=keep, lib=_library)
    if ordered:
        _private.keep_in_order(_library, qualified)
    return operator


def no_gradients(inputs: tuple[Any, ...]) -> list[Any]:
    """What a backward returns for inputs that get none. A list of tensors takes a list."""
    return [
        [None] * len(x) if isinstance(x, list) and all(isinstance(t, Tensor) for t in x) else None
        for x in inputs
    ]


def whole_or_eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles all of a call or none of it, so that `compiling()` cannot change on the way."""
    _private.inline_only(function)

    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace(co_name=function.__name__)  # a cache of its own
    return functools.wraps(function)(entry)


def check_plain(x: object, argument: str) -> None:
    if not compiling():
        _C.check_plain(x, argument)
    elif not isinstance(x, Tensor) or hasattr(x, "to_local"):
        _private.leave_graph(f"{argument} is not a plain tensor")


@_private.inline_only
def either(operator: _Function, eager: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The operator, for plain tensors and integers. `eager` has the errors for the rest."""
    if not compiling():
        return eager(*arguments)
    for x in arguments:
        if not isinstance(x, int):
            check_plain(x, "an argument")
    return operator(*arguments)  # type: ignore[no-any-return]


def fixed(number: _R) -> _R:
    """Makes a compiled graph specific to this number."""
    if not compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # a second's work

    return guard_scalar(number)  # type: ignore[arg-type, return-value]
