"""Interpolation and adaptive pools, whose windows differ from one output to the next.

They go along one dimension at a time, as the sparse matrices of _layouts/resampling.py.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts import resampling
from anyshard._layouts.resampling import Resampling
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.moves import reduced, to_spec
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, calling, operands_within
from anyshard._sharded.rules.engine import batched
from anyshard._sharded.rules.engine.indices import positions
from anyshard._sharded.rules.engine.precision import wide_total
from anyshard._sharded.rules.engine.windows import Halo, empty_batch, has_sharded_space
from anyshard._torch import dispatching
from anyshard._torch.arguments import bound

_INTERPOLATION = "size scale_factor mode='nearest' align_corners recompute_scale_factor antialias"


class _Stage:
    """This rank's rows of a resampling matrix, indexed by position in its joined tensor and result."""

    def __init__(
        self, spec: Spec, dim: int, whole: Resampling, is_max: bool, dtype: Any, device: Any
    ) -> None:
        self.halo = Halo(spec, [whole.window(dim)], "resampling")
        held = self.halo.result.indices(dim, torch.device("cpu"))
        own = whole.part(held, self.halo.sources(dim))
        self.dim, self.length = dim, len(held)
        self.outputs, self.inputs = own.outputs.to(device), own.inputs.to(device)
        self.weights = own.weights.to(device, torch.promote_types(dtype, torch.float32))
        self.most = int(whole.starts().diff().max())
        self.table = own.as_table(self.most).to(device) if is_max else None

    def summed(self, piece: Tensor) -> Tensor:
        joined = self.halo.join(piece).tensor
        return _C.resample(joined, self.dim, self.length, self.outputs, self.inputs, self.weights)

    def greatest(self, piece: Tensor, *indices: Tensor) -> list[Tensor]:
        """Picks from each window as torch does: the last NaN, or else the first greatest value. Each
        of `indices` is picked at the same place."""
        index = (*[slice(None)] * self.dim, self.table)
        windows = [self.halo.join(x).tensor[index] for x in (piece, *indices)]
        along, values = self.dim + 1, windows[0].detach()
        has_nan, from_end = values.isnan().flip(along).max(along, True)
        best = torch.where(has_nan, self.most - 1 - from_end, values.argmax(along, True))
        return [x.gather(along, best).squeeze(along) for x in windows]


def _stages_of(
    spec: Spec, dim: int, is_max: bool, dtype: Any, device: Any, size: int | None, *how: Any
) -> list[_Stage]:
    """The stages of an adaptive pool, or of an interpolation if `how` has its other options."""
    length, stages = spec.shape[dim], []
    if how:
        options = bound(_INTERPOLATION, (size, *how), {})
        wholes = [resampling.of_interpolation(length, len(spec.shape), dtype, options)]
    else:
        lengths = spec.segments(dim).lengths
        wholes = [
            Resampling(*each) for each in _C.adaptive_pool_stages(length, size or length, lengths)
        ]
    for whole in wholes:
        stages.append(_Stage(spec, dim, whole, is_max, dtype, device))
        spec = stages[-1].halo.result
    return stages


# A stage is as large as its dimension, so only a few are cached, and steps look them up each time.
_stages = cached(_stages_of, 32)


@operation
def _resampled(operands: list[Operand], dim: int, is_max: bool, *target: Any) -> Step:
    """The operands are the input, and for a maximum maybe its indices."""
    x = operands[0]
    key = x.spec, dim, is_max, x.dtype, x.device, *target

    def call(*pieces: Tensor) -> Any:
        with dispatching.without_modes():
            stages = _stages(*key)
        for stage in stages:
            pieces = tuple(stage.greatest(*pieces)) if is_max else (stage.summed(*pieces),)
        return pieces if is_max else pieces[0]

    result = _stages(*key)[-1].halo.result
    return Step(Kind.NEW, result, call, (), [at(y, x.spec) for y in operands])


