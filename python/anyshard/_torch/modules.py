"""A module's private tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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
