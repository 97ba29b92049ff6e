"""Into a ShardedTensor, between layouts, and out again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _C
from anyshard._errors import MismatchError
from anyshard._layouts.discovery import discover, discover_along, only_dim
from anyshard._layouts.layout import Cut, Layout, Part
from anyshard._layouts.placements import Shard
from anyshard._layouts.segments import held_by
from anyshard._sharded.core import copies, origins, pieces, replicas
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.mesh import Mesh, mesh_of
from anyshard._sharded.core.moves import to_spec
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Ints, Spec, spec_for, spec_of
from anyshard._sharded.core.step import Kind, Operand, Step, at
from anyshard._sharded.core.tensor import (
    Grad,
    ShardedTensor,
    alias,
    label,
    mesh_among,
    sharded_in,
    spec_in,
)
from anyshard._sharded.interop import node_hooks
from anyshard._torch.compiler import never_compile
from anyshard._torch.dispatching import name_of
from anyshard._torch.tensors import as_pieces


@never_compile
def distribute(
    full: Tensor,
    device_mesh: DeviceMesh,
    placements: Sequence[Any],
    *,
    src_data_rank: int | None = 0,
) -> ShardedTensor:
    """Shards a copy of `full`, with the values of the mesh's rank `src_data_rank`.

    With `None`, every rank has the same `full`, and nothing is communicated. Either way, each
    rank's `full` gets the whole gradient.
    """
    mesh = mesh_of(device_mesh)
    _C.enter_trace()
    try:
        _C.check_plain(full, "full")
        target = spec_for(mesh, full.shape, placements)
        owner = target.layout._coordinates(src_data_rank or 0)
    except Exception as error:
        if src_data_rank is not None:
            _C.refuse(mesh.everyone[0], error)
        raise
    if not full.is_meta and full.device.type != device_mesh.device_type:
        full = full.to(mesh.device)
    whole, origin = target.with_parts(mesh.whole), origins.new(mesh)
    if src_data_rank is None:
        origin = origin.with_values(full, "distribute", mesh.native.dims)
        if _C.checks_every_call():
            replicas.compare("distribute", [full], mesh)
    with as_pieces():
        if src_data_rank is not None and not full.is_meta:
            # Backward treats `full` as replicated, so only the forward values come from elsewhere.
            piece = _from_owner(full.detach(), owner, target)
            origin = origins.new(mesh, mesh.new_digest())
            if full.requires_grad:
                piece = _C.with_gradient_of(piece, pieces.redistribute(full, whole, target))
        else:
            piece = pieces.redistribute(full, whole, target)
            if piece.is_meta or piece.untyped_storage() is full.untyped_storage():
                piece = piece.clone(memory_format=torch.contiguous_format)
        result = label(_C.without_base(piece.contiguous()), target)
    _C.set_origin(result, origin)
    return result


def _from_owner(full: Tensor, owner: list[int], target: Spec) -> Tensor:
    mesh, shape = target.mesh, (1, *target.shape)
    held = tuple(Cut(0, held_by(at, 1, n)) for at, n in zip(owner, mesh.shape, strict=True))
    source = spec_of(mesh, shape, held)
    # A partial sum is whole on the first rank, which need not be the owner.
    cuts = [Cut(part.dim + 1, part.runs) if type(part) is Cut else None for part in target.parts]
    piece = full[None][: source.local_shape()[0]]
    piece = pieces.by_plan(piece, (source, source.with_parts(cuts)), None, "distribute")[0].detach()
    return pieces.redistribute(piece, target.reduced(), target)


@never_compile
def from_local(local: Tensor, device_mesh: DeviceMesh, placements: Sequence[Any]) -> ShardedTensor:
    """Joins the ranks' pieces into one tensor, without moving them. Their lengths are discovered."""
    mesh = mesh_of(device_mesh)
    _C.enter_trace()
    group, positions = mesh.everyone
    try:
        _C.check_plain(local, "local")
        placements = tuple(placements)
        settings, dim = _describe(mesh, placements, local.dim(), local.dtype)
    except Exception as error:
        _C.refuse(group, error)
    wants = local.requires_grad and torch.is_grad_enabled()
    rows = _C.share(group, (wants, *local.shape), "from_local", settings)
    if not mesh.ascending:
        rows = [row for _, row in sorted(zip(positions, rows, strict=True))]
    shapes = tuple([row[1:] for row in rows])
    found = dim is not None and discover_along(dim, shapes)
    spec = spec_of(mesh, *found) if found else _discovered(mesh, placements, shapes)
    if not wants and max(rows)[0]:  # every rank must build the same graph
        local = local.detach().requires_grad_()
    piece = alias(local) if local.is_contiguous() else local.contiguous()
    result = origins.adopted(piece, spec, "from_local", mesh.new_digest())
    if _C.checks_every_call():
        replicas.compare("from_local", [result])
    return result


