"""A tensor's origin is what the ranks must agree on about it: see csrc/comm/handshake/origin.h.

The executor gives each result its origin. This file does so where a tensor is made, read or saved.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyshard import _C
from anyshard._sharded.core import copies
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.core.mesh import Mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor, label
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces, identity_of_storage

# The modules in which an error message looks up the name of a parameter or a buffer.
named_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The fully sharded modules, whose buffers are each rank's own along this mesh dimension.
with_own_buffers = weakref.WeakKeyDictionary[nn.Module, tuple[Mesh, int]]()


@never_compile
def _name_of_tensor(address: int, shape: list[int]) -> str:
    with as_pieces():
        names = [
            name
            for module in list(named_modules)
            for name, x in (*module.named_parameters(), *module.named_buffers())
            if x.layout == torch.strided and list(x.shape) == shape and x.data_ptr() == address
        ]
    return ascii(max(names, key=len)) if names else ""


_C.name_tensors_with(_name_of_tensor)


def of(x: ShardedTensor) -> _C.Origin:
    return _C.origin_of(x, x._spec.mesh.native, x._spec.spanned)


def new(mesh: Mesh, digest: int = 0) -> _C.Origin:
    return _C.Origin(mesh.native, digest, 0, 0)


def adopted(piece: Tensor, spec: Spec, caller: str, digest: int = 0) -> ShardedTensor:
    """Labels a tensor on the user's own memory, with the claim that its replicas are equal."""
    _C.enter_trace()
    origin = new(spec.mesh, digest)
    if replicas := spec.mesh.native.dims & ~spec.spanned:
        origin = origin.with_values(piece, caller, replicas)
    _C.hand_out(piece)
    _C.set_origin(result := label(piece, spec), origin)
    return result


def compare(origin: _C.Origin, mesh: Mesh, dims: int, caller: str) -> None:
    """Raises on all the ranks along `dims` if the digest or a claim differs between any of them."""
    if dims:
        origin.with_digest(caller, dims).compare(mesh.group_along(dims), dims, caller)


def before_reading(x: ShardedTensor, caller: str) -> None:
    """Compares the origin where the all-gather that follows would not: on several mesh dimensions,
    and for a replicated tensor that a plain one has gone into since the last comparison."""
    origin, mesh = of(x), x._spec.mesh
    if not x._spec.spanned:
        compare(origin, mesh, origin.open_values, caller)
    elif origin.shared_dims.bit_count() > 1:
        compare(origin, mesh, origin.shared_dims, caller)


_verdict_follows = contextvars.ContextVar("verdict_follows", default=False)


@contextlib.contextmanager
def verdict_at_end() -> Iterator[None]:
    """Within it, reads from a GPU do not wait for the ranks' comparison. Its end does."""
    with holding(_verdict_follows, True):
        yield
    _C.await_verdicts()


def after_reading() -> None:
    """Waits for the ranks' comparison of a GPU's values, where no backward will follow to do so."""
    if not _verdict_follows.get():
        _C.await_verdicts()


def mark_data_parallel(x: ShardedTensor, ranks: Collection[int]) -> None:
    """DDP keeps `x` alike among `ranks`, which may then each have a batch of their own."""
    mesh, origin = x._spec.mesh, of(x)
    dims = _dims_within(mesh, ranks) & ~x._spec.spanned
    marked = _C.Origin(mesh.native, origin.digest, 0, dims)
    _C.set_origin(x, marked.joined([origin.restricted(mesh.native.dims & ~dims)]))


def _dims_within(mesh: Mesh, ranks: Collection[int]) -> int:
    lines = (dist.get_process_group_ranks(group) for group in mesh.process_groups)
    return mesh.native.dims & sum(
        set(line) <= set(ranks) and 1 << m for m, line in enumerate(lines)
    )


def entries_of(state: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The ShardedTensors of a nested state, and the plain floats in one dict with any of them. The
    rest may be each rank's own, as the state of a generator is."""
    if type(state) is ShardedTensor:
        yield name, state
    elif isinstance(state, Mapping):
        has_sharded = ShardedTensor in map(type, state.values())
        for key, x in state.items():
            inner = f"{name}.{key}" if name else str(key)
            if has_sharded and type(x) in (Tensor, nn.Parameter) and x.is_floating_point():
                yield inner, x
            yield from entries_of(x, inner)
    elif isinstance(state, list | tuple):
        for i, x in enumerate(state):
            yield from entries_of(x, f"{name}.{i}")


def _dims_of_own_buffers(mesh: Mesh) -> Callable[[Tensor], int]:
    """For a plain tensor, the mesh dimensions along which it may differ between the ranks."""
    found = {
        identity_of_storage(x): 1 << mesh_dim
        for module, (its_mesh, mesh_dim) in list(with_own_buffers.items())
        for x in module.buffers()
        if its_mesh is mesh and type(x) is Tensor and x.layout == torch.strided
    }
    return lambda x: found.get(identity_of_storage(x), 0) if x.layout == torch.strided else 0


@never_compile
def before_saving(state: Any, caller: str, ranks: Collection[int] | None = None) -> None:
    """Compares the values of replicas among `ranks`, since a save keeps only one of them."""
    entries = list(entries_of(state))
    sharded = [(name, x) for name, x in entries if type(x) is ShardedTensor]
    copies.refresh(*(x for _, x in sharded))
    for mesh in dict.fromkeys(x._spec.mesh for _, x in sharded):
        own = [(name, x) for name, x in sharded if x._spec.mesh is mesh]
        # DDP's replicas have the same parameters, and each its own running statistics.
        dims = mesh.native.dims & ~new(mesh).joined([of(x) for _, x in own]).data_parallel
        own_dims = _dims_of_own_buffers(mesh)
        claims = [
            new(mesh).with_saved(x, f"the entry {name!a}", dims & ~own_dims(x))
            for name, x in entries
            if type(x) is not ShardedTensor
        ]
        for name, x in own:
            entry, apart = f"the entry {name!a}", x._spec.spanned
            origin = of(x).restricted(apart).with_digest(caller, apart)
            claims.append(origin.with_saved(x, entry, dims & ~apart))
        origin = new(mesh).joined(claims)
        if ranks is None or set(mesh.ranks) <= set(ranks):
            compare(origin, mesh, dims, caller)
        else:
            for m in range(len(mesh.shape)):
                compare(origin, mesh, dims & _dims_within(mesh, ranks) & 1 << m, caller)
    _C.await_verdicts()
