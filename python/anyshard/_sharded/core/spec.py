"""The global facts about a sharded tensor. Every decision rests on these alone."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from anyshard import _C
from anyshard._errors import OutOfRangeError
from anyshard._layouts.layout import Cut, Layout, Part
from anyshard._layouts.segments import Segments
from anyshard._sharded.core.caches import cached
from anyshard._sharded.core.mesh import Mesh

Ints = tuple[int, ...]
Parts = tuple[Part, ...]

Dims = int | Sequence[int] | None
HALVES = torch.float16, torch.bfloat16


class Spec:
    """Made by `spec_of`, which gives equal specs one identity for as long as it remembers them.

    `strides` are the global ones, or None where contiguous: a piece can happen to be contiguous on
    one rank and not on another. `copied` says why this is not the view that it looks like.

    A step through a sharded dimension leaves a `seam`: that dimension's stride times its length
    before the step. Each rank's rows then end in a gap of their own, so a view cannot join a
    dimension whose stride is below the seam with one whose stride is not, even where torch could.
    """

    __slots__ = (
        "_layout", "copied", "form", "is_cut", "mesh", "partial", "parts", "replicated", "seams",
        "shape", "spanned", "strides",
    )  # fmt: skip

    def __init__(
        self, mesh: Mesh, shape: Ints, parts: Parts, strides: Ints | None, copied: str, seams: Ints
    ) -> None:
        self.mesh, self.shape, self.parts = mesh, shape, parts
        self.strides, self.copied, self.seams = strides, copied, seams
        # One object for all specs that differ only in their lengths, runs and strides.
        kinds = [part.dim if type(part) is Cut else part for part in parts]
        self.form = form = _form(mesh, len(shape), strides is None, copied, *kinds)
        self.replicated, self.partial, self.is_cut, self.spanned = form
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = Layout._of(self.shape, self.mesh.shape, self.parts)
        return self._layout

    def local_shape(self, shape: Sequence[int] | None = None) -> list[int]:
        """The shape of this rank's piece, or of its part of `whole[:shape[0], :shape[1], ...]`."""
        return _C.local_shape(shape or self.shape, self.layout._cuts, self.mesh.coordinates)

    def stretches(self, dim: int) -> list[tuple[int, int]]:
        return _C.held_stretches(self.shape, self.layout._cuts, self.mesh.coordinates, dim)

    def hull(self, dim: int) -> tuple[int, int]:
        """The first index that this rank holds along `dim`, and the length up to its last."""
        return _C.held_hull(self.shape[dim], self.layout._cuts, self.mesh.coordinates, dim)

    def indices(self, dim: int, device: torch.device) -> torch.Tensor:
        """The global indices that this rank holds along `dim`."""
        held = _C.held_indices(self.shape[dim], self.layout._cuts, self.mesh.coordinates, dim)
        return held.to(device, non_blocking=True)

    def place_of(self, position: int) -> Ints:
        """A key that two positions in the mesh share if they hold the same piece."""
        coordinates = self.layout._coordinates(position)
        return tuple(at for at, part in zip(coordinates, self.parts, strict=True) if part)

    def cutting(self, *dims: int) -> list[int]:
        """The mesh dimensions that cut any of `dims`."""
        return [m for m, part in enumerate(self.parts) if type(part) is Cut and part.dim in dims]

    def cuts_along(self, dim: int) -> dict[int, _C.Runs]:
        """The runs of each mesh dimension that cuts `dim`."""
        return {m: p.runs for m, p in enumerate(self.parts) if type(p) is Cut and p.dim == dim}

    def segments(self, dim: int) -> Segments:
        return Segments(self.shape[dim], self.cuts_along(dim), self.mesh.coordinates)

    def recut(self, dim: int, length: int, cuts: dict[int, _C.Runs]) -> "Spec":
        """The spec of a new tensor with another length and other runs along `dim`."""
        parts = tuple(Cut(dim, cuts[m]) if m in cuts else p for m, p in enumerate(self.parts))
        return spec_of(self.mesh, (*self.shape[:dim], length, *self.shape[dim + 1 :]), parts)

    def without_cuts(self, *dims: int) -> "Spec":
        gone = self.cutting(*dims)
        return self.with_parts([None if m in gone else p for m, p in enumerate(self.parts)])

    def only(self, dim: int) -> "Spec":
        """The spec of a vector that is cut as `dim` is."""
        cuts = self.cuts_along(dim)
        parts = tuple(Cut(0, cuts[m]) if m in cuts else None for m in range(len(self.parts)))
        return spec_of(self.mesh, self.shape[dim : dim + 1], parts)

    def global_strides(self) -> Ints:
        return contiguous_strides(self.shape) if self.strides is None else self.strides

    def with_parts(self, parts: Sequence[Part]) -> "Spec":
        return spec_of(self.mesh, self.shape, tuple(parts))

    def dense(self, shape: Ints | None = None) -> "Spec":
        """The spec of a new, contiguous tensor that is cut as this one is."""
        return spec_of(self.mesh, self.shape if shape is None else shape, self.parts)

    def reduced(self) -> "Spec":
        return self.with_parts([None if isinstance(part, str) else part for part in self.parts])

    def of_gradient(self) -> "Spec":
        """The spec of the gradient: replicated for a partial sum, a partial sum for other ops."""
        swap = {"sum": None, "avg": "sum", "max": "sum", "min": "sum"}
        return self.with_parts([swap[p] if isinstance(p, str) else p for p in self.parts])

    def viewed(
        self, shape: Sequence[int], parts: Sequence[Part], strides: Sequence[int], copied: str = "",
        seams: Ints = (),
    ) -> "Spec":  # fmt: skip
        """The spec of a view of this tensor."""
        usual = zip(shape, strides, contiguous_strides(shape), strict=True)
        contiguous = 0 in shape or all(n == 1 or stride == dense for n, stride, dense in usual)
        kept, seams = (None, ()) if contiguous else (tuple(strides), self.seams + seams)
        return _interned(self.mesh, tuple(shape), tuple(parts), kept, self.copied or copied, seams)

    def of_whole(self, x: torch.Tensor) -> "Spec":
        """The spec of `x`, a replicated tensor that was computed from this replicated one."""
        if x.layout != torch.strided:
            return self.dense(tuple(x.shape))
        return self.viewed(x.shape, self.parts, x.stride())

    def probe(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A meta tensor with the global shape and strides, to ask torch about views."""
        return torch.empty_strided(self.shape, self.global_strides(), dtype=dtype, device="meta")


_interned = cached(Spec)


@cached
def _form(
    mesh: Mesh, ndim: int, is_contiguous: bool, copied: str, *kinds: int | str | None
) -> tuple[bool, bool, bool, int]:
    """Whether it is replicated, partial and cut among several ranks, and a bit for each mesh
    dimension of several ranks along which it is cut or partial."""
    apart = [m for m, kind in enumerate(kinds) if kind is not None and mesh.shape[m] > 1]
    is_cut = any(type(kinds[m]) is int for m in apart)
    return kinds == mesh.whole, str in map(type, kinds), is_cut, sum(1 << m for m in apart)


def spec_of(mesh: Mesh, shape: Ints, parts: Parts) -> Spec:
    return _interned(mesh, shape, parts, None, "", ())


def spec_for(mesh: Mesh, shape: Sequence[int], placements: Any) -> Spec:
    layout = Layout(shape, mesh.shape, placements)
    return spec_of(mesh, layout.shape, layout._parts)


def scalar_on(mesh: Mesh) -> Spec:
    return spec_of(mesh, (), mesh.whole)


def spec_on(mesh: Mesh, own: Spec | None, kind: type, shape: Ints) -> Spec:
    """A plain tensor counts as replicated, and so does a replicated scalar of any mesh."""
    if own is None and hasattr(kind, "to_local"):
        raise TypeError("a DTensor met a ShardedTensor. Convert it with anyshard.from_dtensor.")
    if own is not None and own.mesh is mesh:
        return own
    if own is not None and (own.shape or not own.replicated):
        raise ValueError(
            f"the operands are on different meshes: {mesh.device_mesh} and {own.mesh.device_mesh}"
        )
    return spec_of(mesh, shape, mesh.whole)


def mesh_of_specs(specs: Iterable[Spec | None]) -> Any:
    """The mesh of a call, or None if no operand has one."""
    found = None
    for spec in filter(None, specs):
        if spec.shape or not spec.replicated:
            return spec.mesh
        found = found or spec.mesh
    return found


def contiguous_strides(shape: Sequence[int]) -> Ints:
    return tuple(math.prod(max(n, 1) for n in shape[d + 1 :]) for d in range(len(shape)))


def moved_dims(parts: Parts, new_dim: Sequence[int] | dict[int, int]) -> Parts:
    return tuple(Cut(new_dim[p.dim], p.runs) if type(p) is Cut else p for p in parts)


def unsqueezed(spec: Spec, dim: int) -> Spec:
    shape, strides = list(spec.shape), list(spec.global_strides())
    parts = moved_dims(spec.parts, [d + (d >= dim) for d in range(len(shape))])
    strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
    shape.insert(dim, 1)
    return spec.viewed(shape, parts, strides)


def squeezed(spec: Spec, gone: list[int]) -> tuple[Spec, Spec | None]:
    """The spec without the dimensions `gone`. If one of them is sharded, the result is a Partial
    with zeros on the ranks that lack it, and so a copy. This then also gives the input's spec."""
    kept = [d for d in range(len(spec.shape)) if d not in gone]
    owned = [m for m in spec.cutting(*gone) if spec.mesh.shape[m] > 1]
    # The zeros that stand for missing pieces would spoil a maximum, so reduce that first.
    source = spec.reduced() if owned and spec.of_gradient().partial else spec
    parts = list(source.parts)
    for m in spec.cutting(*gone):
        parts[m] = "sum" if m in owned else None
    result = spec.viewed(
        [spec.shape[d] for d in kept],
        moved_dims(tuple(parts), {old: new for new, old in enumerate(kept)}),
        [spec.global_strides()[d] for d in kept],
        "an index or a squeeze along a sharded dimension" if owned else "",
    )
    return result, source if owned else None


def wrap_dim(dim: int, ndim: int) -> int:
    """Makes a negative `dim` positive. As in torch, a scalar takes 0 and -1."""
    dim, size = operator.index(dim), max(ndim, 1)
    if not -size <= dim < size:
        raise OutOfRangeError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return dim % size


def dims_of(dim: Dims, ndim: int) -> Ints:
    if dim is None or (isinstance(dim, Sequence) and not dim):
        return tuple(range(ndim))
    dims = [wrap_dim(d, ndim) for d in (dim if isinstance(dim, Sequence) else [dim])]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"a dim appears more than once in {dim}")
    return tuple(dims) if ndim else ()


def ints_of(args: Sequence[Any]) -> Ints:
    """The sizes of a call such as `view(2, 3)` or `view((2, 3))`."""
    args = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    return tuple([n if type(n) in (int, torch.dtype) else operator.index(n) for n in args])
