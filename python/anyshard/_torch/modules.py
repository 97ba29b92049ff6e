"""A module's private tables."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._torch.compiler import never_compile, never_compiled_itself

CALL = "_call_impl"  # the method that runs a module's hooks and its forward


def remove_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )


def modules_of(root: torch.nn.Module) -> list[torch.nn.Module]:
    """As `root.modules()`, in another order. It is quick enough for every call of a model."""
    found, seen = [root], {None, root}
    for module in found:  # which grows
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def parameters_of(modules: Sequence[torch.nn.Module]) -> list[Tensor]:
    return [x for module in modules for x in module._parameters.values() if x is not None]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def unwrapped(model: Any) -> Any:
    """The model inside any wrappers of `torch.compile` or DDP."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def own_parameters(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, x) for name, x in dict.items(module._parameters) if x is not None]


def table_of_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def replace_table_of_parameters(module: torch.nn.Module, kind: type[dict[str, Any]]) -> None:
    if type(module._parameters) is dict and module._parameters:
        module._parameters = kind(module._parameters)


@never_compile
def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules


@never_compiled_itself
def usual_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the module's hooks and its `forward`."""
    return type(module)._call_impl(module, *args, **kwargs)


def replace_call(
    module: torch.nn.Module, call: Callable[..., Any], around_compiled: Callable[[Any], Any]
) -> None:
    """Makes `module(...)` run `call(module, ...)`, around its hooks too. If `module.compile()` has
    been called, its result goes through `around_compiled`."""
    if CALL not in vars(module):
        vars(module)[CALL] = types.MethodType(call, module)
        if module._compiled_call_impl:
            module._compiled_call_impl = around_compiled(module._compiled_call_impl)


def replace_apply(module: torch.nn.Module, apply: Callable[..., Any]) -> None:
    """Makes `to`, `to_empty` and their like call `apply(the usual method, ...)`."""
    vars(module)["_apply"] = functools.partial(apply, module._apply)
