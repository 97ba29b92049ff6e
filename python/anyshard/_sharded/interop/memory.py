"""A piece's raw memory: `data_ptr`, storages, NumPy, DLPack, and assigning to `.data`."""

import inspect
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core import copies, origins
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.registry import no_rule
from anyshard._sharded.core.spec import scalar_on
from anyshard._sharded.core.step import UNPACKED
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch import tensors
from anyshard._torch.dispatching import Function, name_of
from anyshard._torch.tensors import as_pieces

_TO_SAVE = (
    "To save a model, call state = anyshard.full_state_dict(model) on every rank and save that, as "
    "in model.save_pretrained(folder, state_dict=state)."
)
# These ask for an address only to compare it with another, or with 0. They read nothing there.
_ONLY_COMPARE = {
    ("peft.tuners.tuners_utils", "_unload_and_optionally_merge"),
    *tensors.COMPARERS_OF_ADDRESSES,
}
# `save_pretrained` and accelerate save through this module. It asks for the storages, deletes the
# files of an earlier save, and only then asks for addresses. So it must be refused the storages.
_DELETES_FIRST = "huggingface_hub.serialization._torch"


def _caller() -> tuple[str, str]:
    """The module and the function that have made the running call."""
    frame = inspect.currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_PASS_CALLS_ON):
        frame = frame.f_back
    return (module, frame.f_code.co_name) if frame else ("", "")


_PASS_CALLS_ON = "anyshard.", "torch.overrides", "torch._tensor", "torch.utils._device"


def address(func: Function, x: ShardedTensor) -> Any:
    if x._spec.replicated:
        return storage(func, x)
    if _caller() in _ONLY_COMPARE:
        with as_pieces():  # not the true address, which is 0 for every empty piece
            return 0 if x.is_meta else tensors.identity_of_storage(x) + x.storage_offset()
    # Not a NoRuleError: callers take a NotImplementedError for a tensor that has no memory.
    raise RuntimeError(
        f"{name_of(func)}() of a ShardedTensor would be the address of this rank's piece, which has "
        f"neither its shape {tuple(x.shape)} nor its values. Give native code to_local(), or run it "
        f"under local_map. {_TO_SAVE}"
    )


def storage(func: Function, x: ShardedTensor) -> Any:
    if x._spec.replicated:
        copies.refresh(x)
    elif _caller()[0] == _DELETES_FIRST:
        raise RuntimeError(f"this would save one rank's piece of a ShardedTensor. {_TO_SAVE}")
    with as_pieces():
        _C.hand_out(x)
        return func(x)


def export(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    if not x._spec.replicated:
        no_rule(func, "for a tensor that is not replicated", "Use full_tensor() or to_local().")
    return func(x.to_local(), *args, **kwargs)


def as_array(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """Gathers, as `tolist` does. A write to that copy would be lost, so it is read-only."""
    _C.refuse_tracers("numpy()")
    if x._spec.replicated:
        return export(func, x, *args, **kwargs)
    array = func(x.full_tensor(), *args, **kwargs)
    array.flags.writeable = False
    return array


def assign_data(func: Function, x: ShardedTensor, data: Any) -> None:
    """`x.data = data`. A plain tensor of x's shape is cut as x is, and any other replicates x."""
    if x._spec.copied == UNPACKED:
        raise RuntimeError(UNPACKED)
    if type(data) is not ShardedTensor and data.shape == x.shape:
        data = to_spec(data, x._spec.dense())
    _take(func, x, data)


def _take(func: Function, x: ShardedTensor, data: Any) -> None:
    before, mesh = origins.of(x), x._spec.mesh
    if type(data) is not ShardedTensor:
        data = origins.adopted(data.detach(), scalar_on(mesh).of_whole(data), ".data")
    with as_pieces():
        func(x, data)
    x._spec, x._copy = data._spec, data._copy
    _C.share_origin(x, data)
    if before.data_parallel and x._spec.mesh is mesh:
        mark = _C.Origin(mesh.native, 0, 0, before.data_parallel)
        _C.set_origin(x, origins.of(x).joined([mark]))


def set_(x: ShardedTensor, source: Any) -> ShardedTensor:
    """As `.data =`. A parameter keeps its layout, which its gradient, hooks and optimizer have."""
    if not isinstance(source, Tensor):
        raise RuntimeError("set_ on a ShardedTensor takes a tensor, since a storage has no layout")
    if torch.is_grad_enabled() and (x.requires_grad or source.requires_grad):
        no_rule(Tensor.set_, "with gradients", "Call it under torch.no_grad(), or use copy_.")
    keeps_layout = isinstance(x, torch.nn.Parameter) or type(source) is not ShardedTensor
    if source is not x:
        fits = keeps_layout and source.shape == x.shape
        _take(Tensor.set_, x, to_spec(source, x._spec.dense()) if fits else source)
    return x
