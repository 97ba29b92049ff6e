"""How a tensor lies on a mesh. The arithmetic of runs is native, in csrc/layout."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from anyshard import _C
from anyshard._errors import ViewError
from anyshard._layouts.placements import (
    Partial,
    Placement,
    Replicate,
    Shard,
    check_one_share_each,
    integer,
    integers,
    read_placement,
)
from anyshard._torch.distributed import strided_shard_class


class Cut(NamedTuple):
    """A `Shard` with its runs worked out for a tensor's shape."""

    dim: int
    runs: _C.Runs


# What one mesh dimension does: a cut, the op of a `Partial`, or None to replicate.
Part = Cut | str | None


class Layout:
    """A tensor's shape, a mesh's shape, and one placement for each mesh dimension.

    It is a pure value and needs no process group. A rank is a row-major position in the mesh, and
    keeps its elements in ascending global order.
    """

    __module__ = "anyshard"
    __slots__ = ("_cuts", "_hash", "_parts", "mesh_shape", "shape")

    shape: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    _parts: tuple[Part, ...]
    _cuts: list[Cut | None]
    _hash: int

    def __new__(
        cls, shape: Iterable[int], mesh_shape: Iterable[int], placements: Iterable[object]
    ) -> Self:
        shape, mesh_shape = integers(shape, "shape", 0), integers(mesh_shape, "mesh_shape", 1)
        integer(math.prod(max(n, 1) for n in shape), "the number of elements")
        if not mesh_shape:
            raise ValueError("mesh_shape needs at least one dimension, as in (4,)")
        if len(mesh_shape) > _C.MOST_MESH_DIMS:
            raise ValueError(
                f"the mesh has {len(mesh_shape)} dimensions, and the limit is {_C.MOST_MESH_DIMS}"
            )
        if (size := math.prod(mesh_shape)) > _C.MOST_RANKS:
            raise ValueError(f"the mesh has {size} ranks, and the limit is {_C.MOST_RANKS}")
        if not isinstance(placements, Iterable) or isinstance(placements, str):
            raise TypeError(f"placements must be a sequence, as in [{placements!r}]")
        placements = list(placements)
        if len(placements) != len(mesh_shape):
            raise ValueError(
                f"a mesh of shape {mesh_shape} needs {len(mesh_shape)} placements, one for each of "
                f"its dimensions, but got {len(placements)}"
            )
        parts: list[Part] = []
        for placement, ranks in zip(placements, mesh_shape, strict=True):
            parts.append(_resolve(placement, shape, ranks, parts))
        layout = cls._of(shape, mesh_shape, tuple(parts))
        if len(mesh_shape) > 1:
            layout.local_shape(0)  # refuses cuts that have too many runs between them
        return layout

    @classmethod
    def _of(
        cls, shape: tuple[int, ...], mesh_shape: tuple[int, ...], parts: tuple[Part, ...]
    ) -> Self:
        layout, set_once = object.__new__(cls), object.__setattr__
        set_once(layout, "shape", shape)
        set_once(layout, "mesh_shape", mesh_shape)
        set_once(layout, "_parts", parts)
        set_once(layout, "_cuts", [part if type(part) is Cut else None for part in parts])
        set_once(layout, "_hash", hash((shape, mesh_shape, parts)))
        return layout

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The placements in canonical form: `Shard(dim)` wherever that gives an equal layout."""
        placements: list[Placement] = []
        for mesh_dim, part in enumerate(self._parts):
            if not isinstance(part, Cut):
                placements.append(Replicate() if part is None else Partial(part))
            elif part == _resolve(
                Shard(part.dim), self.shape, self.mesh_shape[mesh_dim], self._parts[:mesh_dim]
            ):
                placements.append(Shard(part.dim))
            else:
                placements.append(Shard(part.dim, tuple(part.runs.sizes()), part.runs.repeat))
        return tuple(placements)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(_C.local_shape(self.shape, self._cuts, self._coordinates(rank)))

    def take(self, full: Tensor, rank: int) -> Tensor:
        """A copy of that rank's piece of a whole tensor. Of a partial sum, the first holds all."""
        _C.check_plain(full, "full")
        if full.shape != self.shape:
            raise ValueError(f"the layout has shape {self.shape}, but full has {tuple(full.shape)}")
        coordinates, piece = self._coordinates(rank), full
        for dim in {cut.dim for cut in self._cuts if cut}:
            piece = self._held(piece, dim, coordinates)
        if any(part == "sum" and at > 0 for part, at in zip(self._parts, coordinates, strict=True)):
            return torch.where(piece.new_zeros((), dtype=torch.bool), piece, piece.new_zeros(()))
        if piece.untyped_storage() is full.untyped_storage():
            return piece.clone(memory_format=torch.contiguous_format)
        return piece.contiguous()

    def _held(self, x: Tensor, dim: int, coordinates: Sequence[int]) -> Tensor:
        """What a rank holds of `x` along `dim`. It lists the indices of one period at most."""
        if x.shape[dim] == 0:
            return x
        period = math.lcm(*(cut.runs.period for cut in self._cuts if cut and cut.dim == dim))
        x = x.unflatten(dim, (x.shape[dim] // period, period))
        start, length = _C.held_hull(period, self._cuts, coordinates, dim)
        one_period = [period if d == dim else n for d, n in enumerate(self.shape)]
        if length == _C.local_shape(one_period, self._cuts, coordinates)[dim]:
            return x.narrow(dim + 1, start, length).flatten(dim, dim + 1)
        held = _C.held_indices(period, self._cuts, coordinates, dim).to(x.device)
        return x.index_select(dim + 1, held).flatten(dim, dim + 1)

    def view(self, *shape: int | Sequence[int]) -> "Layout":
        """The layout of `Tensor.view(*shape)`. Raises `ViewError` where data would have to move."""
        requested = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        new_shape = tuple(_C.view_shape(self.shape, requested))
        parts = list(self._parts)
        for mesh_dim, cut in enumerate(self._cuts):
            if cut and new_shape:
                viewed = _C.view_cut(self.shape, cut, new_shape)
                if isinstance(viewed, _C.Obstacle):
                    self._refuse(new_shape, mesh_dim, cut, viewed)
                parts[mesh_dim] = Cut(*viewed)
            elif cut and self.mesh_shape[mesh_dim] == 1:
                parts[mesh_dim] = None
            elif cut:
                raise ViewError(
                    f"cannot view shape {self.shape} as (): along mesh dimension {mesh_dim} one "
                    "rank holds the element, and a scalar has no dimension to shard. Use "
                    "squeeze() or indexing, which give a Partial."
                )
        return Layout._of(new_shape, self.mesh_shape, tuple(parts))

    def _refuse(
        self, new_shape: tuple[int, ...], mesh_dim: int, cut: Cut, obstacle: _C.Obstacle
    ) -> NoReturn:
        ranks, within = self.mesh_shape[mesh_dim], obstacle.ranks_within
        ways = [f"shard it as Shard({cut.dim}, unit={obstacle.unit})"] if obstacle.unit else []
        if within:
            ways.append(f"use a mesh of more dimensions, ({ranks // within}, {within}) for {ranks}")
        ways.append("call reshape, which moves data")
        error = ViewError(
            f"cannot view shape {self.shape} as {new_shape} without moving data. Mesh dimension "
            f"{mesh_dim} cuts dim {cut.dim}, and the boundary at {obstacle.boundary} is inside a "
            f"row or head of {obstacle.stride}: one index of new dim {obstacle.new_dim}. Instead, "
            f"{', or '.join(ways)}."
        )
        error._boundary = (cut.dim, obstacle.boundary)
        raise error

    def _coordinates(self, rank: int) -> list[int]:
        if not 0 <= integer(rank, "rank") < math.prod(self.mesh_shape):
            raise IndexError(f"rank {rank} is not in a mesh of shape {self.mesh_shape}")
        coordinates = []
        for ranks in reversed(self.mesh_shape):
            rank, coordinate = divmod(int(rank), ranks)
            coordinates.append(coordinate)
        return coordinates[::-1]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        mine, theirs = ((x._hash, x.shape, x.mesh_shape, x._parts) for x in (self, other))
        return mine == theirs

    def __hash__(self) -> int:
        return self._hash

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Layout is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.shape, self.mesh_shape, self.placements)

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.mesh_shape}, {list(self.placements)})"


