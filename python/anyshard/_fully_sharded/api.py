"""`fully_shard`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._fully_sharded import forward  # noqa: F401  # it sets Team.prepare
from anyshard._fully_sharded.cuts import Cutter
from anyshard._fully_sharded.team import PLACE, ROOT, Place, Root, place_of, team_of
from anyshard._fully_sharded.weights import Settings
from anyshard._layouts.placements import integer, read_shares
from anyshard._sharded import ShardedTensor, shard_module
from anyshard._sharded.api.shard_module import WITHIN_COPY
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import mesh_of
from anyshard._sharded.core.tensor import label, sharded_in
from anyshard._torch import modules
from anyshard._torch.compiler import never_compile
from anyshard._torch.distributed import enclosing_mesh

_M = TypeVar("_M", bound=nn.Module)


@never_compile
def fully_shard(
    module: _M, device_mesh: DeviceMesh, mesh_dim: int | str = 0, *,
    shares: Iterable[float] | None = None, param_dtype: torch.dtype | None = None,
) -> _M:  # fmt: skip
    """Cuts all of a module's parameters along `mesh_dim`, in place, and returns the module.

    Its forward sees each weight without that cut, in `param_dtype`, and each rank along `mesh_dim`
    passes its own batch. A backward on every rank gives the mean of their gradients. `shares` says
    how much each rank holds. Parameters and buffers take the values of the first rank.
    """
    mesh = mesh_of(device_mesh)
    try:
        settings = _settings(module, device_mesh, mesh_dim, shares, param_dtype)
        _check_parameters(module, settings)
    except Exception as error:
        _C.refuse(mesh.everyone[0], error)
    given = f"(mesh_dim={mesh_dim!r}, shares={settings.shares}, param_dtype={param_dtype})"
    _C.share(mesh.everyone[0], [], "fully_shard", given)
    return adopt(module, settings)


def _settings(
    module: Any, device_mesh: DeviceMesh, mesh_dim: int | str, shares: Any, param_dtype: Any
) -> Settings:
    if not isinstance(module, nn.Module):
        raise TypeError(f"fully_shard takes a module, not {type(module).__name__}")
    if param_dtype is not None and getattr(param_dtype, "is_floating_point", None) is not True:
        raise TypeError(f"param_dtype must be a floating dtype or None, not {param_dtype!r}")
    names = device_mesh.mesh_dim_names or ()
    if isinstance(mesh_dim, str) and mesh_dim not in names:
        raise ValueError(f"mesh_dim is {mesh_dim!r}, but the mesh's names are {names}")
    m = names.index(mesh_dim) if isinstance(mesh_dim, str) else integer(mesh_dim, "mesh_dim")
    if not -device_mesh.ndim <= m < device_mesh.ndim:
        raise ValueError(f"mesh_dim is {m}, but the mesh has {device_mesh.ndim} dimensions")
    shares = None if shares is None else read_shares(shares)
    Cutter(device_mesh.shape[m], shares)  # checks them
    # As with FSDP2, it may be `mesh["dp"]`, for a module that is sharded on `mesh["tp"]`.
    meshes = [x.device_mesh for x in sharded_in(list(module.parameters()))]
    if meshes and len(names) == 1 and (whole := enclosing_mesh(device_mesh, meshes[0])):
        return _settings(module, whole, names[0], shares, param_dtype)
    check_order_of_ranks(device_mesh)
    return Settings(device_mesh, m % device_mesh.ndim, shares, param_dtype)


def check_order_of_ranks(device_mesh: DeviceMesh) -> None:
    ranks = device_mesh.mesh
    if any((ranks.diff(dim=d) < 0).any() for d in range(ranks.dim())):
        raise ValueError(f"fully_shard needs ranks that ascend along each mesh dimension: {ranks}")


def _check_parameters(module: nn.Module, settings: Settings) -> None:
    if (session := team_of(settings).session) is not None:
        raise RuntimeError(f"fully_shard cannot be called within {session.kind.value}")
    if ROOT in vars(module):
        raise ValueError("this module is fully sharded already")
    owned = {id(x) for each in module.modules() if place_of(each) for x in each.parameters()}
    owned |= {id(x.param) for root in team_of(settings).roots.values() for x in root.weights}
    for name, each in module.named_modules():
        if isinstance(each, nn.parallel.DistributedDataParallel):
            raise TypeError("fully_shard replaces DistributedDataParallel. Pass the module within.")
        if place := place_of(each):
            theirs = place.settings
            if theirs.group is not settings.group and theirs.mesh is settings.mesh:
                raise ValueError(f"{name or 'it'} is fully sharded along another mesh dimension")
    for name, x in module.named_parameters():
        if nn.parameter.is_lazy(x):
            raise ValueError(
                f"{name} has no shape yet. Call the lazy module once before fully_shard."
            )
        if id(x) not in owned:
            if not isinstance(x, ShardedTensor):
                _C.check_plain(x, name)
            if settings.on_whole_mesh(x, name).parts[settings.mesh_dim]:
                raise ValueError(
                    f"{name} is cut along mesh dimension {settings.mesh_dim} already. Tensor "
                    "parallelism and fully_shard need a mesh dimension each."
                )


def adopt(module: _M, settings: Settings) -> _M:
    """`fully_shard` without its checks. A parameter that has a suitable cut keeps it."""
    team, inner = team_of(settings), set[int]()
    for each in module.modules():
        if (root := vars(each).get(ROOT)) and root.team is team:  # this one takes over
            del team.roots[vars(each).pop(ROOT).key]
        if root or place_of(each):
            inner |= set(map(id, each.buffers()))
        vars(each)[WITHIN_COPY] = settings
    _share_buffers([x for x in module.buffers() if id(x) not in inner], settings)
    vars(module)[PLACE] = Place(settings, casts_inputs=True)
    vars(module)[ROOT] = root = Root(module, settings)
    team.number([root])
    modules.replace_apply(module, functools.partial(_keeping_ties, module))
    origins.named_modules.add(module)
    return module


def _share_buffers(buffers: list[Any], settings: Settings) -> None:
    """Plain ones start with the first rank's values. A sharded one goes to the mesh of its copy."""
    plain = nn.Module()
    for i, x in enumerate(buffers):
        if type(x) is not ShardedTensor:
            plain.register_buffer(f"buffer{i}", x)
            if not x.is_meta and x.device.type != settings.device_mesh.device_type:
                x.data = x.to(settings.mesh.device)
        elif (
            x._spec.mesh is settings.mesh
            and settings.others
            and not x._spec.parts[settings.mesh_dim]
        ):
            spec = settings.within_copy(x._spec)
            _C.set_origin(label(x, spec), origins.new(spec.mesh))
    shard_module(plain, settings.device_mesh, {})


def _keeping_ties(module: nn.Module, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From the meta device, `to_empty` would make a new parameter for each name of a tied one."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for owner in modules.modules_of(module):
        for name, x in modules.own_parameters(owner):
            places.setdefault(id(x), []).append((owner, name))
    result = apply(*args, **kwargs)
    for first, *others in places.values():
        for owner, name in others:
            setattr(owner, name, getattr(*first))
    return result
