"""From a checkpoint's matrices to a model's packed weights, through `transformers`' conversions.

A matrix poses as a float tensor while `transformers` renames, stacks and joins it. What it has become
then tells where its rows go, and each rank reads its own.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard._sharded.core.spec import Spec, moved_dims, spec_of
from anyshard._sharded.core.tensor import label
from anyshard._sharded.rules.math.packed import specs_of_parts
from anyshard._torch.dispatching import name_of
from anyshard.models._files.stored import KEEP_VALUES, Stored, overlaps
from anyshard.models._quantized.packing import Box, Matrix, Packing, in_input_order, unpacked

_SLAB = 2**22  # weights that are converted at a time

# Where a matrix starts in its weight, which has one dimension more if it is a stack of matrices.
_Tile = tuple[tuple[int, ...], Matrix]


@dataclasses.dataclass(frozen=True)
class AsFloats:
    """The source of a `Stored` tensor that stands for a matrix."""

    matrix: Matrix
    dtype = torch.float32

    def mapped(self) -> Tensor:
        """Only a conversion that would part its groups reads it so."""
        matrix = self.matrix
        values = unpacked(matrix.read(tuple(slice(0, n) for n in matrix.shape)), matrix.packing)
        return in_input_order(values, matrix.order)

    def stored(self) -> Stored:
        return Stored.of(torch.empty(self.matrix.shape, dtype=self.dtype, device="meta"), self)


@dataclasses.dataclass
class PackedWeight:
    """A weight of the model that is to be packed. The planner reads it too."""

    shape: tuple[int, ...]  # (..., outputs, inputs)
    packing: Packing
    is_transposed: bool  # whether the model has it as (..., inputs, outputs)
    dtype: torch.dtype
    tiles: list[_Tile] = dataclasses.field(default_factory=list)
    parameters: dict[str, nn.Parameter | None] = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(self.shape, self.shape[-1])

    def unit(self, dim: int) -> int:
        """How many neighbours stay on one rank, along a dimension of the model's weight."""
        is_inputs = dim == len(self.shape) - 1 - self.is_transposed
        return self.packing.unit(self.shape[-1]) if is_inputs else 1

    def bytes_in(self, local_shape: tuple[int, ...]) -> int:
        return self.packing.nbytes(turned(local_shape, self.is_transposed), self.shape[-1])


def turned(values: tuple[Any, ...], is_transposed: bool) -> tuple[Any, ...]:
    return (*values[:-2], values[-1], values[-2]) if is_transposed else tuple(values)


def _turns_last_two(func: Any, args: Any, kwargs: Any) -> bool:
    if name_of(func) not in ("transpose", "t", "mT", "T", "permute", "swapaxes"):
        return False
    probe = torch.empty(list(range(2, 2 + args[0].dim())), device="meta")
    return func(probe, *args[1:], **kwargs).shape == turned(probe.shape, True)  # type: ignore[no-any-return]


def _tiles_of(x: Any) -> tuple[list[_Tile], bool] | None:
    """The matrices that a tensor is made of, and whether it is their transpose. None if it is made
    in any other way than by joining their rows and stacking them."""
    if not isinstance(x, Stored):
        return None
    if x.source is not None:
        is_matrix = isinstance(x.source, AsFloats)
        return ([((0,) * x.dim(), x.source.matrix)], False) if is_matrix else None
    func, args, kwargs, _ = x.call
    if (keeps := name_of(func) in KEEP_VALUES) or _turns_last_two(func, args, kwargs):
        found = _tiles_of(args[0])
        return found and (found[0], found[1] == keeps)
    if func not in (torch.cat, torch.stack):
        return None
    inner = [each for each in map(_tiles_of, args[0]) if each]
    if len(inner) < len(args[0]) or len({is_transposed for _, is_transposed in inner}) > 1:
        return None
    is_transposed, is_stack = inner[0][1], func is torch.stack
    given = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % x.dim()
    dim = turned(tuple(range(x.dim())), is_transposed)[given]
    if dim == x.dim() - 1 or (is_stack and (dim, x.dim()) != (0, 3)):
        return None
    tiles, at = [], 0
    for part, (own, _) in zip(args[0], inner, strict=True):
        for starts, matrix in own:
            starts = (0,) * is_stack + starts
            tiles.append((tuple(n + at * (d == dim) for d, n in enumerate(starts)), matrix))
        at += 1 if is_stack else part.shape[given]
    return tiles, is_transposed


