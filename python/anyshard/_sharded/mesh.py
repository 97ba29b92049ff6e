"""A DeviceMesh as the rules need it: this rank's place in it, and its groups."""

import weakref
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._groups import native

# Work that waits until a program has a ShardedTensor, so that importing anyshard changes nothing.
on_first_mesh: list[Callable[[], None]] = []

_by_id: dict[int, "Mesh"] = {}
_spanning: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]
_spanning = weakref.WeakKeyDictionary()


class Mesh:
    def __init__(self, device_mesh: DeviceMesh) -> None:
        coordinates = device_mesh.get_coordinate()
        if coordinates is None:
            raise ValueError(f"rank {dist.get_rank()} is not in this DeviceMesh")
        self.device_mesh = device_mesh
        self.shape: tuple[int, ...] = tuple(device_mesh.shape)
        self.coordinates = tuple(coordinates)
        self.ranks: tuple[int, ...] = tuple(device_mesh.mesh.flatten().tolist())
        self.position = self.ranks.index(dist.get_rank())
        # A group numbers its ranks in ascending order, whatever their order in the mesh.
        self.ascending = list(self.ranks) == sorted(self.ranks)
        self.groups = [native(device_mesh.get_group(m)) for m in range(len(self.shape))]
        self.whole: tuple[None, ...] = (None,) * len(self.shape)
        self.world = weakref.ref(dist.group.WORLD)

    def spanning(self, mesh_dims: Sequence[int]) -> tuple[_C.Group, list[int]]:
        """A group that spans these mesh dimensions, and the position of each of its ranks."""
        if len(mesh_dims) == 1:
            ranks = dist.get_process_group_ranks(self.device_mesh.get_group(mesh_dims[0]))
            return self.groups[mesh_dims[0]], [self.ranks.index(rank) for rank in ranks]
        positions = sorted(range(len(self.ranks)), key=self.ranks.__getitem__)
        return native(self._group_of_all()), positions

    def _group_of_all(self) -> dist.ProcessGroup:
        world, ranks = dist.group.WORLD, tuple(sorted(self.ranks))
        assert world is not None
        if len(ranks) == world.size():
            return world
        known = _spanning.setdefault(world, {})
        if ranks not in known and self.device_mesh.device_type == "cpu":
            # anyshard's own transports need only a store. new_group would need the other ranks.
            store = dist.PrefixStore(f"anyshard-mesh-{ranks}", world.get_group_store())
            known[ranks] = dist.ProcessGroup(store, ranks.index(dist.get_rank()), len(ranks))
        elif ranks not in known:
            known[ranks] = dist.new_group(list(ranks), use_local_synchronization=True)
        return known[ranks]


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
    mesh = Mesh(device_mesh)
    same = (m for m in live_meshes() if m.device_mesh == device_mesh and m.groups == mesh.groups)
    _by_id[id(device_mesh)] = mesh = next(same, mesh)
    weakref.finalize(device_mesh, _by_id.pop, id(device_mesh), None)
    return mesh
