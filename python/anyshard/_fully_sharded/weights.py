"""One fully sharded weight, and the settings that `fully_shard` leaves on a module."""

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._fully_sharded.cuts import Cutter, has_its_cut
from anyshard._sharded import ShardedTensor, distribute
from anyshard._sharded.api.shard_module import become_piece, first_ranks_flags
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.spec import Spec, spec_of
from anyshard._sharded.core.tensor import label
from anyshard._torch.tensors import as_pieces


@dataclasses.dataclass(eq=False)
class Settings:
    """The arguments of `fully_shard`."""

    device_mesh: DeviceMesh
    mesh_dim: int
    shares: tuple[float, ...] | None = None
    param_dtype: torch.dtype | None = None

    def __deepcopy__(self, _: Any) -> "Settings":
        return self

    @functools.cached_property
    def mesh(self) -> Mesh:
        return mesh_of(self.device_mesh)

    @property
    def group(self) -> _C.Group:
        return self.mesh.groups[self.mesh_dim]

    @functools.cached_property
    def others(self) -> list[int]:
        """The other mesh dimensions."""
        return [m for m in range(self.device_mesh.ndim) if m != self.mesh_dim]

    @property
    def other_groups(self) -> list[_C.Group]:
        return [self.mesh.groups[m] for m in self.others if self.mesh.shape[m] > 1]

    @functools.cached_property
    def mesh_of_copy(self) -> DeviceMesh | None:
        """The ranks that share one copy of the model, and so make the same passes."""
        if not self.others:
            return None
        if names := self.device_mesh.mesh_dim_names:
            return self.device_mesh[tuple(names[m] for m in self.others)]
        groups, device_type = self.mesh.process_groups, self.device_mesh.device_type
        if len(self.others) == 1:
            return DeviceMesh.from_group(groups[self.others[0]], device_type)
        ranks = self.device_mesh.mesh.select(self.mesh_dim, self.mesh.coordinates[self.mesh_dim])
        return DeviceMesh.from_group(
            [groups[m] for m in self.others], device_type, ranks,
            mesh_dim_names=tuple(map(str, self.others)),
        )  # fmt: skip

    def within_copy(self, spec: Spec) -> Spec:
        """`spec` without the fully sharded mesh dimension."""
        assert self.mesh_of_copy
        parts = tuple(spec.parts[m] for m in self.others)
        return spec_of(mesh_of(self.mesh_of_copy), spec.shape, parts)

    def on_whole_mesh(self, x: Tensor, name: str) -> Spec:
        """The spec of a plain tensor, or of one on this mesh or on the mesh of a copy."""
        if type(x) is not ShardedTensor:
            return spec_of(self.mesh, tuple(x.shape), self.mesh.whole)
        theirs, own = _lines(x._spec.mesh), _lines(self.mesh)
        parts = list(x._spec.parts)
        if theirs == [own[m] for m in self.others]:
            parts.insert(self.mesh_dim, None)
        elif theirs != own or x._spec.partial:
            raise ValueError(
                f"{name} is placed as {list(x.placements)} on {x.device_mesh}. To be fully sharded "
                f"it must be no Partial, and on {self.device_mesh} or on its other dimensions."
            )
        return spec_of(self.mesh, x._spec.shape, tuple(parts))


def _lines(mesh: Mesh) -> list[list[int]]:
    return [dist.get_process_group_ranks(group) for group in mesh.process_groups]


def lengths_along(spec: Spec, mesh_dim: int) -> list[int]:
    """The length of each piece along the dimension that `mesh_dim` cuts."""
    cuts, at, ranks = spec.layout._cuts, spec.mesh.coordinates, spec.mesh.shape[mesh_dim]
    cut = cuts[mesh_dim]
    assert cut
    if spec.cutting(cut.dim) == [mesh_dim]:
        sizes = cut.runs.sizes()
        return [sum(sizes[rank::ranks]) * cut.runs.repeat for rank in range(ranks)]
    places = ((*at[:mesh_dim], rank, *at[mesh_dim + 1 :]) for rank in range(ranks))
    return [_C.local_shape(spec.shape, cuts, place)[cut.dim] for place in places]


def is_cut_already(x: Tensor, settings: Settings) -> bool:
    return (
        type(x) is ShardedTensor
        and x._spec.mesh is settings.mesh
        and x._spec.strides is None
        and not x._spec.partial
        and has_its_cut(x.sharding, settings.mesh_dim)
    )


