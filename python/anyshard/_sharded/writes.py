"""Which operations write, and how what was derived from a tensor learns that it is out of date."""

from typing import Any

from torch import Tensor

from anyshard import _private
from anyshard._private import as_pieces
from anyshard._sharded.spec import Spec

_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
} | {"__setitem__"}


def is_in_place(name: str) -> bool:
    return name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))


def announce(x: Any) -> None:
    """Every rule calls this before it writes to `x`. It raises where the write would be lost."""
    if (spec := getattr(x, "_spec", None)) and spec.copied:
        raise RuntimeError(
            f"this tensor comes from {spec.copied}, so a write to it would not reach its base. "
            "Assign to the base, as in base[index] = value, or write to a clone."
        )
    with as_pieces():
        count(x)


def check_no_overlap(target: Spec) -> None:
    """Torch checks the piece, and so would raise only on the ranks that have one."""
    strides = zip(target.shape, target.strides or (), strict=False)
    if any(length > 1 and stride == 0 for length, stride in strides):
        raise RuntimeError("more than one element of the written-to tensor is one memory location")


def count(piece: Tensor) -> None:
    storage: Any = piece.untyped_storage()
    if hasattr(storage, "_anyshard_writes"):
        storage._anyshard_writes += 1


def state_of(piece: Tensor) -> tuple[int, int]:
    """It changes with each write to the piece's memory, and on all ranks alike.

    Torch's version is not enough: `.data` has a version of its own, and an inference tensor none.
    """
    writes = vars(piece.untyped_storage()).setdefault("_anyshard_writes", 0)
    return writes, 0 if piece.is_inference() else _private.version_of(piece)
