"""What `torch.compile` is told about functions, classes and operators."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def inline_only(function: _F) -> _F:
    """Lets `torch.compile` trace the function as a part of its caller, but never compile it by
    itself."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def trace_instead(stand_in: object, function: Callable[..., Any]) -> None:
    """Where `torch.compile` meets `stand_in`, it traces `function`."""
    stand_in._torchdynamo_inline = function  # type: ignore[attr-defined]


def never_compile(function: _F) -> _F:
    """`torch.compiler.disable`, without its second of imports and its cost on each call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return inline_only(function)


def constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without its imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


assume = torch._check  # tells the compiler a fact about a number that depends on data


def leave_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """Marks an operator as having side effects, so that the compiler never reorders, repeats or
    drops it."""
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)
