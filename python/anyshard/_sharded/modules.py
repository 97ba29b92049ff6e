"""Shards a module's parameters by a plan."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._layouts.placements import Replicate
from anyshard._sharded import gradients, origins, placing
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard._sharded.rules.moves import to_spec
from anyshard._sharded.tensor import ShardedTensor, label
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces, change_hooks, is_view, mark_as_parameter

_M = TypeVar("_M", bound=nn.Module)
_Plan = Mapping[str, Sequence[Any]]


def shard_module(
    module: _M, device_mesh: DeviceMesh, plan: _Plan, *, outputs: _Plan | None = None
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
    placed = _matches(outputs or {}, submodules, "outputs", "submodule")

    chosen: dict[int, tuple[str, Sequence[Any]]] = {}
    for name, placements in _matches(plan, tensors, "plan", "parameter or buffer").items():
        tensor = tensors[name]
        other, theirs = chosen.setdefault(id(tensor), (name, placements))
        if isinstance(tensor, ShardedTensor):
            raise ValueError(f"{name} is sharded already")
        try:
            ours, tied = (placing.spec_for(mesh, tensor.shape, p) for p in (placements, theirs))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if ours.parts != tied.parts:
            raise ValueError(f"{name} is tied to {other}, but has {placements} and not {theirs}")

    # A buffer that is a view, or has a history, cannot become a piece. Another takes its place.
    distinct = {
        id(x): x.detach() if id(x) in chosen and (is_view(x) or not x.is_leaf) else x
        for x in tensors.values()
    }
    with_gradients = _first_ranks_flags(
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
        submodules[name].register_forward_hook(functools.partial(_place_output, mesh, placements))
    return module


def _matches(plan: _Plan, names: Iterable[str], what: str, kind: str) -> dict[str, Sequence[Any]]:
    names, found = list(names), {}
    with_part: dict[str, list[str]] = {}
    for name in names:
        for part in set(name.split(".")):
            with_part.setdefault(part, []).append(name)
    for key, placements in plan.items():
        # A name that matches has each literal part of the key, so the rarest part narrows the
        # search. Brackets may hold dots, so only what stands before them counts.
        parts = re.sub(r"\[.*", "*", key).split(".")
        literal = [with_part.get(part, []) for part in parts if not {"*", "?"} & set(part)]
        candidates = min(literal, key=len, default=names)
        hits = [name for name in candidates if name == key or fnmatch.fnmatchcase(name, key)]
        if not hits:
            raise ValueError(f"{key!r} in {what} matches no {kind}. They are like {names[-3:]}")
        for name in hits:
            if name not in found or name == key:
                found[name] = placements
    return found


def _first_ranks_flags(flags: list[bool], mesh: Mesh) -> list[bool]:
    group, positions = mesh.everyone
    rows = _C.share(group, flags, "shard_module", f"({len(flags)} parameters and buffers)")
    return list(map(bool, rows[positions.index(0)]))


def _shard(x: Tensor, mesh: Mesh, placements: Sequence[Any] | None, has_gradient: bool) -> None:
    def as_on_first_rank(values: Tensor) -> ShardedTensor:
        whole = [Replicate()] * len(mesh.shape)
        dense = values.detach().to_dense()
        return placing.distribute(dense, mesh.device_mesh, placements or whole)

    if placements is None and x.is_meta:
        return
    values, grad = as_on_first_rank(x), None
    if has_gradient:
        grad = as_on_first_rank(torch.zeros_like(x) if x.grad is None else x.grad)
    if placements is None:
        x.copy_(values.to_local())
        if x.is_leaf:
            x.grad = None if grad is None else grad.to_local().to(x.device)
        return
    x.grad = None
    if isinstance(x, nn.Parameter):
        mark_as_parameter(x)
    with as_pieces():
        x.data = values
    _C.forget_accumulator(x)  # an older graph may keep it alive, and it knows the whole shape
    _C.share_origin(label(x, values._spec), values)
    change_hooks(x, functools.partial(gradients.with_labels, spec=values._spec))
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
    return to_spec(result, placing.spec_for(mesh, result.shape, placements))
