"""What `_C.operate` needs of Python, around each operation that a user calls.

The operands are brought up to date and checked, and the results get an origin.
csrc/bindings/origins.cpp says what an origin is for.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded import copies, replicas, writes
from anyshard._sharded.caches import cached
from anyshard._sharded.registry import NAMES, Function, name_of
from anyshard._sharded.tensor import ShardedTensor, tensors_in

# csrc/bindings/origins.cpp has the same list, as `Effect`.
_COMPUTES, _KEEPS_VALUES, _UPDATES, _OVERWRITES = range(4)

# Their result has their first operand's origin, so that one rank may read a clone, or move it.
_SAME_VALUES = {"clone", "contiguous", "to", "cpu", "cuda", "type_as", "full_tensor", "moved"}
_NEW_VALUES = {"copy_", "fill_", "zero_", "__setitem__"}


@cached
def _traits(func: Function, inplace: bool) -> tuple[int, int]:
    name, effect = name_of(func), _COMPUTES
    if name in _SAME_VALUES:
        effect = _KEEPS_VALUES
    elif inplace or writes.is_in_place(name):
        effect = _OVERWRITES if name in _NEW_VALUES else _UPDATES
    return effect, zlib.crc32(name.encode())


def call(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The body of an operation that is anyshard's own function."""
    return func(*args, **kwargs)


@cached
def _computes_with_first(name: str) -> bool:
    """If not, that operand may be a buffer that is not filled yet, and differ between ranks."""
    only_passing = {
        listed.rpartition(".")[2]
        for kind in ("casts", "views", "indexing")
        for listed in NAMES[kind]
    }
    return name not in {*only_passing, *_NEW_VALUES, "__getitem__", "full_tensor"}


def _prepare(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = [value for key, value in kwargs.items() if key != "out"]
    operands: list[Tensor] = tensors_in((*args, *given))
    copies.refresh(*operands)
    if _C.checks_every_call():
        name = name_of(func)
        if name not in ("to", "type_as"):  # of another tensor, these take only its type
            replicas.compare(name, operands, skip_first=not _computes_with_first(name))


_C.start_operations(ShardedTensor, torch.nn.Parameter, _traits, _prepare)