def interpolate(func: Function, *args: Any, **kwargs: Any) -> Step:
    options = bound(f"input {_INTERPOLATION}", args, kwargs)
    x = options.pop("input")
    mode, spatial = options["mode"], x.ndim - 2
    # On uint8, torch rounds in fixed point in all modes but "nearest", which we cannot reproduce.
    is_exact = x.dtype.is_floating_point or (x.dtype == torch.uint8 and "nearest" in mode)
    for number in operands_within(options):
        number.ask_for_value(Tensor.tolist)
    is_across = is_exact and spatial > 0 and has_sharded_space(x, spatial)
    if not is_across or 0 in (lengths := func(empty_batch(x, spatial), **options).shape[2:]):
        return batched.notated(func, "b c * -> b c", [x], (args, kwargs))
    if mode == "area":
        return calling(_averaged, tuple(lengths))
    if options["scale_factor"] is None or options["recompute_scale_factor"]:
        targets = [(n, None) for n in lengths]
    else:
        scales = options["scale_factor"]
        targets = [
            (None, s) for s in (scales if isinstance(scales, Sequence) else [scales] * spatial)
        ]
    how = mode, options["align_corners"], None, bool(options["antialias"])
    # The dimension that shrinks most goes first. In a tie the last one does, since it is the slowest.
    order = sorted(range(2, x.ndim), key=lambda d: (lengths[d - 2] / x.shape[d], -d))

    def along_each(input: Tensor) -> Any:
        y = wide_total(input)
        for dim in order:
            y = _resampled([y], dim, False, *targets[dim - 2], *how)
        return y.to(input.dtype)

    return calling(along_each)


def adaptive_pool(func: Function, *args: Any, spatial: int, reduce: str, **kwargs: Any) -> Step:
    """A dimension whose output size is None stays as it is."""
    x, sizes, with_indices = bound("input output_size return_indices", args, kwargs).values()
    sizes = sizes if isinstance(sizes, Sequence) else [sizes] * spatial
    if x.dtype.is_floating_point and has_sharded_space(x, spatial):
        sizes = [n if n is None else operator.index(n) for n in sizes]
        results = _C.tensors_in(func(empty_batch(x, spatial), sizes))
        lengths = tuple(results[0].shape[2:])
        if 0 not in lengths and reduce == "avg":
            return calling(_averaged, lengths)
        if 0 not in lengths:
            return calling(_maximized, lengths, with_indices or len(results) > 1)
    space = " ".join(f"d{i}" if n is None else "_" for i, n in enumerate(sizes))
    return batched.notated(func, f"... {space} -> ... {space}", [x], (args, kwargs))


def _changed(x: Tensor, lengths: Sequence[int]) -> dict[int, int]:
    """Last dimension first, so that a tie goes to the first element in a window's rows."""
    dims = list(enumerate(lengths, x.dim() - len(lengths)))
    return {dim: n for dim, n in reversed(dims) if n != x.shape[dim]}


def _averaged(x: Tensor, lengths: Sequence[int]) -> Any:
    y, changed = wide_total(x), _changed(x, lengths)
    if dims := [dim for dim, n in changed.items() if n == 1]:
        y = reduced(y.mean(dims, True))
    for dim in (dim for dim in changed if dim not in dims):
        y = _resampled([y], dim, False, changed[dim])
    return y.to(x.dtype, copy=y is x)


def _maximized(x: Tensor, lengths: Sequence[int], with_indices: bool) -> Any:
    found, changed = [reduced(x)], _changed(x, lengths)
    if with_indices:
        space = range(x.dim() - len(lengths), x.dim())
        flat: Any = sum(positions(found[0], d) * math.prod(x.shape[d + 1 :]) for d in space)
        found.append(flat.expand(x.shape))
    for dim, length in changed.items():
        found = _resampled(list(found), dim, True, length)
    # As after a mean, a single output is replicated.
    target = found[0]._spec.without_cuts(*(dim for dim, n in changed.items() if n == 1))
    found = [to_spec(y if changed else y.clone(), target) for y in found]
    return tuple(found) if with_indices else found[0]
