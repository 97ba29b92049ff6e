"""Operations by global position. An element stays with its rank, and the runs change instead."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._layouts.segments import reversed_runs
from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules import batched
from anyshard._sharded.rules.moves import as_new, reduced
from anyshard._sharded.rules.reductions import dims_of, positions
from anyshard._sharded.rules.views import ints_of
from anyshard._sharded.spec import moved_dims, spec_of, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite


def flip(func: Function, input: Operand, *args: Any) -> Step:
    asked, spec = ints_of(args), input.spec.dense()
    dims = dims_of(asked, input.ndim) if asked else ()
    for dim in dims:
        cuts = {m: reversed_runs(runs) for m, runs in spec.cuts_along(dim).items()}
        spec = spec.recut(dim, spec.shape[dim], cuts)
    return Step(Kind.NEW, spec, Tensor.flip, (dims,))


def roll(func: Function, input: Operand, shifts: Any, dims: Any = ()) -> Step:
    shifts, dims = ints_of([shifts]), () if dims is None else ints_of([dims])
    if len(shifts) != max(len(dims), 1):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {shifts}, dims: {dims}")
    if not dims:
        return Step(
            Kind.COMPOSITE, None, lambda x: as_new(x.flatten().roll(shifts, 0).reshape(x.shape)), ()
        )
    dims = tuple(wrap_dim(dim, input.ndim) for dim in dims)
    if not input.spec.cutting(*dims):
        return Step(Kind.NEW, input.spec.dense())

    def across_ranks(x: Tensor) -> Tensor:
        for shift, dim in zip(shifts, dims, strict=True):
            front, back = x.tensor_split([x.shape[dim] - shift % max(x.shape[dim], 1)], dim)
            x = torch.cat([back, front], dim)
        return x

    return Step(Kind.COMPOSITE, None, across_ranks, ())


def repeat(func: Function, input: Operand, *args: Any) -> Step:
    """And tile."""
    times, spec = ints_of(args), input.spec
    if name_of(func) == "tile":
        times = (1,) * (input.ndim - len(times)) + times
    shape, added = input.probe().repeat(times).shape, len(times) - input.ndim
    result = spec_of(input.mesh, tuple(shape), moved_dims(spec.parts, range(added, len(times))))
    for dim, count in enumerate(times):
        cuts = {
            m: _C.Runs(runs.sizes(), runs.repeat * count, runs.ranks)
            if count
            else runs.sliced(0, 0, 1)
            for m, runs in result.cuts_along(dim).items()
        }
        result = result.recut(dim, shape[dim], cuts)
    return Step(Kind.NEW, result, Tensor.repeat, (times,))


def pad(
    func: Function, input: Operand, pad: Sequence[int], mode: Any = "constant", value: Any = None
) -> Step:
    """And constant_pad_nd, which has the value in place of the mode."""
    pad = [operator.index(n) for n in pad]
    if type(value) is Operand:
        value.ask_for_value(Tensor.item)
    mode, value = (mode, value) if isinstance(mode, str) else ("constant", mode)
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"{len(pad)} paddings do not fit an input of {input.ndim} dimensions")
    sides = {input.ndim - 1 - i: pad[2 * i : 2 * i + 2] for i in range(len(pad) // 2)}
    if not input.spec.cutting(*sides):
        return batched.along_dims(func, [input], list(sides), True, ())
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"Unrecognised padding mode {mode}")
    if mode != "constant" and value:
        raise RuntimeError(f'Padding mode "{mode}" takes no value')
    return Step(Kind.COMPOSITE, None, _pad_across, (sides, mode, 0 if value is None else value))


def _pad_across(x: Tensor, sides: dict[int, list[int]], mode: str, value: Any) -> Any:
    for dim, (left, right) in sides.items():
        length, cropped = x.shape[dim], max(-left, 0) + max(-right, 0)
        if length + left + right < 0 or (mode == "circular" and cropped > length):
            raise RuntimeError(f"padding ({left}, {right}) crops more than a length of {length}")
        if mode == "circular" and cropped:  # this mode crops first, and the others last
            x, left, right = (
                x.narrow(dim, max(-left, 0), length - cropped),
                max(left, 0),
                max(right, 0),
            )
        x = _padded(x, dim, max(left, 0), max(right, 0), mode, value)
        if min(left, right) < 0:
            x = x.narrow(dim, max(-left, 0), length + left + right)
    return as_new(x)


def _padded(x: Tensor, dim: int, left: int, right: int, mode: str, value: Any) -> Any:
    if mode == "constant":
        return _with_constant(x, dim, left, right, value)
    length = x.shape[dim]
    if max(left, right) > {"reflect": length - 1, "circular": length}.get(mode, left + right):
        raise RuntimeError(f"padding ({left}, {right}) is too much to {mode} a length of {length}")
    if mode == "circular":
        before, after = x.narrow(dim, length - left, left), x.narrow(dim, 0, right)
    elif mode == "reflect":
        before = x.narrow(dim, 1, left).flip(dim)
        after = x.narrow(dim, length - 1 - right, right).flip(dim)
    else:
        before = x.narrow(dim, 0, 1).repeat_interleave(left, dim)
        after = x.narrow(dim, length - 1, 1).repeat_interleave(right, dim)
    return torch.cat([before, x, after], dim)


@operation
def _with_constant(x: Operand, dim: int, left: int, right: int, value: Any) -> Step:
    """The owners of the two ends get the padding."""
    spec, length, cuts = x.spec.reduced(), x.shape[dim], {}
    for m, runs in spec.cuts_along(dim).items():
        owners = [runs.around(i)[0] for i in (0, length - 1)] if length else [0, 0]
        before, after = (
            _C.Runs([n * (rank == owner) for rank in range(runs.ranks)], 1, runs.ranks)
            for n, owner in zip((left, right), owners, strict=True)
        )
        cuts[m] = before.joined(runs).joined(after)
    result = spec.recut(dim, left + length + right, cuts)
    own_left = result.local_shape([*x.shape[:dim], left, *x.shape[dim + 1 :]])[dim]
    own_right = result.local_shape()[dim] - spec.local_shape()[dim] - own_left
    sides = [0, 0] * (x.ndim - 1 - dim) + [own_left, own_right]
    return Step(Kind.NEW, result, torch.constant_pad_nd, (sides, value), [at(x, spec)])


def triangle(func: Function, input: Operand, diagonal: int = 0) -> Step:
    """triu and tril, in place too."""
    name, diagonal = name_of(func), operator.index(diagonal)
    if input.ndim < 2:
        raise RuntimeError(f"{name}: input tensor must have at least 2 dimensions")
    if not (input.spec.cutting(input.ndim - 2, input.ndim - 1) or name.endswith("_")):
        return Step(Kind.NEW, input.spec.dense())
    diagonal = min(max(diagonal, -input.shape[-2]), input.shape[-1])  # so that no sum overflows

    def by_position(x: Tensor) -> Tensor:
        rows, columns = positions(x, x.dim() - 2) + diagonal, positions(x, x.dim() - 1)
        outside = columns < rows if name.startswith("triu") else columns > rows
        return x.masked_fill_(outside, 0) if name.endswith("_") else x.masked_fill(outside, 0)

    return Step(Kind.COMPOSITE, None, by_position, ())


def diag_embed(
    func: Function, input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Any:
    by_row = F.pad(reduced(input), (max(-offset, 0), max(offset, 0)))
    x = by_row.unsqueeze(-1).expand(*by_row.shape, by_row.shape[-1])
    outside = positions(x, x.dim() - 1) != positions(x, x.dim() - 2) + offset
    return as_new(x.masked_fill(outside, 0).movedim((-2, -1), (dim1, dim2)))


def fill_diagonal_(func: Function, x: Operand, fill_value: Any, wrap: bool = False) -> Step:
    x.probe().fill_diagonal_(0, wrap)  # checks the shape

    def by_position(func: Function, x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
        rows, *others = (positions(x, dim) for dim in range(x.dim()))
        rows = rows % (x.shape[1] + 1) if wrap else rows
        inside = rows == others[0]
        for other in others[1:]:
            inside = inside & (rows == other)
        return x.masked_fill_(inside, fill_value)

    return composite(by_position)