def cut_all(named: dict[str, Tensor], settings: Settings) -> None:
    """Gives parameters their cut, in place. They take the values of the first copy."""
    mesh, cutter = settings.mesh, Cutter(settings.group.size, settings.shares)
    sources = [settings.on_whole_mesh(x, name) for name, x in named.items()]
    have_gradients = first_ranks_flags([x.grad is not None for x in named.values()], mesh)
    for x, source, has_gradient in zip(named.values(), sources, have_gradients, strict=True):
        target = source.with_parts(cutter.layout_for(source.layout, settings.mesh_dim)._parts)
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            grad = None
            if has_gradient:
                grad = _cut(
                    torch.zeros_like(x) if x.grad is None else x.grad, source, target, settings
                )
            become_piece(x, _cut(x, source, target, settings), grad)


def _cut(x: Tensor, source: Spec, target: Spec, settings: Settings) -> Any:
    x = x.detach().to_dense()
    if type(x) is not ShardedTensor:
        return distribute(x, settings.device_mesh, target.layout.placements)
    group, cut = settings.group, target.layout._cuts[settings.mesh_dim]
    with as_pieces():
        piece = x.detach().contiguous()
        if piece.is_meta:
            return label(piece.new_empty(target.local_shape()), target)
        if source.parts[settings.mesh_dim]:
            piece = label(piece, source)
        elif cut is None:
            piece = label(_C.broadcast(group, piece, 0, None), target)
        else:
            lengths = lengths_along(target, settings.mesh_dim)
            piece = label(_C.scatter(group, piece, cut.dim, lengths, 0), target)
    _C.set_origin(piece, origins.new(target.mesh, target.mesh.new_digest()))
    return to_spec(piece, target)


class Weight:
    """A parameter that has its cut. `shape` is that of what a forward holds on this rank: its
    pieces along `dim`, whose `lengths` are listed by rank. A scalar has no `dim`."""

    layer: "Layer"
    memory: Any = None  # see shared_memory.py

    def __init__(self, param: Any, name: str, owner: nn.Module, settings: Settings) -> None:
        self.param, self.name, self.settings, spec = param, name, settings, param._spec
        self.facts = facts_of(param)
        self.spec: Spec = spec
        self.places: list[tuple[nn.Module, str]] = []
        self.is_sparse = getattr(owner, "sparse", False) is True
        cut = spec.layout._cuts[settings.mesh_dim]
        self.dim, self.shape = cut and cut.dim, spec.local_shape()
        self.lengths = lengths_along(spec, settings.mesh_dim) if cut else []
        if cut:
            self.shape[cut.dim] = sum(self.lengths)
        others = [n for d, n in enumerate(self.shape) if d != self.dim]
        self.counts = [length * math.prod(others) for length in self.lengths]
        is_plain = not any(spec.parts[m] for m in settings.others)
        self.seen_spec = None if is_plain else settings.within_copy(spec)
        self.device: torch.device = param.device
        self.dtype: torch.dtype = param.dtype
        self.sum_dtype = torch.promote_types(self.dtype, torch.float32)
        # A norm's kernel needs its weights in the dtype of its running statistics.
        keeps_dtype = not self.dtype.is_floating_point or hasattr(owner, "running_mean")
        self.seen_dtype = self.dtype if keeps_dtype else settings.param_dtype or self.dtype

    @property
    def piece(self) -> Tensor:
        with as_pieces():
            return self.param.detach()  # type: ignore[no-any-return]

    def shape_on(self, rank: int) -> list[int]:
        return [self.lengths[rank] if d == self.dim else n for d, n in enumerate(self.shape)]


def facts_of(x: Tensor) -> tuple[Any, ...]:
    """What a `Weight` has worked out from. A change to any of it needs a new one."""
    return id(x), type(x) is ShardedTensor and x._spec, x.dtype, x.device


@dataclasses.dataclass(eq=False)
class Layer:
    """Weights that move together. Its number is the same on all ranks of a team."""

    number: int
    index: int  # among the layers of its root
    # The root's memory of which layer followed which: see rounds.py.
    order: dict[tuple[int, ...], int]
    weights: list[Weight] = dataclasses.field(default_factory=list)
