"""Boolean masks, nonzero and repeat_interleave: results whose length depends on the data."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.moves import reduced
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec, spec_of, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Placed, Step, check_fits, write
from anyshard._sharded.core.tensor import ShardedTensor, mesh_among, sharded_in, spec_in
from anyshard._sharded.rules.engine import roles
from anyshard._sharded.rules.engine.ragged import stretched


def _beside(ndim: int, first: int, count: int, in_place: bool = False) -> roles.Signature:
    """The signature of a tensor and a mask that has `count` of its dimensions, from `first` on."""
    every = tuple(f"dim {d}" for d in range(ndim))
    return roles.Signature((every, every[first : first + count]), every, in_place=in_place)


@operation
def _repeated(x: Operand, counts: Operand, dim: int, result: Spec) -> Step:
    length = result.local_shape()[dim]

    def call(piece: Tensor, counts: Tensor) -> Tensor:
        if counts.dtype == torch.bool:
            return piece.index_select(dim, counts.nonzero().flatten())
        return piece.index_select(dim, torch.repeat_interleave(counts, output_size=length))

    return Step(Kind.NEW, result, call, (), roles.step(_beside(x.ndim, dim, 1), (x, counts)).placed)


def _repeat(x: Tensor, dim: int, counts: Tensor) -> Any:
    mesh = mesh_among((x, counts))
    specs = spec_in(x, mesh), spec_in(counts, mesh)
    target = roles.decide(_beside(x.dim(), dim, 1), specs).output
    return _repeated(x, counts, dim, stretched(target, dim, counts))


def selected(x: Tensor, first: int, mask: Tensor) -> Any:
    """`x[:, mask]`, where the mask has the dimensions from `first` on."""
    if not sharded_in((x, mask)):
        return x[(slice(None),) * first + (mask,)]
    return _repeat(x.flatten(first, first + mask.dim() - 1), first, reduced(mask).flatten())


def masked_select(func: Function, input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}")
    input, mask = torch.broadcast_tensors(input, mask)
    return selected(input, 0, mask) if mask.dim() else selected(input[None], 0, mask[None])


@operation
def _put_masked(x: Operand, mask: Operand, values: Operand, first: int, chosen: Spec) -> Step:
    signature = roles.broadcasting((len(chosen.shape), values.ndim), in_place=True)
    decision = roles.decide(signature, (chosen, values.spec))
    check_fits(chosen, decision.output.shape)

    def call(piece: Tensor, mask: Tensor, values: Tensor, *_: Any) -> Tensor:
        # On a rank that holds nothing, `chosen` may be empty along another dimension than the piece.
        piece[(slice(None),) * first + (mask,)] = values if piece.numel() else values.sum()
        return piece

    of_mask = roles.step(_beside(x.ndim, first, mask.ndim, True), (x, mask)).placed[1]
    of_values = Placed(values.index, values.spec, decision.targets[1], decision.shared[1])
    return write(x, [of_mask, of_values], call)


def put_masked(x: ShardedTensor, first: int, mask: Tensor, values: Tensor) -> None:
    """`x[:, mask] = values`. Each value goes to the rank that writes it."""
    shape, after = x.shape, first + mask.dim()
    flat = x._spec.layout.view(*shape[:first], mask.numel(), *shape[after:])
    chosen = stretched(spec_of(x._spec.mesh, flat.shape, flat._parts), first, mask.flatten())
    _put_masked(x, mask, values, first, chosen)


@operation
def _nonzero(mask: Operand, rows: Spec) -> Step:
    spec = mask.spec

    def call(piece: Tensor) -> Tensor:
        found = piece.nonzero()
        for dim in range(piece.dim()):
            if spec.cutting(dim):
                found[:, dim] = spec.indices(dim, piece.device)[found[:, dim]]
        return found

    return Step(Kind.NEW, rows.dense((*rows.shape, mask.ndim)), call, ())


def nonzero(func: Function, input: Any, *, as_tuple: bool = False) -> Any:
    mask = reduced(input.detach()) != 0
    if mask._spec.replicated:
        return mask.nonzero(as_tuple=as_tuple)
    flat = mask.view(-1)
    found = _nonzero(mask, stretched(flat._spec, 0, flat))
    return found.unbind(1) if as_tuple else found


@operation
def _each_repeated(x: Operand, dim: int, times: int) -> Step:
    cuts = {
        m: _C.Runs([size * times for size in runs.sizes()], runs.repeat, runs.ranks)
        for m, runs in x.spec.cuts_along(dim).items()
    }
    result = x.spec.recut(dim, x.shape[dim] * times, cuts)
    return Step(Kind.NEW, result, partial(Tensor.repeat_interleave, dim=dim), (times,))


def repeat_interleave(
    func: Function, input: Any, repeats: Any = None, dim: Any = None, *,
    output_size: int | None = None,
) -> Any:  # fmt: skip
    if repeats is None:  # the form that gives each index as often as its count
        repeats = input
        input = torch.arange(len(repeats), dtype=repeats.dtype, device=repeats.device)
    x, dim = (input.flatten(), 0) if dim is None else (input, wrap_dim(dim, input.dim()))
    if isinstance(repeats, Tensor):
        if repeats.dim() > 1 or repeats.dtype not in (torch.int64, torch.int32):
            raise RuntimeError("repeats must be a 0-dim or 1-dim tensor of int32 or int64")
        if repeats.numel() not in (1, x.shape[dim]):
            raise RuntimeError(
                f"repeats must have the same size as input along dim, but got {len(repeats)} "
                f"against {x.shape[dim]}"
            )
    if isinstance(repeats, Tensor) and repeats.dim() and len(repeats) == x.shape[dim]:
        result = _repeat(x, dim, reduced(repeats))
    elif (times := int(repeats)) < 0:
        raise RuntimeError("Repeats must be non-negative")
    elif type(x) is ShardedTensor:
        result = _each_repeated(x, dim, times)
    else:
        result = x.repeat_interleave(times, dim)
    if output_size not in (None, result.shape[dim]):
        raise RuntimeError(f"output_size is {output_size}, but the result has {result.shape[dim]}")
    return result
