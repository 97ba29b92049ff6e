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


def never_compiled_itself(function: _F) -> _F:
    """As `inline_only`, but what the function calls may be compiled."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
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


# The functions on ShardedTensors that a graph holds as one node, by name. Each comes with a function
# that gives its results' shapes, from plain tensors of the global shapes.
NODES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def as_one_node(name: str, /, *args: Any, **kwargs: Any) -> Any:
    is_fake = torch._guards.active_fake_mode() is not None
    return NODES[name][is_fake](*args, **kwargs)


@constant_result
def _allow_in_graph() -> None:
    """Dynamo runs this as it reads it. To call it any earlier would import Dynamo with anyshard."""
    torch.compiler.allow_in_graph(as_one_node)


def in_graph(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """For Dynamo to trace: a call of `NODES[name]`."""
    _allow_in_graph()
    return as_one_node(name, *args, **kwargs)


assume = torch._check  # tells the compiler a fact about a number that depends on data


def keep_address(x: torch.Tensor) -> None:
    """Promises that `x` stays where it is, so that a CUDA graph may write to it."""
    torch._dynamo.mark_static_address(x)


def leave_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """Marks an operator as having side effects, so that the compiler never reorders, repeats or
    drops it."""
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


@never_compiled_itself
def is_compiler_watching() -> bool:
    """Whether the caller runs beneath `torch.compile`, which may compile what it calls."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
