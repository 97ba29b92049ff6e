"""flip, roll, repeat and fill_diagonal_. An element stays with its rank, and the runs change instead."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.segments import reversed_runs
from anyshard._sharded.core.moves import as_new
from anyshard._sharded.core.spec import dims_of, ints_of, moved_dims, spec_of, wrap_dim
from anyshard._sharded.core.step import Function, Kind, Operand, Step, calling, composite
from anyshard._sharded.rules.engine.indices import positions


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
        return calling(lambda x: as_new(x.flatten().roll(shifts, 0).reshape(x.shape)))
    dims = tuple(wrap_dim(dim, input.ndim) for dim in dims)
    if not input.spec.cutting(*dims):
        return Step(Kind.NEW, input.spec.dense())

    def across_ranks(x: Tensor) -> Tensor:
        for shift, dim in zip(shifts, dims, strict=True):
            front, back = x.tensor_split([x.shape[dim] - shift % max(x.shape[dim], 1)], dim)
            x = torch.cat([back, front], dim)
        return x

    return calling(across_ranks)


def repeat(func: Function, input: Operand, *args: Any) -> Step:
    times, spec = ints_of(args), input.spec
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
