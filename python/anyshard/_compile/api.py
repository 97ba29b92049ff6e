"""`anyshard.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import nn

from anyshard._compile.capture import is_wanted
from anyshard._fully_sharded.forward import run
from anyshard._fully_sharded.team import place_of
from anyshard._torch.compiler import never_compiled_itself
from anyshard._torch.patches.dynamo import forget_frames_between_graphs

_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def compile(function_or_module: _F, **torch_compile_arguments: Any) -> _F: ...
@overload
def compile(
    function_or_module: None = None, **torch_compile_arguments: Any
) -> Callable[[_F], _F]: ...
def compile(function_or_module: Any = None, **torch_compile_arguments: Any) -> Any:
    """`torch.compile` for a function or module that uses ShardedTensors. Their operations and
    collectives become part of each rank's graph, forward and backward.

    Every rank compiles the same functions. Without the first argument it gives a decorator.
    """
    if function_or_module is None:
        return functools.partial(compile, **torch_compile_arguments)
    if not callable(function_or_module):
        kind = type(function_or_module).__name__
        raise TypeError(f"compile takes a function or a module, not {kind}")
    forget_frames_between_graphs()
    compiled = torch.compile(function_or_module, **torch_compile_arguments)
    if compiled is function_or_module:  # compiling is turned off
        return compiled
    if isinstance(compiled, nn.Module):
        compiled.forward = wanting(compiled.forward)
        # Torch's own containers are traced from outside their call, where no weight is whole yet.
        if place_of(function_or_module):
            compiled.forward = _in_forward_of(function_or_module, compiled.forward)
        return compiled
    return wanting(compiled)


def _in_forward_of(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(
        functools.partial(run, module, function, True), function, updated=()
    )


def wanting(function: _F) -> _F:
    """Within its calls, Dynamo puts ShardedTensors into its graphs."""

    @functools.wraps(function, updated=())
    @never_compiled_itself
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        before = is_wanted.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            is_wanted.reset(before)

    return call  # type: ignore[return-value]
