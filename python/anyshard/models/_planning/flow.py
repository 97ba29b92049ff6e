"""How axes pass through each of ATen's operators. What has no rule here keeps its operands whole.

A rule gets a `Call`, and gives the axes of each result. It mirrors what a ShardedTensor can do
without moving data. A rule that promises too much costs speed, and never a right result.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anyshard.models._planning.axes import Axes, Axis, Product, Relations, Slice, join, keep_whole


def axes_of(x: Tensor) -> Axes:
    found: Axes = vars(x).get("axes", [])
    return list(found) if len(found) == x.dim() else [None] * x.dim()


def is_weight(x: Tensor) -> bool:
    return "is_weight" in vars(x)


class Call(NamedTuple):
    named: dict[str, Any]  # all arguments, with their defaults
    operands: list[Tensor]
    results: list[Tensor]
    relations: Relations

    @property
    def x(self) -> Tensor:
        return self.operands[0]

    @property
    def dims(self) -> list[int]:
        """The dimensions that the operator works along."""
        given = self.named.get("dim", self.named.get("dims"))
        listed = [given] if isinstance(given, int) else given or range(self.x.dim())
        return [dim % max(self.x.dim(), 1) for dim in listed]


def _aligned(operands: Sequence[Tensor], shape: Sequence[int]) -> Axes:
    """Joins dimensions from the right, as they broadcast."""
    columns: list[Axes] = [[] for _ in shape]
    for x in operands:
        for dim, axis in enumerate(axes_of(x), len(shape) - x.dim()):
            if axis and dim >= 0 and axis.length == shape[dim]:
                columns[dim].append(axis)
    return list(map(join, columns))


def pointwise(call: Call) -> list[Axes]:
    return [_aligned(call.operands, y.shape) for y in call.results]


def fresh(call: Call) -> list[Axes]:
    return []


def unknown(call: Call) -> list[Axes]:
    keep_whole(axis for x in call.operands for axis in axes_of(x))
    return []


def permute(call: Call) -> list[Axes]:
    axes = axes_of(call.x)
    return [[axes[dim] for dim in call.named["dims"]]]


def transpose(call: Call) -> list[Axes]:
    axes, a, b = axes_of(call.x), call.named.get("dim0", 0), call.named.get("dim1", -1)
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    return [axes]


def _merged(lengths: Sequence[int], axes: Axes, relations: Relations) -> Axis | None:
    if len(axes) == 1 or not any(axes):
        return axes[0]
    flat = Axis(math.prod(lengths))
    factors = [axis or Axis(n, whole=True) for n, axis in zip(lengths, axes, strict=True)]
    relations.products.append(Product(flat, factors, len(axes) == 2 and axes[1] is None))
    return flat


def view(call: Call) -> list[Axes]:
    old = [(n, axis) for n, axis in zip(call.x.shape, axes_of(call.x), strict=True) if n > 1]
    shape = call.results[0].shape
    if call.x.numel() == 0 or call.x.numel() != math.prod(shape):
        return unknown(call)
    new = [dim for dim, n in enumerate(shape) if n > 1]
    result: Axes = [None] * len(shape)
    while old:  # takes the fewest dimensions from each side that hold the same elements
        taken, dims = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(n for n, _ in taken) - math.prod(shape[dim] for dim in dims):
            if gap < 0:
                taken.append(old.pop(0))
            else:
                dims.append(new.pop(0))
        flat = _merged([n for n, _ in taken], [axis for _, axis in taken], call.relations)
        if flat and len(dims) > 1:
            factors = [Axis(shape[dim]) for dim in dims]
            call.relations.products.append(Product(flat, factors, False))
            for dim, factor in zip(dims, factors, strict=True):
                result[dim] = factor
        else:
            result[dims[0]] = flat
    return [result]


def repeat(call: Call) -> list[Axes]:
    times = call.named["repeats"]
    axes = [None] * (len(times) - call.x.dim()) + axes_of(call.x)
    return [
        [
            _merged([n, axis.length], [None, axis], call.relations) if axis and n > 1 else axis
            for n, axis in zip(times, axes, strict=True)
        ]
    ]


def _sliced(call: Call, y: Tensor, start: int, step: int = 1) -> Axes:
    axes, (dim,) = axes_of(call.x), call.dims
    if (outer := axes[dim]) and y.shape[dim] < outer.length:
        axes[dim] = part = Axis(y.shape[dim], whole=y.shape[dim] < 2)
        call.relations.slices.append(Slice(outer, part, start, step))
    return axes


def slice_(call: Call) -> list[Axes]:
    start = slice(call.named["start"], None).indices(call.x.shape[call.dims[0]])[0]
    return [_sliced(call, call.results[0], start, call.named["step"])]


def split(call: Call) -> list[Axes]:
    starts = itertools.accumulate((y.shape[call.dims[0]] for y in call.results), initial=0)
    return [_sliced(call, y, start) for y, start in zip(call.results, starts, strict=False)]


def cat(call: Call) -> list[Axes]:
    shape = call.results[0].shape
    parts, dim = [x for x in call.operands if x.numel()], call.named["dim"] % len(shape)
    axes, inner = _aligned(parts, shape), [axes_of(x)[dim] for x in parts]
    if len(parts) > 1 and any(inner):
        axes[dim], start = (outer := Axis(shape[dim])), 0
        for x, axis in zip(parts, inner, strict=True):
            call.relations.slices.append(Slice(outer, axis or Axis(x.shape[dim], True), start, 1))
            start += x.shape[dim]
    return [axes]


def stack(call: Call) -> list[Axes]:
    axes = _aligned(call.operands, call.x.shape)
    axes.insert(call.named["dim"] % (len(axes) + 1), None)
    return [axes]


def _without(call: Call, axes: Axes) -> list[Axes]:
    kept = [None if dim in call.dims else axis for dim, axis in enumerate(axes)]
    dropped = [axis for dim, axis in enumerate(axes) if dim not in call.dims]
    return [kept if y.dim() == len(axes) else dropped for y in call.results]


def summed(call: Call) -> list[Axes]:
    return _without(call, axes_of(call.x))


def along(call: Call) -> list[Axes]:
    """The rule for any operator with a `dim`: that dimension must be whole, and the others
    correspond."""
    if (ndim := call.x.dim()) == 0:
        return unknown(call)
    alike = [x for x in call.operands if x.dim() == ndim]
    axes = _aligned(alike, call.x.shape)
    for x in call.operands:
        for dim, axis in enumerate(axes_of(x)):
            if x.dim() != ndim or dim in call.dims or x.shape[dim] != call.x.shape[dim]:
                keep_whole([axis, axes[dim] if x.dim() == ndim else None])
    return _without(call, axes)


def padded(call: Call) -> list[Axes]:
    axes = axes_of(call.x)
    changed = [a != b for a, b in zip(call.x.shape, call.results[0].shape, strict=True)]
    keep_whole(itertools.compress(axes, changed))
    return [[None if gone else axis for axis, gone in zip(axes, changed, strict=True)]]


def layer_norm(call: Call) -> list[Axes]:
    axes = _aligned(call.operands, call.x.shape)
    keep_whole(axes[-len(call.named["normalized_shape"]) :])
    return [axes]


def product(call: Call) -> list[Axes]:
    *added, a, b = call.operands
    left, right = axes_of(a), axes_of(b)
    inner = join([left[-1], right[-2]])
    # Keep the summed dimension whole. Attention scores within a head must not be partial sums, and
    # cutting a projection that no other follows would add a collective.
    if not (is_weight(a) or is_weight(b)) or not (left[-1] and right[-2]):
        keep_whole([inner])
    axes = [*map(join, zip(left[:-2], right[:-2], strict=True)), left[-2], right[-1]]
    return [list(map(join, zip(axes, _aligned(added, call.results[0].shape), strict=True)))]


def embedding(call: Call) -> list[Axes]:
    table, index = call.operands
    keep_whole(axes_of(index))
    return [[*axes_of(index), axes_of(table)[-1]]]


def index(call: Call) -> list[Axes]:
    axes, indices = axes_of(call.x), call.named["indices"]
    used = [dim for dim, each in enumerate(indices) if each is not None]
    if used[-1] - used[0] >= len(used) or not all(indices[d].dtype.is_signed for d in used):
        return unknown(call)  # indices that stand apart, or a mask
    keep_whole(axis for x in call.operands[1:] for axis in axes_of(x))
    if any(indices[dim].numel() > 1 for dim in used):  # one entry is a slice, as in x[:, [-1]]
        keep_whole(axes[dim] for dim in used)
    middle: Axes = [None] * (call.results[0].dim() - len(axes) + len(used))
    return [axes[: used[0]] + middle + axes[used[-1] + 1 :]]


def convolution(call: Call) -> list[Axes]:
    x, weight, *bias = call.operands
    if call.named["transposed"] or not x.shape[1] == len(weight) == call.named["groups"]:
        return unknown(call)
    axes, kernel = axes_of(x), axes_of(weight)
    keep_whole([*axes[2:], *kernel[1:]])
    channels = join([axes[1], kernel[0], *(axes_of(each)[0] for each in bias)])
    return [[axes[0], channels, *[None] * (x.dim() - 2)]]


_TABLE: dict[Callable[[Call], list[Axes]], str] = {
    pointwise: """
        _to_copy alias detach lift_fresh clone copy expand masked_fill fill zero tril triu
        empty_like zeros_like ones_like full_like rand_like randn_like floor_divide
        log_sigmoid_forward hardswish
    """,
    fresh: "new_empty new_zeros new_ones new_full _local_scalar_dense",
    permute: "permute",
    transpose: "t transpose",
    view: "view _unsafe_view squeeze unsqueeze",
    repeat: "repeat",
    slice_: "slice",
    split: "split split_with_sizes unsafe_split",
    cat: "cat",
    stack: "stack",
    summed: "sum mean var std linalg_vector_norm amax amin any all",
    padded: "constant_pad_nd",
    layer_norm: "native_layer_norm",
    product: "mm addmm bmm baddbmm",
    embedding: "embedding",
    index: "index",
    convolution: "convolution",
}
RULES = {name: rule for rule, names in _TABLE.items() for name in names.split()}
