"""Pools, `F.unfold` and `pixel_unshuffle`: windows of one size that treat each channel alone."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._layouts.windows import CLIPPED, PADDED, for_each, spans_of
from anyshard._sharded.core.moves import as_new
from anyshard._sharded.core.spec import Ints
from anyshard._sharded.core.step import Function, Operand, Step
from anyshard._sharded.rules.engine import batched
from anyshard._sharded.rules.engine.decomposition import decomposed
from anyshard._sharded.rules.engine.windows import (
    Halo,
    empty_batch,
    has_sharded_space,
    over_channels,
)
from anyshard._torch.arguments import bound


def pool(func: Function, *args: Any, spatial: int, reduce: str, **kwargs: Any) -> Step:
    """Torch's kernel pads the edges itself, since ties, indices and divisors depend on how it does."""
    is_max = reduce == "max"
    last = "dilation=1 ceil_mode=False" if is_max else "ceil_mode=False count_include_pad=True"
    extra = " return_indices" if is_max else " divisor_override"
    given = bound(f"input kernel_size stride padding=0 {last}{extra}", args, kwargs)
    x = given.pop("input")
    if not has_sharded_space(x, spatial):
        return batched.notated(func, f"...{' _' * spatial} -> ...", [x], (args, kwargs))
    given["stride"] = given["kernel_size"] if given["stride"] in (None, (), []) else given["stride"]
    sizes = {name: for_each(given[name], spatial) for name in ("kernel_size", "stride", "padding")}
    sizes |= {"dilation": for_each(given["dilation"], spatial)} if is_max else {}
    options = {name: value for name, value in given.items() if value is not None} | sizes
    lengths = _C.tensors_in(func(empty_batch(x, spatial), **options))[0].shape[2:]
    spans = spans_of(sizes["kernel_size"], sizes.get("dilation", [1] * spatial))

    def kernel(halo: Halo, joined: Tensor) -> Any:
        y = func(joined, **options)
        return y if isinstance(y, Tensor) else (y[0], _global(y[1], halo, joined.shape, spatial))

    rows = list(zip(lengths, sizes["stride"], sizes["padding"], spans, strict=True))
    return over_channels(func, x, rows, CLIPPED, kernel)


def _global(indices: Tensor, halo: Halo, joined: Ints, spatial: int) -> Tensor:
    """From flat indices into the joined tensor's space, to those into the whole tensor's."""
    result, shape = torch.zeros_like(indices), halo.spec.shape
    for dim in range(len(shape))[-spatial:]:
        along = indices // math.prod(joined[dim + 1 :]) % joined[dim]
        along = halo.sources(dim).to(along.device)[along] if dim in halo.dims else along
        result = result * shape[dim] + along
    return result


def patches(func: Function, *args: Any, **kwargs: Any) -> Step:
    """F.unfold."""
    given = bound("input kernel_size dilation=1 padding=0 stride=1", args, kwargs)
    x = given.pop("input")
    if x.ndim < 3 or 0 in x.shape:
        return batched.notated(func, "... _ _ _ -> ...", [x], (args, kwargs))
    sizes, gaps, padding, strides = (for_each(value, 2) for value in given.values())
    func(empty_batch(x, 2), sizes, gaps, padding, strides)
    spans = spans_of(sizes, gaps)

    def counts(shape: Sequence[int], padding: Sequence[int]) -> list[int]:
        rows = zip(shape[-2:], padding, spans, strides, strict=True)
        return [(n + 2 * p - span) // stride + 1 for n, p, span, stride in rows]

    def kernel(halo: Halo, joined: Tensor) -> Any:
        own = [p * (d not in halo.dims) for d, p in enumerate(padding, x.ndim - 2)]
        return func(joined, sizes, gaps, own, strides).unflatten(-1, counts(joined.shape, own))

    rows = list(zip(counts(x.shape, padding), strides, padding, spans, strict=True))
    step = over_channels(func, x, rows, PADDED, kernel, math.prod(sizes))
    return step._replace(then=lambda y: as_new(y.flatten(-2)))


def pixel_unshuffle(func: Function, input: Operand, downscale_factor: int) -> Step:
    if not has_sharded_space(input, 2):
        return decomposed(func, input, downscale_factor)
    r = operator.index(downscale_factor)
    func(torch.empty(0, 1, *input.shape[-2:], device="cpu"), r)  # checks the factor
    rows = [(n // r, r, 0, r) for n in input.shape[-2:]]

    def kernel(halo: Halo, joined: Tensor) -> Any:
        return func(joined[..., : joined.shape[-2] // r * r, : joined.shape[-1] // r * r], r)

    return over_channels(func, input, rows, PADDED, kernel, r * r)


def fractional_max_pool(
    func: Function, input: Operand, *args: Any, spatial: int, **kwargs: Any
) -> Step:
    space, samples = " _" * spatial, kwargs.get("_random_samples")
    notation = f"b c{space}, b c _ -> b c | c{space}, _ c _ -> c"
    arguments = input, args, kwargs
    return batched.notated(func, notation, (input, samples), arguments, random=samples is None)
