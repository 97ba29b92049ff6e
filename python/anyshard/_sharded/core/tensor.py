"""The class. Its methods only hand their calls to the executor: api/methods.py implements them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from anyshard import _C
from anyshard._layouts.layout import Layout
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Spec, mesh_of_specs, spec_on
from anyshard._torch.compiler import never_compile
from anyshard._torch.dispatching import Function
from anyshard._torch.tensors import as_pieces

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from anyshard._layouts.placements import Placement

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

    # Both are stored by csrc/dispatch/labels.h.
    _spec: Spec
    _copy: Any  # a copies.Copy if torch would have given a view here and we had to copy, else None

    __torch_function__ = _C.torch_function
    # Without this attribute, consumers of DLPack call `__dlpack__`, which has a rule.
    __dlpack_c_exchange_api__ = _Absent()

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with anyshard.distribute or anyshard.from_local")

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
        return _C.dispatch(ShardedTensor.to_local, self, grad)

    @never_compile
    def full_tensor(self, *, grad: Grad = "local") -> Tensor:
        """The whole tensor, on every rank."""
        return _C.dispatch(ShardedTensor.full_tensor, self, grad)

    @never_compile
    def redistribute(self, device_mesh: Any = None, placements: Any = None) -> ShardedTensor:
        """The same tensor in another layout. A rank receives only what it lacks."""
        return _C.dispatch(ShardedTensor.redistribute, self, device_mesh, placements)

    @never_compile
    def to_dtensor(self) -> DTensor:
        """A `DTensor` on the same memory."""
        return _C.dispatch(ShardedTensor.to_dtensor, self)

    def __repr__(self) -> str:  # type: ignore[override]
        with as_pieces():
            piece = repr(self.detach())
            history = f", grad_fn={type(self.grad_fn).__name__}" if self.grad_fn else ""
        shape, placements = self._spec.shape, list(self.placements)
        return f"ShardedTensor(shape={shape}, placements={placements}, local={piece}{history})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        return _C.dispatch(ShardedTensor.__deepcopy__, self, memo)

    def __copy__(self) -> ShardedTensor:
        return _C.dispatch(ShardedTensor.__copy__, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _C.dispatch(ShardedTensor.__reduce_ex__, self)

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        return _C.dispatch(ShardedTensor.__create_write_items__, self, name)

    def __create_chunk_list__(self) -> list[Any]:
        return _C.dispatch(ShardedTensor.__create_chunk_list__, self)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return _C.dispatch(ShardedTensor.__get_tensor_shard__, self, index.offset)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        source, *geometry = (*args, *kwargs.values()) or [None]
        if geometry:
            raise RuntimeError("set_ on a ShardedTensor takes no offset, size or stride")
        return _C.dispatch(ShardedTensor.set_, self, source)


# Turns a tensor that nobody else has into a ShardedTensor, at no cost to autograd.
label: Callable[[Tensor, Spec], ShardedTensor] = _C.label


def alias(x: Tensor) -> Tensor:
    """A plain tensor on the same memory. Call it within `as_pieces()`."""
    if x.is_sparse:  # it has no views
        return x.clone() if x.requires_grad else x.detach()
    return _C.alias_of(x)


def spec_or_none(x: Any) -> Spec | None:
    return x._spec if type(x) is ShardedTensor else None


def spec_in(x: Tensor, mesh: Mesh) -> Spec:
    return spec_on(mesh, spec_or_none(x), type(x), tuple(x.shape))


def sharded_in(values: Any) -> list[ShardedTensor]:
    return [x for x in _C.tensors_in(values) if type(x) is ShardedTensor]


def mesh_among(values: Any) -> Mesh:
    return mesh_of_specs([x._spec for x in sharded_in(values)])  # type: ignore[no-any-return]


def call_again(func: Function, args: Any, kwargs: Any) -> Any:
    """Repeats a call with other arguments. It skips `func`'s Python, which has run already."""
    is_sharded = sharded_in((args, kwargs))
    return _C.dispatch(func, *args, **kwargs) if is_sharded else func(*args, **kwargs)