@cached
def _describe(mesh: Mesh, placements: tuple[Any, ...], ndim: int, dtype: Any) -> tuple[str, Any]:
    unsized = [Shard(p.dim) if isinstance(p, Shard) else p for p in placements]
    Layout((0,) * ndim, mesh.shape, unsized)  # checks them
    return f"({ndim} dimensions, {dtype}, {list(placements)})", only_dim(placements, ndim)


@cached
def _discovered(mesh: Mesh, placements: tuple[Any, ...], shapes: tuple[Ints, ...]) -> Spec:
    if found := discover(mesh.shape, placements, shapes):
        return spec_of(mesh, *found)
    listed = ", ".join(f"{s} on rank {rank}" for rank, s in zip(mesh.ranks, shapes, strict=True))
    raise MismatchError(f"no tensor with placements {list(placements)} has these pieces: {listed}")


def redistribute(x: ShardedTensor, device_mesh: Any, placements: Any) -> ShardedTensor:
    if placements is None and not isinstance(device_mesh, DeviceMesh):
        device_mesh, placements = None, device_mesh
    if placements is None:
        raise TypeError("redistribute needs placements")
    if device_mesh is not None and mesh_of(device_mesh) is not x._spec.mesh:
        raise ValueError("redistribute stays on one mesh. Use full_tensor, then distribute.")
    return to_spec(x, spec_for(x._spec.mesh, x._spec.shape, placements))  # type: ignore[no-any-return]


def to_local(x: ShardedTensor, grad: Grad) -> Tensor:
    _C.enter_trace()
    copies.refresh(x, is_alone=True)
    with as_pieces():
        piece = alias(x)
        if not _C.is_within_operation():
            _C.hand_out(x)
            if piece.requires_grad:
                origin = origins.of(x)
                compared = origin.shared_dims & ~x._spec.spanned if grad == "local" else 0
                origin.watch_gradient(piece, compared, "to_local", None)
        return _with_gradient(piece, x._spec, grad, "to_local")


def full_tensor(x: ShardedTensor, grad: Grad) -> Tensor:
    if _C.is_within_operation():
        return _gathered(x, grad)  # type: ignore[no-any-return]
    origins.before_reading(x, "full_tensor")
    whole: Tensor = _gathered(x, grad)
    if not (whole.requires_grad and torch.is_grad_enabled()):
        if x._spec.replicated:
            _C.hand_out(whole)
        origins.after_reading()
        return whole
    # After a write to a view, autograd would skip the hook below. So the result must be no view.
    whole = whole.clone() if x._spec.replicated else _C.without_base(whole)
    origin = origins.of(x)
    compared = origin.shared_dims if grad == "local" else 0
    # If forward communicated, backward compares the gradients at once, before any `.grad` changes.
    group = x._spec.mesh.group_along(compared) if compared and origin.spanned else None
    whole = origin.watch_gradient(whole, compared, "full_tensor", group)
    node_hooks.mark_as_gathered(whole.grad_fn)
    return whole


def gathered(x: Operand, grad: Grad) -> Step:
    whole = x.spec.with_parts(x.mesh.whole)

    def as_plain(piece: Tensor) -> Tensor:
        piece = alias(piece) if type(piece) is ShardedTensor else piece
        if not _C.may_read(piece):  # on a GPU, a collective may have gone ahead of its check
            whole.mesh.await_deferred_checks()
        return _with_gradient(piece, whole, grad, "full_tensor")

    return Step(Kind.PLAIN, None, as_plain, (), [at(x, whole, is_fresh=True)])