def _resolve(placement: object, shape: tuple[int, ...], ranks: int, parts: Sequence[Part]) -> Part:
    ours, split_factor = read_placement(placement)
    if not isinstance(ours, Shard):
        return ours.op if isinstance(ours, Partial) else None
    if not -len(shape) <= ours.dim < len(shape):
        raise _DimError(f"{placement} needs a dim {ours.dim}, but the shape is {shape}")
    dim = ours.dim % len(shape)
    earlier = [part.runs for part in parts if isinstance(part, Cut) and part.dim == dim]
    try:
        if ours.shares is not None:
            check_one_share_each(ours.shares, ranks)
            runs = _C.deal_shares(shape[dim], ours.shares, ours.repeat, ours.unit or 0, earlier)
            return Cut(dim, runs)
        if ours.sizes is None:
            return Cut(
                dim, _C.deal(shape[dim], ranks, ours.repeat, ours.unit or 0, split_factor, earlier)
            )
        if not ours.sizes or len(ours.sizes) % ranks:
            raise ValueError(f"its {len(ours.sizes)} sizes are not a multiple of the {ranks} ranks")
        unit = ours.unit or 1
        if (covered := sum(ours.sizes) * unit * ours.repeat) != shape[dim]:
            raise ValueError(f"its sizes cover {covered} indices, but the length is {shape[dim]}")
        _C.check_whole_blocks(unit, earlier)
        return Cut(dim, _C.Runs([size * unit for size in ours.sizes], ours.repeat, ranks))
    except ValueError as error:
        raise ValueError(f"{placement} does not fit dim {dim} of shape {shape}: {error}") from None


def dtensor_placement(layout: Layout, m: int) -> Any:
    """The placement along the mesh dimension `m`, as DTensor writes it."""
    from torch.distributed.tensor import placement_types as theirs

    part, ranks = layout._parts[m], layout.mesh_shape[m]
    if not isinstance(part, Cut):
        return theirs.Replicate() if part is None else theirs.Partial(part)
    rounds = part.runs.repeat * len(part.runs.sizes()) // ranks
    for factor in dict.fromkeys([1, rounds, *range(2, min(rounds, 64) + 2)]):
        strided = strided_shard_class()(part.dim, split_factor=factor)
        placement = theirs.Shard(part.dim) if factor == 1 else strided
        if _resolve(placement, layout.shape, ranks, layout._parts[:m]) == part:
            return placement
    wanted = [
        f"Shard({p.dim})" if isinstance(p, Cut) else repr(q)
        for p, q in zip(layout._parts, layout.placements, strict=True)
    ]
    raise ValueError(
        f"DTensor cannot express {layout.placements[m]}. "
        f"First call redistribute([{', '.join(wanted)}])."
    )


class _DimError(IndexError, ValueError):
    """An `IndexError`, as torch raises for a dim, and a `ValueError`, as other bad placements are."""
