"""A DeviceMesh as the rules need it: this rank's place in it, and its groups."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._ranks.groups import native
from anyshard._ranks.subgroups import subgroup, subgroups_to_end_with
from anyshard._sharded.core import caches
from anyshard._torch import patches

# Work that waits until a program has a ShardedTensor, so that importing anyshard changes nothing.
on_first_mesh: list[Callable[[], None]] = []

_by_id: dict[int, "Mesh"] = {}


class Mesh:
    """A rule reads only the shape and this rank's coordinates, so it can be tested without ranks."""

    def __init__(self, shape: Sequence[int], coordinates: Sequence[int]) -> None:
        self.shape, self.coordinates = tuple(shape), tuple(coordinates)
        self.whole: tuple[None, ...] = (None,) * len(self.shape)

    def join(self, device_mesh: DeviceMesh) -> None:
        self.device_mesh = device_mesh
        self.ranks: tuple[int, ...] = tuple(device_mesh.mesh.flatten().tolist())
        self.position = self.ranks.index(dist.get_rank())
        # A group numbers its ranks in ascending order, whatever their order in the mesh.
        self.ascending = list(self.ranks) == sorted(self.ranks)
        self.process_groups = device_mesh.get_all_groups()
        self.groups = [native(group) for group in self.process_groups]
        lines = [min(dist.get_process_group_ranks(group)) for group in self.process_groups]
        self.native = _C.MeshGroups(self.groups, lines)
        self.world = weakref.ref(dist.group.WORLD)
        self._first_device = torch.empty(0, device=device_mesh.device_type).device
        self._made = 0
        self._used = set(self.groups)
        self._spans: dict[tuple[int, ...], tuple[_C.Group, list[int]]] = {}

    def await_deferred_checks(self) -> None:
        """Raises if the ranks disagreed in a call that was launched before they compared headers."""
        for group in self._used:
            group.await_deferred_checks()

    @property
    def device(self) -> torch.device:
        """This rank's device. The current device will not do: in a new thread it is always 0."""
        used = (group.own_device(self._first_device) for group in self.groups)
        return next((device for device in used if device.index is not None), self._first_device)

    def goes_by_backend(self, device: torch.device) -> bool:
        """Whether the process group's own backend, such as NCCL, carries this device's tensors."""
        return any(group.backend_carries(device) for group in self.groups)

    def new_digest(self) -> int:
        """Numbers a tensor that all ranks have just made together, so they get the same number."""
        self._made += 1
        return self._made % 2**32

    @property
    def everyone(self) -> tuple[_C.Group, list[int]]:
        return self.spanning(tuple(range(len(self.shape))))

    def spanning(self, mesh_dims: tuple[int, ...]) -> tuple[_C.Group, list[int]]:
        """A group that spans these mesh dimensions, and the mesh position of each of its ranks."""
        if mesh_dims not in self._spans:
            self._spans[mesh_dims] = self._new_span(mesh_dims)
        return self._spans[mesh_dims]

    def _new_span(self, mesh_dims: tuple[int, ...]) -> tuple[_C.Group, list[int]]:
        if len(mesh_dims) == 1:
            ranks = dist.get_process_group_ranks(self.process_groups[mesh_dims[0]])
            return self.groups[mesh_dims[0]], [self.ranks.index(rank) for rank in ranks]
        positions = sorted(range(len(self.ranks)), key=self.ranks.__getitem__)
        device_type = self.device_mesh.device_type
        carried = self.goes_by_backend(torch.device(device_type))
        group = native(subgroup(self.ranks, self.process_groups[0], device_type if carried else ""))
        self._used.add(group)
        self.native.set_everyone(group)
        return group, positions

    def names_of_spans(self) -> set[str]:
        return {group.name for group, _ in self._spans.values()}

    def group_along(self, dims: int) -> _C.Group:
        """A group that spans the mesh dimensions whose bits are set in `dims`."""
        return self.groups[dims.bit_length() - 1] if dims.bit_count() == 1 else self.everyone[0]

    def links(self, mesh_dims: Sequence[int], caller: str, settings: str = "") -> list[Any]:
        """What a native call takes to all-reduce along each of these mesh dimensions."""
        return [(self.groups[m], caller, settings, []) for m in mesh_dims]

    def neighbours(self, mesh_dims: tuple[int, ...], caller: str, settings: str) -> Any:
        """What a native call takes to exchange data along these mesh dimensions, if any."""
        if not mesh_dims:
            return None
        group, positions = self.spanning(mesh_dims)
        return (group, caller, settings, []), positions


def live_meshes() -> list[Mesh]:
    return [mesh for mesh in _by_id.values() if mesh.world() is dist.group.WORLD]


def mesh_of(device_mesh: DeviceMesh) -> Mesh:
    """One `Mesh` for all equal device meshes, so that operands are compared by identity."""
    if mesh := _by_id.get(id(device_mesh)):
        return mesh
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a DeviceMesh, not {type(device_mesh).__name__}")
    while on_first_mesh:
        on_first_mesh.pop()()
    if (coordinates := device_mesh.get_coordinate()) is None:
        raise ValueError(f"rank {dist.get_rank()} is not in this DeviceMesh")
    mesh = Mesh(device_mesh.shape, coordinates)
    mesh.join(device_mesh)
    same = (m for m in live_meshes() if m.device_mesh == device_mesh and m.groups == mesh.groups)
    _by_id[id(device_mesh)] = mesh = next(same, mesh)
    weakref.finalize(device_mesh, _by_id.pop, id(device_mesh), None)
    return mesh


def _forget_meshes(group: dist.ProcessGroup) -> list[dist.ProcessGroup]:
    """Called when a process group ends, since cached specs would keep its sockets and threads alive.
    Gives the groups that were made from it, which must end too."""
    ended = [key for key, mesh in _by_id.copy().items() if group in mesh.process_groups]
    for key in ended:
        _by_id.pop(key, None)
    if ended:
        caches.clear()
    return subgroups_to_end_with(group)


on_first_mesh.append(lambda: patches.before_ending_group(_forget_meshes))
