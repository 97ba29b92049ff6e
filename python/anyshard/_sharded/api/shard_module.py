"""Shards a module's parameters by a plan."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._layouts.globs import ByName, matches
from anyshard._layouts.placements import Replicate
from anyshard._sharded.api.distribute import distribute
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.spec import spec_for
from anyshard._sharded.core.tensor import ShardedTensor, label
from anyshard._sharded.interop import gradients
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces, change_hooks, is_view, mark_as_parameter

# On each part of a fully sharded module: its settings. Its forward runs on a smaller mesh.
WITHIN_COPY = "_anyshard_fully_sharded"
_M = TypeVar("_M", bound=nn.Module)


def shard_module(
    module: _M, device_mesh: DeviceMesh, plan: ByName, *, outputs: ByName | None = None
) -> _M:
    """Shards the parameters and buffers that `plan` names, in place, and returns the module.

    A key is a name or a glob; a name wins, then the first glob. `outputs` places submodules'
    results in the same way. Each tensor stays the same object, with its hooks and its gradient, so
    tied weights stay tied and an optimizer keeps its parameters. What the plan leaves out stays a
    plain tensor. All take the values of the mesh's first rank.
    """
    mesh = mesh_of(device_mesh)
    tensors = dict[str, torch.Tensor](module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))
    submodules = dict(module.named_modules(remove_duplicate=False))
    placed = matches(outputs or {}, submodules, "outputs", "submodule")

    chosen: dict[int, tuple[str, Sequence[Any]]] = {}
    for name, placements in matches(plan, tensors, "plan", "parameter or buffer").items():
        tensor = tensors[name]
        other, theirs = chosen.setdefault(id(tensor), (name, placements))
        if isinstance(tensor, ShardedTensor):
            raise ValueError(f"{name} is sharded already")
        try:
            ours, tied = (spec_for(mesh, tensor.shape, p) for p in (placements, theirs))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if ours.parts != tied.parts:
            raise ValueError(f"{name} is tied to {other}, but has {placements} and not {theirs}")

    # A buffer that is a view, or has a history, cannot become a piece. Another takes its place.
    distinct = {
        id(x): x.detach() if id(x) in chosen and (is_view(x) or not x.is_leaf) else x
        for x in tensors.values()
    }
    with_gradients = first_ranks_flags(
        [x.is_leaf and x.grad is not None for x in distinct.values()], mesh
    )
    for (key, tensor), has_gradient in zip(distinct.items(), with_gradients, strict=True):
        if type(tensor) is not ShardedTensor:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                _shard(tensor, mesh, chosen.get(key, ("", None))[1], has_gradient)
    for name, tensor in tensors.items():
        if distinct[id(tensor)] is not tensor:
            owner, _, attribute = name.rpartition(".")
            setattr(submodules[owner], attribute, distinct[id(tensor)])
    origins.named_modules.add(module)
    for name, placements in placed.items():
        submodules[name].register_forward_hook(partial(_place_output, mesh, placements))
    return module


def first_ranks_flags(flags: list[bool], mesh: Mesh) -> list[bool]:
    group, positions = mesh.everyone
    rows = _C.share(group, flags, "shard_module", f"({len(flags)} parameters and buffers)")
    return list(map(bool, rows[positions.index(0)]))


def _shard(x: Tensor, mesh: Mesh, placements: Sequence[Any] | None, has_gradient: bool) -> None:
    def as_on_first_rank(values: Tensor) -> ShardedTensor:
        whole = [Replicate()] * len(mesh.shape)
        dense = values.detach().to_dense()
        return distribute(dense, mesh.device_mesh, placements or whole)

    if placements is None and x.is_meta:
        return
    values, grad = as_on_first_rank(x), None
    if has_gradient:
        grad = as_on_first_rank(torch.zeros_like(x) if x.grad is None else x.grad)
    if placements is None:
        x.copy_(values.to_local())
        if x.is_leaf:
            x.grad = None if grad is None else grad.to_local().to(x.device)
    else:
        become_piece(x, values, grad)


def become_piece(x: Tensor, values: ShardedTensor, grad: ShardedTensor | None) -> None:
    """Turns `x` itself into `values`, so that it keeps its hooks and its place in an optimizer."""
    x.grad = None
    if isinstance(x, nn.Parameter):
        mark_as_parameter(x)
    with as_pieces():
        x.data = values
    _C.forget_accumulator(x)  # autograd's node for this leaf still has the whole shape
    _C.share_origin(label(x, values._spec), values)
    change_hooks(x, partial(gradients.with_labels, spec=values._spec))
    x.grad = grad


@never_compile
def _place_output(
    mesh: Mesh, placements: Sequence[Any], module: nn.Module, _: Any, result: Any
) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_place_output(mesh, placements, module, _, result[0]), *result[1:]])
    if not isinstance(result, Tensor):
        raise TypeError(
            f"outputs places a tensor, or the first of a tuple, but {type(module).__name__} "
            f"returned a {type(result).__name__}"
        )
    target = spec_for(mesh, result.shape, placements)
    if (settings := vars(module).get(WITHIN_COPY)) and settings.mesh is mesh and settings.others:
        target = settings.within_copy(target)
    return to_spec(result, target)
