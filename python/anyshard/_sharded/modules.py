"""Shards a module's parameters by a plan."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard._layouts.placements import Replicate
from anyshard._sharded import placing
from anyshard._sharded.mesh import Mesh, mesh_of
from anyshard._sharded.rules.moves import to_spec
from anyshard._sharded.tensor import ShardedTensor
from anyshard._torch.compiler import never_compile

_M = TypeVar("_M", bound=nn.Module)
_Plan = Mapping[str, Sequence[Any]]


def shard_module(
    module: _M, device_mesh: DeviceMesh, plan: _Plan, *, outputs: _Plan | None = None
) -> _M:
    """Shards the parameters and buffers that `plan` names, in place, and returns the module.

    A key is a name or a glob; a name wins, then the first glob. `outputs` places submodules'
    results in the same way. Tied weights stay tied. What the plan leaves out stays a plain tensor,
    which counts as replicated. All take the values of the mesh's first rank.
    """
    mesh = mesh_of(device_mesh)
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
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

    replaced: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in replaced:
            replaced[id(tensor)] = _sharded(tensor, mesh, chosen.get(id(tensor), ("", None))[1])
        owner, _, attribute = name.rpartition(".")
        setattr(submodules[owner], attribute, replaced[id(tensor)])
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


@torch.no_grad()
def _sharded(tensor: Tensor, mesh: Mesh, placements: Sequence[Any] | None) -> Tensor:
    if placements is None:
        if not (isinstance(tensor, ShardedTensor) or tensor.is_meta):
            whole = [Replicate()] * len(mesh.shape)
            tensor.copy_(placing.distribute(tensor.detach(), mesh.device_mesh, whole).to_local())
        return tensor
    result = placing.distribute(tensor.detach(), mesh.device_mesh, placements)
    return (
        nn.Parameter(result, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else result
    )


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
