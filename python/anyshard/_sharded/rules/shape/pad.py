"""`F.pad`. Along a sharded dimension no element moves: the runs change instead."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._layouts.segments import padded_runs
from anyshard._sharded.core.moves import as_new
from anyshard._sharded.core.registry import operation
from anyshard._sharded.core.step import Function, Kind, Operand, Step, at, calling
from anyshard._sharded.rules.engine import batched


def pad(
    func: Function, input: Operand, pad: Sequence[int], mode: Any = "constant", value: Any = None
) -> Step:
    """`F.pad`, and `constant_pad_nd`, whose third argument is the value."""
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
    return calling(_pad_across, sides, mode, 0 if value is None else value)


def _pad_across(x: Tensor, sides: dict[int, list[int]], mode: str, value: Any) -> Any:
    for dim, (left, right) in sides.items():
        length, cropped = x.shape[dim], max(-left, 0) + max(-right, 0)
        if length + left + right < 0 or (mode == "circular" and cropped > length):
            raise RuntimeError(f"padding ({left}, {right}) crops more than a length of {length}")
        if mode == "circular" and cropped:  # this mode crops first, and the others last
            x = x.narrow(dim, max(-left, 0), length - cropped)
            left, right = max(left, 0), max(right, 0)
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
    spec, length = x.spec.reduced(), x.shape[dim]
    cuts = {m: padded_runs(runs, length, left, right) for m, runs in spec.cuts_along(dim).items()}
    result = spec.recut(dim, left + length + right, cuts)
    own_left = result.local_shape([*x.shape[:dim], left, *x.shape[dim + 1 :]])[dim]
    own_right = result.local_shape()[dim] - spec.local_shape()[dim] - own_left
    sides = [0, 0] * (x.ndim - 1 - dim) + [own_left, own_right]
    return Step(Kind.NEW, result, torch.constant_pad_nd, (sides, value), [at(x, spec)])