def _order_of(shape: tuple[int, ...], tiles: list[_Tile]) -> Tensor | None:
    """Raises ValueError if matrices that are joined differ in their orders."""
    if all(matrix.order is None for _, matrix in tiles):
        return None
    plain = torch.arange(shape[-1], device="cpu")
    order = torch.full((*shape[:-2], shape[-1]), -1, device="cpu")
    for starts, matrix in tiles:
        lengths = (1,) * (len(shape) - len(matrix.shape)) + matrix.shape
        place = order[tuple(slice(a, a + n) for a, n in zip(starts[:-2], lengths, strict=False))]
        own = plain if matrix.order is None else matrix.order
        if not (place.eq(own) | place.lt(0)).all():
            raise ValueError(
                f"the model joins {matrix.name} with a weight of another activation order"
            )
        place.copy_(own)
    return order


def packed_weight(stored: Stored) -> PackedWeight | None:
    if (found := _tiles_of(stored)) is None or len({x.packing for _, x in found[0]}) > 1:
        return None
    tiles, is_transposed = found
    shape = turned(tuple(stored.shape), is_transposed)
    return PackedWeight(shape, tiles[0][1].packing, is_transposed, stored.dtype, tiles)


def _in_steps(pairs: list[tuple[slice, slice]], step: int) -> Iterator[tuple[slice, slice]]:
    for in_piece, in_matrix in pairs:
        shift = in_matrix.start - in_piece.start
        for start in range(in_piece.start, in_piece.stop, step):
            stop = min(start + step, in_piece.stop)
            yield slice(start, stop), slice(start + shift, stop + shift)


def _boxes(weight: PackedWeight, held: list[Any]) -> Iterator[tuple[Box, Matrix, Box]]:
    """What a rank reads at a time: its place in the piece, its matrix, and its place there."""
    for starts, matrix in weight.tiles:
        lengths = (1,) * (len(starts) - len(matrix.shape)) + matrix.shape
        *outer, columns = map(list, map(overlaps, held, starts, lengths))
        steps = [1] * (len(outer) - 1) + [max(_SLAB // lengths[-1], 1)]
        slabs = [list(_in_steps(pairs, step)) for pairs, step in zip(outer, steps, strict=True)]
        for box in itertools.product(*slabs, columns):
            in_piece, in_matrix = zip(*box, strict=True)
            yield in_piece, matrix, in_matrix[-len(matrix.shape) :]


def read_parts(weight: PackedWeight, spec: Spec | None) -> dict[str, Tensor | None]:
    """This rank's parts, on the CPU. With the `spec` of the model's weight, they are labelled."""
    shape, packing, specs = weight.shape, weight.packing, None
    held = [[(0, n)] for n in shape]
    if spec:
        parts = moved_dims(spec.parts, turned(tuple(range(len(shape))), weight.is_transposed))
        specs = specs_of_parts(spec_of(spec.mesh, shape, parts), packing.code, packing.group)
        held = [
            specs[0].stretches(d) if specs[0].cutting(d) else held[d] for d in range(len(shape))
        ]
    *rows, width = (sum(n for _, n in each) for each in held)
    is_one_group = packing.group >= shape[-1]
    groups = packing.groups_held(width, shape[-1])
    codes = torch.empty(*rows, width // packing.per_byte, dtype=torch.uint8, device="cpu")
    scales = torch.empty(*rows, groups, dtype=packing.scale_dtype, device="cpu")
    zeros = torch.empty_like(scales, dtype=torch.int8) if packing.has_zeros else None
    if is_one_group and not width:  # a rank without columns has the rows' scales too
        held[-1] = [(0, min(packing.unit(shape[-1]), shape[-1]))]
    for (*place, columns), matrix, box in _boxes(weight, held):
        found = matrix.read(box)
        if not found.scales.isfinite().all():
            raise ValueError(f"{matrix.name} has a scale that is not finite")
        own = *place, slice(0, 1) if is_one_group else packing.groups_in(columns)
        scales[own] = found.scales
        if zeros is not None:
            zeros[own] = found.zeros  # type: ignore[assignment]
        if width:
            span = slice(columns.start // packing.per_byte, columns.stop // packing.per_byte)
            codes[(*place, span)] = found.codes
    pieces = {"codes": codes, "scales": scales.view(packing.bits_dtype), "zeros": zeros}
    if specs:
        for name, x in pieces.items():
            if x is not None:
                pieces[name] = label(x.to(specs[0].mesh.device), specs[1 if name == "codes" else 2])
    return pieces | {"order": _order_of(shape, weight.tiles)}
