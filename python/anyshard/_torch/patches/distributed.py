"""Process groups, FSDP and pipelines."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor


def register_backend(name: str, create: Callable[..., object]) -> None:
    """Registers a backend for the CPU, without changing groups that do not use it.

    Once `keys()` shows any plugin, torch gives a group such as "cpu:gloo" no default backend. It
    then loses its name and its sequence numbers, and DDP warns.
    """

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return {key: None for key in self if key != name.upper()}.keys()

    dist.Backend.register_backend(name, create, devices=["cpu"])
    dist.Backend._plugins = Plugins(dist.Backend._plugins)


def before_ending_group(forget: Callable[[dist.ProcessGroup], list[dist.ProcessGroup]]) -> None:
    """`forget` gets each group that is shut down or aborted, and gives others to end with it."""

    def forgetting(end: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(end)
        def end_group(group: dist.ProcessGroup, *args: Any) -> None:
            for each in (*forget(group), group):
                end(each, *args)

        return end_group

    for name in ("shutdown", "abort"):  # destroy_process_group has no hook, but calls the first
        setattr(dist.ProcessGroup, name, forgetting(getattr(dist.ProcessGroup, name)))


def before_fsdp_takes(check: Callable[[Sequence[Tensor]], None]) -> None:
    """Has both FSDPs show `check` a module's parameters, before they change any."""
    from torch.distributed.fsdp._flat_param import FlatParamHandle
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    def checking(init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def checked(self: Any, params: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
            check(params)
            init(self, params, *args, **kwargs)

        return checked

    for kind in (FlatParamHandle, FSDPParamGroup):
        kind.__init__ = checking(kind.__init__)  # type: ignore[method-assign]


def zero_inputs_of_shape_inference() -> None:
    """A PipelineStage infers its shapes from a forward on new tensors, which it leaves unfilled."""
    module: Any = importlib.import_module("torch.distributed.pipelining._utils")
    if make := getattr(module, "_make_tensor_from_meta", None):  # older releases fill them
        module._make_tensor_from_meta = lambda *args, **kwargs: make(*args, **kwargs).zero_()


def before_collectives(check: Callable[[dist.ProcessGroup], None]) -> None:
    """`check` gets the group of each collective, send and receive of `torch.distributed`."""

    def checking(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def checked(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            check(group)
            return method(group, *args, **kwargs)

        return checked

    starts = "all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv"
    for name in list(vars(dist.ProcessGroup)):
        if name.startswith(starts) or name.endswith("barrier"):
            setattr(dist.ProcessGroup, name, checking(getattr(dist.ProcessGroup, name)))