_gathered = operation(gathered, keeps_values=True)


def _with_gradient(piece: Tensor, spec: Spec, grad: Grad, name: str) -> Tensor:
    if grad not in (None, "sum", "local"):
        raise ValueError(f'grad must be "sum", "local" or None, not {grad!r}')
    if grad == "local" or not (piece.requires_grad and torch.is_grad_enabled()):
        return piece
    repeated = [m for m, part in enumerate(spec.parts) if part is None and spec.mesh.shape[m] > 1]
    if grad == "sum":
        return _summing(piece, spec.mesh, repeated)

    def explain(_: Tensor) -> None:
        raise RuntimeError(
            f"backward reached {name} of a replicated tensor, called without `grad`. Pass "
            'grad="sum" if each rank has a loss of its own and the gradients are to be added, or '
            'grad="local" if all ranks compute the same loss.'
        )

    if repeated:
        _C.refuse_tracers(f"{name} of a replicated tensor without `grad`")
        piece.register_hook(explain)
    return piece


def _summing(piece: Tensor, mesh: Mesh, mesh_dims: Sequence[int]) -> Tensor:
    for m in mesh_dims if piece.requires_grad else ():
        piece = _C.sum_grad(mesh.groups[m], piece, False)
    return piece


def local_map(fn: Callable[..., Any], out_placements: Sequence[Any] | None) -> Callable[..., Any]:
    """Makes `fn` run on the local pieces of its arguments.

    `out_placements` are the result's placements, or for several results a sequence of those, with
    `None` for one to leave as it is. The gradient of a replicated argument is summed over each mesh
    dimension along which another is sharded.
    """
    several = out_placements is not None and all(
        p is None or isinstance(p, Sequence) for p in out_placements
    )

    @never_compile
    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        operands = sharded_in((args, kwargs))
        if not operands:
            return fn(*args, **kwargs)
        mesh = mesh_among(operands)
        if _C.checks_every_call():
            replicas.compare(f"local_map({name_of(fn)})", _C.tensors_in((args, kwargs)))
        parts: list[tuple[Part, ...]] = [spec_in(x, mesh).parts for x in operands]
        varies = [m for m, along in enumerate(zip(*parts, strict=True)) if any(along)]

        sources = [origins.of(x) for x in operands if x._spec.mesh is mesh] + [
            origins.new(mesh).with_values(x, f"local_map({name_of(fn)})", mesh.native.dims)
            for x in _C.tensors_in((args, kwargs))
            if type(x) is not ShardedTensor
        ]

        def piece_of(x: Tensor) -> Tensor:
            repeated = [m for m in varies if spec_in(x, mesh).parts[m] is None]
            return _summing(to_local(x, "local") if type(x) is ShardedTensor else x, mesh, repeated)

        def joined(y: Any, placements: Any) -> Any:
            if placements is None:
                return y
            result = from_local(y, mesh.device_mesh, placements)
            # A replicated result has its whole gradient on every rank, but is to be counted once.
            count = math.prod(mesh.shape[m] for m in varies if result._spec.parts[m] is None)
            origin = origins.of(result).joined(sources)
            if count > 1 and result.requires_grad:
                with as_pieces():
                    result = label(_C.with_gradient_of(result, result / count), result._spec)
            _C.set_origin(result, origin)
            return result

        given = args, kwargs
        args, kwargs = _C.substituted(given, list(map(piece_of, _C.tensors_in(given))))
        result = fn(*args, **kwargs)
        if not several:
            return joined(result, out_placements)
        results = result if isinstance(result, tuple | list) else (result,)
        assert out_placements is not None
        if len(results) != len(out_placements):
            raise ValueError(
                f"fn gave {len(results)} results, for {len(out_placements)} placements"
            )
        outputs = tuple(map(joined, results, out_placements))
        return outputs if results is result else outputs[0]

    return mapped
