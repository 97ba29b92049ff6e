"""Interpolation and adaptive pools, whose windows differ from one output to the next.

They go along one dimension at a time, by the taps that taps.py lists.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.arguments import bound
from anyshard._sharded.caches import cached
from anyshard._sharded.halos import Halo
from anyshard._sharded.registry import name_of, operation
from anyshard._sharded.rules import batched, taps
from anyshard._sharded.rules.moves import reduced, to_spec, wide_total
from anyshard._sharded.rules.reductions import positions
from anyshard._sharded.rules.taps import Taps
from anyshard._sharded.rules.windows import has_sharded_space, probe, spatial_ndim
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function, Kind, Operand, Step, at, operands_within

_INTERPOLATION = "size scale_factor mode='nearest' align_corners recompute_scale_factor antialias"


class _Stage:
    """This rank's part of some taps, by positions in its joined tensor and in its result."""

    def __init__(
        self, spec: Spec, dim: int, whole: Taps, dtype: torch.dtype, device: torch.device
    ) -> None:
        bounds = torch.searchsorted(
            whole.outputs, torch.arange(len(whole.centres) + 1, device="cpu")
        )
        begins = whole.inputs[bounds[:-1]].flip(0).cummin(0).values.flip(0)
        ends = whole.inputs[bounds[1:] - 1].cummax(0).values + 1
        self.halo = Halo(spec, [_C.Window(dim, begins, ends, whole.centres)], "resampling")
        held = self.halo.result.indices(dim, bounds.device)
        own = torch.isin(whole.outputs, held)
        self.dim, self.length = dim, len(held)
        self.outputs = torch.searchsorted(held, whole.outputs[own]).to(device)
        self.inputs = torch.searchsorted(self.halo.sources(dim), whole.inputs[own]).to(device)
        self.weights = whole.weights[own].to(device, torch.promote_types(dtype, torch.float32))
        self.most = int(bounds.diff().max())

    def summed(self, piece: Tensor) -> Tensor:
        joined = self.halo.join(piece).tensor
        return _C.resample(joined, self.dim, self.length, self.outputs, self.inputs, self.weights)

    def greatest(self, piece: Tensor, *indices: Tensor) -> list[Tensor]:
        """Each window's last NaN, or else the first of its greatest values, as torch picks them. Also
        what `indices` have in its place."""
        bounds = torch.searchsorted(
            self.outputs, torch.arange(self.length + 1, device=piece.device)
        )
        # A short window repeats its last input.
        each = bounds[:-1, None] + torch.arange(self.most, device=piece.device)
        table = self.inputs[each.minimum(bounds[1:, None] - 1)]
        windows = [
            self.halo.join(x)
            .tensor.index_select(self.dim, table.flatten())
            .unflatten(self.dim, table.shape)
            for x in (piece, *indices)
        ]
        along, values = self.dim + 1, windows[0].detach()
        has_nan, from_end = values.isnan().flip(along).max(along, True)
        best = torch.where(has_nan, self.most - 1 - from_end, values.argmax(along, True))
        return [x.gather(along, best).squeeze(along) for x in windows]


def _stages_of(
    spec: Spec, dim: int, dtype: torch.dtype, device: torch.device, size: int | None, *how: Any
) -> list[_Stage]:
    """Of an adaptive pool, or with the rest of its options, of an interpolation."""
    length, stages = spec.shape[dim], []
    if how:
        options = bound(_INTERPOLATION, (size, *how), {})
        wholes = [taps.of_interpolation(length, len(spec.shape), dtype, options)]
    else:
        wholes = taps.of_adaptive_pool(length, size or length, spec.segments(dim).lengths)
    for whole in wholes:
        stages.append(_Stage(spec, dim, whole, dtype, device))
        spec = stages[-1].halo.result
    return stages


# Taps are as long as the dimension, so only a few are kept, and no cached step holds any.
_stages = cached(_stages_of, 32)


@operation
def _resampled(operands: list[Operand], dim: int, is_max: bool, *target: Any) -> Step:
    """The operands are the input, and for a maximum maybe its indices."""
    x = operands[0]
    key = x.spec, dim, x.dtype, x.device, *target

    def call(*pieces: Tensor) -> Any:
        for stage in _stages(*key):
            pieces = tuple(stage.greatest(*pieces)) if is_max else (stage.summed(*pieces),)
        return pieces if is_max else pieces[0]

    result = _stages(*key)[-1].halo.result
    return Step(Kind.NEW, result, call, (), [at(y, x.spec) for y in operands])


def interpolate(func: Function, *args: Any, **kwargs: Any) -> Step:
    options = bound(f"input {_INTERPOLATION}", args, kwargs)
    x = options.pop("input")
    mode, spatial = options["mode"], x.ndim - 2
    # On bytes the other modes round in fixed point.
    is_exact = x.dtype.is_floating_point or (x.dtype == torch.uint8 and "nearest" in mode)
    for number in operands_within(options):
        number.ask_for_value(Tensor.tolist)
    is_across = is_exact and spatial > 0 and has_sharded_space(x, spatial)
    if not is_across or 0 in (lengths := func(probe(x, spatial), **options).shape[2:]):
        return batched.notated(func, "b c * -> b c", [x], (args, kwargs))
    if mode == "area":
        return Step(Kind.COMPOSITE, None, _averaged, (tuple(lengths),))
    if options["scale_factor"] is None or options["recompute_scale_factor"]:
        targets = [(n, None) for n in lengths]
    else:
        scales = options["scale_factor"]
        targets = [
            (None, s) for s in (scales if isinstance(scales, Sequence) else [scales] * spatial)
        ]
    how = mode, options["align_corners"], None, bool(options["antialias"])
    # What shrinks most goes first. Of equals the last does, whose taps are the slowest.
    order = sorted(range(2, x.ndim), key=lambda d: (lengths[d - 2] / x.shape[d], -d))

    def along_each(input: Tensor) -> Any:
        y = wide_total(input)
        for dim in order:
            y = _resampled([y], dim, False, *targets[dim - 2], *how)
        return y.to(input.dtype)

    return Step(Kind.COMPOSITE, None, along_each, ())


def adaptive_pool(func: Function, *args: Any, **kwargs: Any) -> Step:
    """A dimension whose output size is None stays as it is."""
    name, spatial = name_of(func), spatial_ndim(func)
    x, sizes, with_indices = list(bound("input output_size return_indices", args, kwargs).values())[
        :3
    ]
    sizes = sizes if isinstance(sizes, Sequence) else [sizes] * spatial
    if x.dtype.is_floating_point and has_sharded_space(x, spatial):
        sizes = [n if n is None else operator.index(n) for n in sizes]
        results = _C.tensors_in(func(probe(x, spatial), sizes))
        lengths = tuple(results[0].shape[2:])
        if 0 not in lengths and "avg" in name:
            return Step(Kind.COMPOSITE, None, _averaged, (lengths,))
        if 0 not in lengths:
            return Step(
                Kind.COMPOSITE, None, _maximized, (lengths, with_indices or len(results) > 1)
            )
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
