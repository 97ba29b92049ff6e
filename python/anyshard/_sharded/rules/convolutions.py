"""Convolutions: a product over channels, and windows over space."""

import operator
from typing import Any

from torch import Tensor

from anyshard import _C
from anyshard._sharded.arguments import bound
from anyshard._sharded.halos import Halo
from anyshard._sharded.registry import name_of
from anyshard._sharded.rules import gathering, halves, roles
from anyshard._sharded.rules.grouping import merged, regrouped
from anyshard._sharded.rules.windows import (
    PADDED,
    cropped,
    for_each,
    or_zeros,
    probe,
    spatial_ndim,
    with_windows_of,
)
from anyshard._sharded.spec import Ints
from anyshard._sharded.step import Function, Kind, Step, at, composite, operands_in


def convolution(func: Function, *args: Any, **kwargs: Any) -> Step:
    spatial, transposed = spatial_ndim(func), "transpose" in name_of(func)
    last = "output_padding=0 groups=1 dilation=1" if transposed else "dilation=1 groups=1"
    options = bound(f"input weight bias stride=1 padding=0 {last}", args, kwargs)
    operands = operands_in(*(options.pop(name) for name in ("input", "weight", "bias")))
    x, weight = operands[:2]
    groups, channel = operator.index(options.pop("groups")), x.ndim - spatial - 1
    options = {k: v if isinstance(v, str) else for_each(v, spatial) for k, v in options.items()}
    empty = probe(x, spatial)
    lengths = func(
        empty, *(empty.new_empty(y.shape) for y in operands[1:]), groups=groups, **options
    )
    if 0 in lengths.shape[2:]:  # torch lets this pass only for an empty batch
        raise RuntimeError(f"Output size is too small: {tuple(lengths.shape[2:])}, from {x.shape}")
    if 0 in (*weight.shape, *x.shape[channel:]):
        return composite(gathering.gathered)
    windows = _windows(options, weight.shape[2:], lengths.shape[2:], channel + 1)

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

    # Torch's kernel pads each other dimension itself, if it pads both ends alike.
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
    return halves.for_product(Step(Kind.NEW, result, call, (), placed), operands)


def _windows(
    options: dict[str, Any], kernel: Ints, outputs: Ints, first: int
) -> list[tuple[_C.Window, bool]]:
    """Each with whether its padding is the same at both ends. It spells out a padding's name."""
    spans = [d * (k - 1) + 1 for d, k in zip(options["dilation"], kernel, strict=True)]
    is_same, extra = options["padding"] == "same", options.get("output_padding")
    if isinstance(options["padding"], str):
        options["padding"] = [(span - 1) // 2 * is_same for span in spans]
    if extra and any(map(operator.ge, extra, map(max, options["stride"], options["dilation"]))):
        raise RuntimeError("output padding must be smaller than either stride or dilation")
    kind = _C.WindowKind.TRANSPOSED if extra else PADDED
    rows = zip(outputs, options["stride"], options["padding"], spans, strict=True)
    return [
        (_C.Window(kind, dim, *row), not is_same or row[-1] % 2 == 1)
        for dim, row in enumerate(rows, first)
    ]
