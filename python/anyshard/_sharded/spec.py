"""The global facts about a sharded tensor. Every decision rests on these alone."""

import functools
import math
from collections.abc import Sequence

import torch

from anyshard import _C
from anyshard._layout import Cut, Layout, Part
from anyshard._sharded.mesh import Mesh

# Ragged workloads bring a new shape each step, so every cache is bounded.
cached = functools.lru_cache(maxsize=4096)

Ints = tuple[int, ...]
Parts = tuple[Part, ...]


class Spec:
    """Made by `spec_of`, which gives equal specs one identity for as long as it remembers them.

    `strides` are the global ones, or None where contiguous: a piece can happen to be contiguous on
    one rank and not on another. `copied` says why this is not the view that it looks like.
    """

    __slots__ = ("_layout", "copied", "mesh", "partial", "parts", "replicated", "shape", "strides")

    def __init__(
        self, mesh: Mesh, shape: Ints, parts: Parts, strides: Ints | None, copied: str
    ) -> None:
        self.mesh, self.shape, self.parts = mesh, shape, parts
        self.strides, self.copied = strides, copied
        self.replicated = parts == mesh.whole
        self.partial = str in map(type, parts)
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._layout = Layout._of(self.shape, self.mesh.shape, self.parts)
        return self._layout

    def local_shape(self, shape: Sequence[int] | None = None) -> list[int]:
        """Of this rank's piece, or of what it holds of the corner that has `shape`."""
        return _C.local_shape(shape or self.shape, self.layout._cuts, self.mesh.coordinates)

    def stretches(self, dim: int) -> list[tuple[int, int]]:
        return _C.held_stretches(self.shape, self.layout._cuts, self.mesh.coordinates, dim)

    def cutting(self, *dims: int) -> list[int]:
        """The mesh dimensions that cut any of `dims`."""
        return [m for m, part in enumerate(self.parts) if type(part) is Cut and part.dim in dims]

    def global_strides(self) -> Ints:
        return contiguous_strides(self.shape) if self.strides is None else self.strides

    def with_parts(self, parts: Sequence[Part]) -> "Spec":
        return spec_of(self.mesh, self.shape, tuple(parts))

    def reduced(self) -> "Spec":
        return self.with_parts([None if isinstance(part, str) else part for part in self.parts])

    def of_gradient(self) -> "Spec":
        """Each term of a sum has the whole gradient. Other reductions share it among their terms."""
        swap = {"sum": None, "avg": "sum", "max": "sum", "min": "sum"}
        return self.with_parts([swap[p] if isinstance(p, str) else p for p in self.parts])

    def viewed(
        self, shape: Sequence[int], parts: Sequence[Part], strides: Sequence[int], copied: str = ""
    ) -> "Spec":
        """The spec of a view of this tensor."""
        usual = zip(shape, strides, contiguous_strides(shape), strict=True)
        contiguous = 0 in shape or all(n == 1 or stride == dense for n, stride, dense in usual)
        kept = None if contiguous else tuple(strides)
        return spec_of(self.mesh, tuple(shape), tuple(parts), kept, self.copied or copied)


_interned = cached(Spec)


def spec_of(
    mesh: Mesh, shape: Ints, parts: Parts, strides: Ints | None = None, copied: str = ""
) -> Spec:
    return _interned(mesh, shape, parts, strides, copied)


def replicated_like(mesh: Mesh, tensor: torch.Tensor) -> Spec:
    strided = tensor.layout == torch.strided and not tensor.is_contiguous()
    return _interned(
        mesh, tuple(tensor.shape), mesh.whole, tensor.stride() if strided else None, ""
    )


def contiguous_strides(shape: Sequence[int]) -> Ints:
    return tuple(math.prod(max(n, 1) for n in shape[d + 1 :]) for d in range(len(shape)))


def moved_dims(parts: Parts, new_dim: Sequence[int] | dict[int, int]) -> Parts:
    return tuple(Cut(new_dim[p.dim], p.runs) if type(p) is Cut else p for p in parts)


def wrap_dim(dim: int, ndim: int) -> int:
    """As torch does, a scalar has a dim 0 here."""
    size = max(ndim, 1)
    if not -size <= dim < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {dim})"
        )
    return int(dim) % size
