"""Windows of one size that slide along sharded dimensions: pools and unfolding, and what
convolutions share with them.

An output lies with the input in the middle of its window, and only halos move.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.arguments import bound
from anyshard._sharded.halos import Halo
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import batched, layers, strided
from anyshard._sharded.rules.grouping import merged, regrouped
from anyshard._sharded.rules.moves import as_new
from anyshard._sharded.spec import Ints, Spec, wrap_dim
from anyshard._sharded.step import Function, Kind, Operand, Step, at, composite

PADDED, CLIPPED = _C.WindowKind.PADDED, _C.WindowKind.CLIPPED


def spatial_ndim(func: Function) -> int:
    return int(re.findall(r"(\d)d", name_of(func))[0])


def for_each(value: Any, count: int) -> list[int]:
    """An argument that is one number for all dimensions, or one for each."""
    given = [operator.index(n) for n in (value if isinstance(value, Sequence) else [value])]
    return given * count if len(given) == 1 else given


def probe(x: Operand, spatial: int) -> Tensor:
    """An empty batch of `x`. On it torch's own kernel checks its arguments, and gives the lengths."""
    if x.ndim not in (spatial + 1, spatial + 2):
        raise RuntimeError(f"expected a {spatial + 1}D or {spatial + 2}D input, but got {x.shape}")
    return torch.empty(0, *x.shape[-spatial - 1 :], dtype=torch.float32, device="cpu")


def or_zeros(piece: Tensor, leading: Sequence[int]) -> Tensor:
    """Many kernels refuse an empty batch or no channels, or leave them out of the graph. So such
    a piece becomes zeros with these first lengths, and `cropped` drops what comes of them."""
    shape = (*leading, *piece.shape[len(leading) :])
    return piece if piece.shape == shape else piece.sum(dtype=piece.dtype).expand(shape)


def cropped(y: Tensor, shape: Sequence[int]) -> Tensor:
    return y if list(y.shape) == shape else y[tuple(map(slice, shape))]


def with_windows_of(halo: Halo, spec: Spec, lengths: Sequence[int]) -> Spec:
    """`spec` with these last lengths, and the outputs' runs along them."""
    for dim, length in enumerate(lengths, len(spec.shape) - len(lengths)):
        spec = spec.recut(dim, length, halo.result.cuts_along(dim))
    return spec


def _over_channels(
    func: Function, x: Operand, rows: Sequence[Sequence[int]], kind: _C.WindowKind,
    kernel: Callable[[Halo, Tensor], Any], channels: int = 1,
) -> Step:  # fmt: skip
    """For a kernel that makes as many `channels` of each. `rows` have the outputs, the stride, the
    padding and the span of each of the last dimensions."""
    spec, first = x.spec.reduced(), x.ndim - len(rows)
    windows = [_C.Window(kind, d, *row) for d, row in enumerate(rows, first) if spec.cutting(d)]
    halo = Halo(spec, windows, name_of(func))
    result = with_windows_of(halo, spec, [row[0] for row in rows])
    if channels > 1:
        unfolded = regrouped(result, first - 1, 1, (x.shape[first - 1], 1))
        result = merged(unfolded.recut(first, channels, {}), first - 1)
    leading, shape = [max(n, 1) for n in spec.local_shape()[:first]], result.local_shape()

    def call(piece: Tensor) -> Any:
        y = halo.apply(lambda joined: kernel(halo, joined), or_zeros(piece, leading))
        return _C.substituted(y, [cropped(each, shape) for each in _C.tensors_in(y)])

    return Step(Kind.NEW, result, call, (), [at(x, spec)])


def has_sharded_space(x: Operand, spatial: int) -> bool:
    return x.ndim > spatial and 0 not in x.shape and bool(x.spec.cutting(*range(x.ndim)[-spatial:]))


def pool(func: Function, *args: Any, **kwargs: Any) -> Step:
    """The maximum and the average. Torch's kernel gets the true edges, and pads them its own way."""
    spatial, is_max = spatial_ndim(func), "max" in name_of(func)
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
    lengths = _C.tensors_in(func(probe(x, spatial), **options))[0].shape[2:]
    gaps = sizes.get("dilation", [1] * spatial)
    spans = [d * (k - 1) + 1 for d, k in zip(gaps, sizes["kernel_size"], strict=True)]

    def kernel(halo: Halo, joined: Tensor) -> Any:
        y = func(joined, **options)
        return y if isinstance(y, Tensor) else (y[0], _global(y[1], halo, joined.shape, spatial))

    rows = list(zip(lengths, sizes["stride"], sizes["padding"], spans, strict=True))
    return _over_channels(func, x, rows, CLIPPED, kernel)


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
    func(probe(x, 2), sizes, gaps, padding, strides)
    spans = [d * (k - 1) + 1 for d, k in zip(gaps, sizes, strict=True)]

    def counts(shape: Sequence[int], padding: Sequence[int]) -> list[int]:
        rows = zip(shape[-2:], padding, spans, strides, strict=True)
        return [(n + 2 * p - span) // stride + 1 for n, p, span, stride in rows]

    def kernel(halo: Halo, joined: Tensor) -> Any:
        own = [p * (d not in halo.dims) for d, p in enumerate(padding, x.ndim - 2)]
        return func(joined, sizes, gaps, own, strides).unflatten(-1, counts(joined.shape, own))

    rows = list(zip(counts(x.shape, padding), strides, padding, spans, strict=True))
    step = _over_channels(func, x, rows, PADDED, kernel, math.prod(sizes))
    return step._replace(then=lambda y: as_new(y.flatten(-2)))


def pixel_unshuffle(func: Function, input: Operand, downscale_factor: int) -> Step:
    if not has_sharded_space(input, 2):
        return composite(layers.pixel_unshuffle)
    r = operator.index(downscale_factor)
    func(torch.empty(0, 1, *input.shape[-2:], device="cpu"), r)  # checks the factor
    rows = [(n // r, r, 0, r) for n in input.shape[-2:]]

    def kernel(halo: Halo, joined: Tensor) -> Any:
        return func(joined[..., : joined.shape[-2] // r * r, : joined.shape[-1] // r * r], r)

    return _over_channels(func, input, rows, PADDED, kernel, r * r)


def unfold(func: Function, x: Operand, dimension: int, size: int, step: int) -> Step:
    """Tensor.unfold. Along a sharded dimension its result is a copy."""
    dim, shape = wrap_dim(dimension, x.ndim), tuple(x.probe().unfold(dimension, size, step).shape)
    if 0 in shape or not x.spec.cutting(dim):
        return strided.within_pieces(func, x, [dim], dimension, size, step)
    spec = x.spec.reduced()
    halo = Halo(spec, [_C.Window(PADDED, dim, shape[dim], step, 0, size)], "unfold")
    dense = halo.result.dense(shape)
    reason = "unfold along a sharded dimension"
    result = dense.viewed(shape, dense.parts, dense.global_strides(), reason)

    def call(piece: Tensor) -> Any:
        return halo.apply(lambda joined: joined.unfold(dim, size, step), piece)

    return Step(Kind.COPY, result, call, placed=[at(x, spec)], communicates=True)
