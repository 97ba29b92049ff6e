"""A model's or an optimizer's state as plain tensors, for tools that know nothing of shards."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Cut
from anyshard._layouts.placements import integer
from anyshard._layouts.segments import held_by
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch import patches
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces


@never_compile
@torch.no_grad()
def full_state_dict(state: Any, *, group_dst: int | None = None) -> dict[Any, Any]:
    """A copy of a module's state dict, or of a nested one, whose tensors are whole and on the CPU.

    Every rank calls it. The tensors are gathered one at a time, and tied ones stay tied. With
    `group_dst`, a rank of the default group, only that rank gets them, and the others an empty dict.
    """
    if not isinstance(state, Mapping):
        if not hasattr(state, "state_dict"):
            raise TypeError(f"expected a module or a state dict, not {type(state).__name__}")
        state = state.state_dict()
    meshes: list[object] = []
    _map(state, lambda x, _: meshes.append(x._spec.mesh if type(x) is ShardedTensor else None))
    gathering = _Gathering(group_dst, collections.Counter(meshes))
    result: dict[Any, Any] = _map(state, gathering.whole_of)
    gathering.check_destination()
    origins.before_saving(state, "full_state_dict")
    return result if gathering.is_wanted_here else {}


def _gathered(state: Any, to_cpu: bool) -> Any:
    """Gathers ShardedTensors for torch's `full_state_dict=True`, which would leave them as pieces."""

    def whole(x: Tensor, _: str) -> Tensor:
        if type(x) is not ShardedTensor:
            return x
        return x.full_tensor().cpu() if to_cpu else x.full_tensor()

    origins.before_saving(state, "get_state_dict")
    return _map(state, whole)


def _map(value: Any, change: Callable[[Any, str], Any], name: str = "") -> Any:
    """`change` gets each tensor, and its dotted name."""
    if isinstance(value, Tensor):
        return change(value, name)
    if isinstance(value, Mapping):
        # A state dict's class and its `_metadata` are what load_state_dict expects.
        result = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            result[key] = _map(item, change, f"{name}.{key}" if name else str(key))
        return result
    if isinstance(value, list | tuple):
        items = [_map(item, change, f"{name}.{i}") for i, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class _Gathering:
    def __init__(self, destination: int | None, counts: Mapping[object, int]) -> None:
        """`counts` has the number of ShardedTensors on each mesh, for its ranks to compare."""
        self._destination, self._counts = destination, counts
        self.is_wanted_here = destination in (None, dist.get_rank() if dist.is_initialized() else 0)
        self._places: dict[object, int] = {}
        self._wholes: dict[object, Tensor | None] = {}

    def check_destination(self) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if self._destination is not None and integer(self._destination, "group_dst", 0) >= ranks:
            raise ValueError(f"group_dst is {self._destination}, but there are {ranks} ranks")

    def whole_of(self, x: Any, name: str) -> Tensor | None:
        if x.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values")
        if type(x) is ShardedTensor:
            # Empty pieces all have one address, so two entries are tied only if every rank says so.
            entry = f"{name!a} of {self._counts[x._spec.mesh]} ShardedTensors"
            settings = f"({entry}, shape {tuple(x.shape)}, group_dst={self._destination!r})"
            place = self._place_of(x, x._spec.shape, x._spec.parts, x.stride())
            rows = _C.share(x._spec.mesh.everyone[0], [place], "full_state_dict", settings)
            key: object = x._spec.mesh, *rows
            self.check_destination()
        elif hasattr(x, "to_local") or x.layout != torch.strided:  # a DTensor, or a sparse tensor
            key = name, id(x)
        else:
            key = self._place_of(x, x.shape, x.stride())
        if key not in self._wholes:
            self._wholes[key] = self._whole(x)
        return self._wholes[key]

    def _place_of(self, x: Tensor, *geometry: object) -> int:
        """One number for all of this rank's tensors that are the same view of the same memory."""
        with as_pieces():
            place = x.untyped_storage(), x.storage_offset(), x.dtype, x.is_conj(), *geometry
        return self._places.setdefault(place, len(self._places))

    def _whole(self, x: Any) -> Tensor | None:
        if type(x) is ShardedTensor and self._destination is not None and x.dim() > 0:
            spec = x._spec
            if self._destination not in spec.mesh.ranks:
                return None
            owner = spec.layout._coordinates(spec.mesh.ranks.index(self._destination))
            pairs = zip(owner, spec.mesh.shape, strict=True)
            parts = [Cut(0, held_by(at, len(x), ranks)) for at, ranks in pairs]
            whole: Tensor = to_spec(x, spec.with_parts(parts)).to_local()
        else:
            whole = x.full_tensor() if hasattr(x, "to_local") else x
        if not self.is_wanted_here:
            return None
        if whole.layout != torch.strided:
            return whole.to("cpu", copy=True)
        return whole.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


on_first_mesh.append(lambda: patches.before_gathering_state(_gathered))
