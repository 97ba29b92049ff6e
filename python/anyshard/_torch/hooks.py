"""The private places in PyTorch where its own code would take a piece for the whole tensor.

The tests marked `internals` drive each through the public feature that it belongs to.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._torch.compiler import inline_only


def readers_of_memory() -> dict[str, Any]:
    """Native functions that read a tensor without `__torch_function__`, by the name users know."""
    functorch, native = torch._C._functorch, torch._C
    return {
        "to_dlpack": native._to_dlpack,
        "Tensor._make_subclass": Tensor._make_subclass,
        "DTensor": Tensor._dtensor__new__,
        "nested_tensor": native._nested.nested_tensor,  # type: ignore[attr-defined]
        "vmap": functorch._add_batch_dim,
        "torch.func": functorch._wrap_for_grad,
        "functionalize": functorch._wrap_functional_tensor,
        "a TorchScript function": vars(native.ScriptFunction)["__call__"],
        "a TorchScript module": vars(native.ScriptMethod)["__call__"],
        "TorchScript": vars(native.ScriptObject)["setattr"],
        **{
            f"torch.cuda.comm.{name[1:]}": getattr(native, name)
            for name in ("_broadcast", "_broadcast_coalesced", "_scatter", "_gather")
            if hasattr(native, name)  # only a CUDA build has them. nn.DataParallel calls them.
        },
        **{kind.__module__ + "." + kind.__name__: kind for kind in torch._tensor_classes},
    }


def methods_of_groups() -> list[tuple[str, Any]]:
    """The collectives of ProcessGroup, and of the base of ProcessGroupGloo and its like."""
    starts = "all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv"
    c10d = torch._C._distributed_c10d
    members = *vars(c10d.ProcessGroup).items(), *vars(c10d.Backend).items()
    return [(name, method) for name, method in members if name.startswith(starts)]


def ddp_functions() -> list[Any]:
    """The native functions by which DDP compares, overwrites and averages parameters."""
    c10d = torch._C._distributed_c10d
    averaging = vars(c10d.Reducer)["__init__"]
    return [c10d._verify_params_across_processes, c10d._broadcast_coalesced, averaging]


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


def before_seeding_backward(convert: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
    """Passes the gradients that `backward` and `grad` are given through `convert`."""
    make = torch.autograd._make_grads

    @functools.wraps(make)
    def converted(outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        return make(outputs, convert(grads), *args, **kwargs)

    torch.autograd._make_grads = inline_only(converted)


# The modules and functions that ask for an address only to compare it: BlockingAsyncStager, the
# check for aliases among an RNN's weights, and `allow_mutation_on_saved_tensors`.
COMPARERS_OF_ADDRESSES = {
    ("torch.distributed._state_dict_utils", "tensor_func"),
    *(("torch.nn.modules.rnn", name) for name in ("flatten_parameters", "<setcomp>")),
    *(("torch.autograd.graph", name) for name in ("_get_tid", "_get_sid")),
}


def identity_of_storage(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def before_checkpointing(check: Callable[[Any, Sequence[int]], None]) -> None:
    """Shows `check` the state and the ranks of each distributed checkpoint that they save together.

    For `async_save` it gets the state itself and not its snapshot, on the caller's thread.
    """
    from torch.distributed.checkpoint import state_dict_saver as saver

    latest = threading.local()

    def checking(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def checked(*args: Any, **kwargs: Any) -> Any:
            state = vars(latest).pop("state", None)
            if torch.distributed.is_initialized() and not kwargs.get("no_dist"):
                check(state, torch.distributed.get_process_group_ranks(kwargs.get("process_group")))
            return save(*args, **kwargs)

        return checked

    collect = saver._stateful_to_state_dict

    @functools.wraps(collect)
    def remembered(*args: Any, **kwargs: Any) -> Any:
        latest.state = collect(*args, **kwargs)
        return latest.state

    saver._stateful_to_state_dict = remembered
    saver._save_state_dict = checking(saver._save_state_dict)
    for kind in (
        saver._ThreadBasedAsyncCheckpointExecutor,
        saver._ProcessBasedAsyncCheckpointExecutor,
    ):
        kind.execute_save = checking(kind.execute_save)  # type: ignore[method-assign]


def zero_inputs_of_shape_inference() -> None:
    """A PipelineStage infers its shapes from a forward on new tensors, which it leaves unfilled."""
    module: Any = importlib.import_module("torch.distributed.pipelining._utils")
    if make := getattr(module, "_make_tensor_from_meta", None):  # older releases fill them
        module._make_tensor_from_meta = lambda *args, **kwargs: make(*args, **kwargs).zero_()


def stage_for_checkpoints(kind: type, staged: Callable[..., Tensor]) -> None:
    """Has `async_save` copy a tensor of this kind by `staged(tensor, its way for plain tensors)`."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    offload = StateDictStager._offload_tensor

    def offload_any(stager: Any, x: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        def offload_plain(plain: Tensor) -> Any:
            # The memo knows a tensor by its id, which another could get if this one were freed.
            memo.setdefault(id(memo), []).append(plain)
            return offload(stager, plain, memo, *args, **kwargs)

        return staged(x, offload_plain) if type(x) is kind else offload_plain(x)

    StateDictStager._offload_tensor = offload_any  # type: ignore[method-assign, assignment]


def before_writing_safetensors(check: Callable[[Sequence[str]], None]) -> None:
    """Shows `check` the names of this rank's chunks, where a checkpoint is to be in that format."""
    from torch.distributed.checkpoint.filesystem import SerializationFormat, _FileSystemWriter

    prepare = _FileSystemWriter.prepare_local_plan

    @functools.wraps(prepare)
    def checked(writer: Any, plan: Any) -> Any:
        if writer.serialization_format == SerializationFormat.SAFETENSORS:
            check([item.index.fqn for item in plan.items])
        return prepare(writer, plan)

    _FileSystemWriter.prepare_local_plan = checked  # type: ignore[method-assign, assignment]


def before_gathering_state(convert: Callable[[Any, bool], Any]) -> None:
    """Passes a state dict through `convert(state, cpu_offload)`, for `full_state_dict=True`."""
    module: Any = importlib.import_module("torch.distributed.checkpoint.state_dict")
    gather = module._gather_state_dict

    @functools.wraps(gather)
    def converted(state: Any, **options: Any) -> Any:
        return gather(convert(state, options.get("cpu_offload", False)), **options)

    module._gather_state_dict = converted


def remove_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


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


def unwrapped(model: Any) -> Any:
    """What `torch.compile` or DDP has wrapped."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model
