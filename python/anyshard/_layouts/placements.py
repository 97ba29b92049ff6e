"""What one mesh dimension does with a tensor."""

import math
import numbers
import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

import torch.distributed as dist

from anyshard._torch.distributed import strided_shard_class

OPS = ("sum", "avg", "max", "min")


def integer(value: object, name: str, least: int | None = None) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be {least} or more, but is {number}")
    if abs(number) >= 2**63:
        raise ValueError(f"{name} is {number}, which does not fit in 64 bits")
    return number


def integers(values: object, name: str, least: int) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of ints, not {type(values).__name__}")
    return tuple(integer(value, f"each entry of {name}", least) for value in values)


def read_shares(shares: object) -> tuple[float, ...]:
    if not isinstance(shares, Iterable):
        raise TypeError(f"shares must be a sequence of numbers, not {type(shares).__name__}")
    given = tuple(shares.tolist() if hasattr(shares, "tolist") else shares)
    if not all(isinstance(share, numbers.Real) for share in given):
        raise TypeError(f"shares must be a sequence of numbers, not {shares!r}")
    if not (all(0 <= share < math.inf for share in given) and any(given)):
        raise ValueError(f"shares must be finite, 0 or more, and not all 0, but are {given}")
    return tuple(int(s) if isinstance(s, numbers.Integral) else float(s) for s in given)


def check_one_share_each(shares: tuple[float, ...], ranks: int) -> None:
    if len(shares) != ranks:
        raise ValueError(f"there are {len(shares)} shares for {ranks} ranks. Give one for each.")


@dataclass(frozen=True, repr=False)
class Shard:
    """Cuts `dim` into runs of the lengths in `sizes`, deals them to the ranks in turn, `repeat` times.

    Without `sizes` it cuts as DTensor does. `unit` keeps blocks of that many indices whole and deals
    them as evenly as it can, earlier ranks first; with `sizes`, those count blocks. `shares` has a
    weight for each rank, and deals in proportion to those.
    """

    __module__ = "anyshard"

    dim: int
    sizes: tuple[int, ...] | None = None
    repeat: int = 1
    _: KW_ONLY
    unit: int | None = None
    shares: tuple[float, ...] | None = None  # older pickles lack it, and so get this default

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", integer(self.dim, "dim"))
        object.__setattr__(self, "repeat", integer(self.repeat, "repeat", 1))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", integers(self.sizes, "sizes", 0))
        if self.unit is not None:
            object.__setattr__(self, "unit", integer(self.unit, "unit", 1))
        if self.shares is not None:
            if self.sizes is not None:
                raise ValueError("give sizes or shares, not both")
            object.__setattr__(self, "shares", read_shares(self.shares))

    def __repr__(self) -> str:
        parts = [str(self.dim)]
        parts += [] if self.sizes is None else [str(self.sizes)]
        parts += [] if self.repeat == 1 else [f"repeat={self.repeat}"]
        parts += [] if self.unit is None else [f"unit={self.unit}"]
        parts += [] if self.shares is None else [f"shares={self.shares}"]
        return f"Shard({', '.join(parts)})"


@dataclass(frozen=True)
class Replicate:
    """Every rank holds the same values."""

    __module__ = "anyshard"


@dataclass(frozen=True, repr=False)
class Partial:
    """Every rank holds a term, and the tensor is their reduction by `op`."""

    __module__ = "anyshard"

    op: str = "sum"

    def __post_init__(self) -> None:
        op: object = self.op
        if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
            op = getattr(op, "op", op).name.lower()  # type: ignore[union-attr]
        if op not in OPS:
            raise ValueError(f'op must be "sum", "avg", "max" or "min", not {op!r}')
        object.__setattr__(self, "op", op)

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


Placement = Shard | Replicate | Partial


def read_placement(placement: object) -> tuple[Placement, int]:
    """Our placement or one of PyTorch's, as ours, and the `split_factor` of a strided shard."""
    if isinstance(placement, Placement):
        return placement, 1
    from torch.distributed.tensor import placement_types as theirs  # takes a second

    if isinstance(placement, strided_shard_class()):
        return Shard(placement.dim), int(placement.split_factor)
    if isinstance(placement, theirs.Shard):
        return Shard(placement.dim), 1
    if isinstance(placement, theirs.Replicate):
        return Replicate(), 1
    if type(placement) is theirs.Partial:
        return Partial(placement.reduce_op), 1
    if isinstance(placement, theirs.Partial):
        raise ValueError(f"the pieces of {placement!r} are not plain terms. Reduce them first.")
    raise TypeError(f"a placement is a Shard, Replicate or Partial, not {placement!r}")
