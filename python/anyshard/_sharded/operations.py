"""What surrounds each operation that a user calls: its operands are brought up to date and checked,
and its results get an origin. csrc/bindings/origins.cpp says what an origin is for.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded import copies, replicas, writes
from anyshard._sharded.caches import cached
from anyshard._sharded.registry import NAMES, Function, name_of
from anyshard._sharded.tensor import ShardedTensor, tensors_in

Body = Callable[[Function, Any, dict[str, Any]], Any]

# Their result has their first operand's origin, so that one rank may read a clone, or move it.
_KEEP_VALUES = {"clone", "contiguous", "to", "cpu", "cuda", "type_as", "full_tensor", "moved"}
_OVERWRITE = {"copy_", "fill_", "zero_", "__setitem__"}


@cached
def _traits(func: Function, inplace: bool) -> tuple[int, _C.Effect]:
    name, effect = name_of(func), _C.Effect.COMPUTES
    if name in _KEEP_VALUES:
        effect = _C.Effect.KEEPS_VALUES
    elif inplace or writes.is_in_place(name):
        effect = _C.Effect.OVERWRITES if name in _OVERWRITE else _C.Effect.UPDATES
    return zlib.crc32(name.encode()), effect


def operate(body: Body, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives `body(func, args, kwargs)`."""
    return _C.operate(body, func, tuple(args), kwargs, *_traits(func, bool(kwargs.get("inplace"))))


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
    return name not in {*only_passing, *_OVERWRITE, "__getitem__", "full_tensor"}


def _prepare(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    given = [value for key, value in kwargs.items() if key != "out"]
    operands: list[Tensor] = tensors_in((*args, *given))
    copies.refresh(*operands)
    if _C.checks_every_call():
        name = name_of(func)
        if name not in ("to", "type_as"):  # of another tensor, these take only its type
            replicas.compare(name, operands, skip_first=not _computes_with_first(name))


_C.start_operations(ShardedTensor, torch.nn.Parameter, _prepare)
