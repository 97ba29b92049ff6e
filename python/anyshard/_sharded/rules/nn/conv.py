"""Convolutions: a product over channels, and windows over space."""

import operator
from typing import Any

import torch
from torch import Tensor

from anyshard._layouts.windows import for_each, windows_of_convolution
from anyshard._sharded.core.step import Function, Kind, Step, at, composite, operands_in
from anyshard._sharded.rules.engine import gathering, precision, roles
from anyshard._sharded.rules.engine.empty_pieces import cropped, or_zeros
from anyshard._sharded.rules.engine.grouping import merged, regrouped
from anyshard._sharded.rules.engine.windows import Halo, empty_batch, with_windows_of
from anyshard._torch.arguments import bound
from anyshard._torch.dispatching import name_of


def convolution(
    func: Function, *args: Any, spatial: int, transposed: bool = False, **kwargs: Any
) -> Step:
    last = "output_padding=0 groups=1 dilation=1" if transposed else "dilation=1 groups=1"
    options = bound(f"input weight bias stride=1 padding=0 {last}", args, kwargs)
    operands = operands_in(*(options.pop(name) for name in ("input", "weight", "bias")))
    x, weight = operands[:2]
    groups, channel = operator.index(options.pop("groups")), x.ndim - spatial - 1
    options = {k: v if isinstance(v, str) else for_each(v, spatial) for k, v in options.items()}
    empty = empty_batch(x, spatial)
    lengths = func(
        empty, *(empty.new_empty(y.shape) for y in operands[1:]), groups=groups, **options
    )
    if 0 in lengths.shape[2:]:  # whether that is an error depends on the device
        return composite(gathering.for_empty_result)
    if 0 in (*weight.shape, *x.shape[channel:]):
        return composite(gathering.gathered)
    windows = windows_of_convolution(options, weight.shape[2:], lengths.shape[2:], channel + 1)

    # With the groups as a dimension of their own, this is a product like any other.
    space = [f"d{i}" for i in range(spatial)]
    batch, taps = ["b"] * channel, [f"k{i}" for i in range(spatial)]
    matrix = ("g", "i", "o", *taps) if transposed else ("g", "o", "i", *taps)
    labels = ((*batch, "g", "i", *space), matrix, ("g", "o"))[: len(operands)]
    dims = channel, 0, 0
    grouped = [
        regrouped(y.spec, d, 1, (groups, y.shape[d] // groups))
        for y, d in zip(operands, dims, strict=False)
    ]
    signature = roles.Signature(labels, (*batch, "g", "o", *space), tuple(taps), added=2)
    decision = roles.decide(signature, tuple(grouped))
    least = [[max(n, 1) for n in each.local_shape()] for each in decision.targets]
    leading = [[*n[:d], n[d] * n[d + 1]] for n, d in zip(least, dims, strict=False)]
    leading[1].append(least[1][2])
    targets, output = list(map(merged, decision.targets, dims)), merged(decision.output, channel)

    # A dimension needs no halo if it is whole, and torch's kernel can pad it: both ends alike.
    needed = [w for w, is_even in windows if targets[0].cutting(w.dim) or not is_even]
    halo = Halo(targets[0], needed, name_of(func))
    for name in {"padding", "output_padding"} & set(options):
        options[name] = [n * (d not in halo.dims) for d, n in enumerate(options[name], channel + 1)]
    result = with_windows_of(halo, output, lengths.shape[2:])
    shape = result.local_shape()

    def call(*pieces: Tensor) -> Tensor:
        piece, *rest = map(or_zeros, pieces, leading)
        y = halo.apply(lambda joined: func(joined, *rest, groups=least[1][0], **options), piece)
        return cropped(y, shape)

    placed = [at(*each) for each in zip(operands, targets, decision.shared, strict=True)]
    return precision.for_product(Step(Kind.NEW, result, call, (), placed), operands)


def aten_convolution(func: Function, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
    conv = getattr(torch, f"conv{'_transpose' * transposed}{weight.dim() - 2}d")
    return conv(x, weight, bias, stride, padding, *rest)
