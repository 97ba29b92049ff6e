"""Keeps kernels that know nothing of shards away from a sharded model."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from anyshard._sharded.core.tensor import sharded_in
from anyshard.models import _private

# Attention functions that read a tensor's memory directly. A name with a slash, which is a
# repository on the hub, is one too. A function that the user has registered is allowed: it is
# written in torch, or `data_ptr` will refuse it.
_FOREIGN = {
    "attn_implementation": (re.compile("flash|flex|/"), "sdpa"),
    "experts_implementation": (re.compile("deepgemm|sonicmoe|/"), "grouped_mm"),
}


def refuse_foreign(options: dict[str, Any]) -> None:
    """Raises if `options`, which are as for `from_pretrained`, ask for a kernel that cannot take
    sharded tensors."""
    for key, (foreign, usual) in _FOREIGN.items():
        given = options.get(key)
        for name in given.values() if isinstance(given, dict) else [given]:
            if isinstance(name, str) and foreign.search(name):
                raise ValueError(
                    f"{key}={name!r} is a kernel that knows nothing of shards. Use {usual!r} or "
                    "'eager'."
                )


def without_hub_kernels(options: dict[str, Any]) -> dict[str, Any]:
    """Keeps `from_pretrained` from swapping in kernels from the hub, as it does by default on a
    GPU."""
    if options.get("use_kernels") or options.get("kernel_config"):
        _warn_of_hub_kernels()
    return {k: x for k, x in options.items() if k != "kernel_config"} | {"use_kernels": False}


def _warn_of_hub_kernels() -> None:
    warnings.warn("hub kernels know nothing of shards, so they are left off", stacklevel=4)


def check_layers(modules: list[nn.Module]) -> None:
    """Raises if a layer uses such a kernel. `modules` are all of a model's, itself first. This runs
    at each call, since users may change layers in between."""
    models = [each for each in modules if isinstance(each, transformers.PreTrainedModel)]
    for model in models:
        refuse_foreign(_private.implementations_of(model))
    if _private.has_hub_kernels(models, modules):
        _warn_of_hub_kernels()
        _private.remove_hub_kernels(modules[0], models)


def avoid_packages(model: nn.Module) -> None:
    """Where `mamba_ssm`, `causal_conv1d` or `fla` is installed, a model's file calls it in place of
    its own torch function. ShardedTensors get the torch function."""
    for module in model.modules():
        if getattr(module, "use_associative_scan", False):  # which a compiled Mamba would call
            module.use_associative_scan = False  # type: ignore[assignment]
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        if file.__name__.startswith("transformers"):
            for name, usual in list(vars(file).items()):
                if in_torch := _private.torch_form_of(usual):
                    setattr(file, name, _by_operands(usual, in_torch))


def _by_operands(usual: Any, in_torch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(in_torch)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not sharded_in((args, kwargs)):
            return usual(*args, **kwargs)
        for key in ("cu_seqlens", "seq_idx"):
            if kwargs.get(key) is not None and key not in inspect.signature(in_torch).parameters:
                raise ValueError(
                    f"{in_torch.__name__} cannot keep packed sequences apart on shards"
                )
        return in_torch(*args, **kwargs)

    return call
