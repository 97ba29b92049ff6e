"""The class, and how a call finds its rule."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layout import Layout
from anyshard._private import as_pieces, never_compile
from anyshard._sharded.mesh import Mesh
from anyshard._sharded.registry import ALWAYS, COMPOSITE, ON_PIECES, Function
from anyshard._sharded.spec import Spec, replicated_like

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from anyshard._placements import Placement

Grad = Literal["sum", "local"] | None


class _Absent:
    """Hides an inherited attribute."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError("a ShardedTensor does not have this attribute")


class ShardedTensor(Tensor):
    """A tensor with a global shape, of which this rank holds a piece.

    Make one with `distribute`, `from_local`, `from_dtensor` or `shard_module`. It is the piece
    itself and not a wrapper, so autograd needs to know nothing of it.
    """

    __module__ = "anyshard"

    _spec: Spec
    _memo: dict[Any, Tensor]
    _origin = 0  # a digest of the operations that made it
    _copy: copies.Copy | None = None  # where it is not the view that it looks like

    # Its absence sends consumers of DLPack to `__dlpack__`, which knows what a piece is.
    __dlpack_c_exchange_api__ = _Absent()

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with anyshard.distribute or anyshard.from_local")

    @classmethod
    @never_compile
    def __torch_function__(
        cls, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if rule := ALWAYS.get(func):
            return rule(func, *args, **kwargs)
        return _C.operate(_apply_rule, func, tuple(args), kwargs)

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._spec.mesh.device_mesh

    @property
    def sharding(self) -> Layout:
        return self._spec.layout

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._spec.layout.placements

    @never_compile
    def to_local(self, *, grad: Grad = None) -> Tensor:
        """This rank's piece, on the same memory. `grad` matters only where it is replicated."""
        return placing.to_local(self, grad)

    @never_compile
    def full_tensor(self, *, grad: Grad = "local") -> Tensor:
        """The whole tensor, on every rank."""
        return _C.operate(operations.call, placing.full_tensor, (self, grad), {})  # type: ignore[no-any-return]

    @never_compile
    def redistribute(self, device_mesh: Any = None, placements: Any = None) -> ShardedTensor:
        """The same tensor in another layout. A rank receives only what it lacks."""
        return placing.redistribute(self, device_mesh, placements)

    @never_compile
    def to_dtensor(self) -> DTensor:
        """A `DTensor` on the same memory."""
        return dtensor.to_dtensor(self)

    def __repr__(self) -> str:  # type: ignore[override]
        with as_pieces():
            piece = repr(self.detach())
            history = f", grad_fn={type(self.grad_fn).__name__}" if self.grad_fn else ""
        shape, placements = self._spec.shape, list(self.placements)
        return f"ShardedTensor(shape={shape}, placements={placements}, local={piece}{history})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        return storage.deep_copy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return storage.pickled(self)

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return storage.write_items(self, name)

    def __create_chunk_list__(self) -> list[Any]:
        return storage.chunk_list(self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return storage.chunk_at(self, index.offset)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("set_ would replace only the local piece. Use copy_, or assign to .data")


def _apply_rule(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if type(first) is not ShardedTensor or first._spec.replicated:
        operands = sharded_in((*args, *kwargs.values()))
        if all(x._spec.replicated or _is_a_count(x, first) for x in operands):
            return fallback.run_whole(func, args, kwargs, operands)
    if "out" in kwargs:
        if kwargs["out"] is not None:
            return fallback.through_out(func, args, kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    if rule := ON_PIECES.get(func):
        with as_pieces():
            return rule(func, *args, **kwargs)
    if rule := COMPOSITE.get(func):
        return rule(func, *args, **kwargs)
    return fallback.run_whole(func, args, kwargs, sharded_in((*args, *kwargs.values())))


def _is_a_count(x: ShardedTensor, first: Any) -> bool:
    """As in `plain.view(mask.sum())`, where the rule for `view` would have nothing to act on."""
    return isinstance(first, Tensor) and not x._spec.shape and x.dtype == torch.int64


def label(piece: Tensor, spec: Spec) -> ShardedTensor:
    """Turns a tensor that nobody else has into a ShardedTensor, at no cost to autograd."""
    piece.__class__ = ShardedTensor
    piece._spec = spec  # type: ignore[attr-defined]
    return piece  # type: ignore[return-value]


def label_new(piece: Tensor, spec: Spec) -> ShardedTensor:
    """As `label`, for a new tensor. It is contiguous on every rank, and no view to autograd."""
    return label(_C.without_base(piece.contiguous()), spec)


def label_view(piece: Tensor, spec: Spec, base: ShardedTensor) -> ShardedTensor:
    """As `label`, for a tensor on the memory of `base`."""
    result = label(piece, spec)
    result._origin, result._copy = base._origin, base._copy
    return result


def alias(x: Tensor) -> Tensor:
    """Another, plain, tensor on the same piece. Call it on pieces."""
    return x.view_as(x)


def spec_in(x: Tensor, mesh: Mesh) -> Spec:
    """A plain tensor counts as replicated, and so does a replicated scalar of any mesh."""
    if type(x) is ShardedTensor:
        spec = x._spec
        if spec.mesh is mesh:
            return spec
        if spec.shape or not spec.replicated:
            raise ValueError(
                f"the operands are on different meshes: {mesh.device_mesh} and {x.device_mesh}"
            )
    elif type(x) is not Tensor and hasattr(x, "to_local"):
        raise TypeError("a DTensor met a ShardedTensor. Convert it with anyshard.from_dtensor.")
    with as_pieces():
        return replicated_like(mesh, x)


def mesh_among(operands: Iterable[Any]) -> Mesh:
    found = None
    for x in operands:
        if type(x) is ShardedTensor:
            if x._spec.shape or not x._spec.replicated:
                return x._spec.mesh
            found = found or x._spec.mesh
    assert found is not None
    return found


def shape_of(x: Tensor) -> tuple[int, ...]:
    return x._spec.shape if type(x) is ShardedTensor else tuple(x.shape)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def sharded_in(values: Iterable[Any]) -> list[ShardedTensor]:
    return [x for x in tensors_in(values) if type(x) is ShardedTensor]


# These build on the class, and its methods call them.
from anyshard._sharded import copies, dtensor, fallback, operations, placing, storage  # noqa: E402
