"""Any operation runs on operands that are whole on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._private import as_pieces
from anyshard._sharded import moving
from anyshard._sharded.registry import Function, name_of, no_rule
from anyshard._sharded.spec import replicated_like
from anyshard._sharded.tensor import ShardedTensor, alias, label, mesh_among, spec_in

_WRITING_OPERATORS = {
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
} | {"__setitem__"}


def writes(func: Function) -> bool:
    name = name_of(func)
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def check_writable(x: Any) -> None:
    if type(x) is ShardedTensor and x._spec.copied:
        raise RuntimeError(
            f"this tensor comes from {x._spec.copied}, so a write to it would not reach its base. "
            "Assign to the base, as in base[index] = value, or write to a clone."
        )


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


def run_whole(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[ShardedTensor]
) -> Any:
    """Reduces partial operands, and never gathers a sharded one for lack of a rule."""
    if not operands or any(x._spec.cutting(*range(len(x._spec.shape))) for x in operands):
        no_rule(func)
    mesh = mesh_among(operands)
    for x in operands:
        spec_in(x, mesh)
    written = [kwargs.get("out"), args[:1] if kwargs.get("inplace") or writes(func) else None]
    with as_pieces():
        targets: list[Any] = []
        map_tensors(written, targets.append)
        for target in targets:
            check_writable(target)
            if type(target) is ShardedTensor and target._spec.partial:
                no_rule(func, "in place on a Partial")

        # A result may be a view of an operand, and then is as much a copy as that one.
        copies: dict[int, str] = {}
        inputs: list[Tensor] = []

        def whole(x: Any) -> Any:
            copied = ""
            if type(x) is ShardedTensor:
                copied = x._spec.copied
                if x._spec.partial:
                    x, copied = moving.move(x, x._spec, x._spec.reduced()), "a view of a Partial"
            if copied:
                copies[x.untyped_storage().data_ptr()] = copied
            inputs.append(x)
            return x

        def labelled(y: Tensor) -> Tensor:
            if any(y is x for x in inputs):
                if type(y) is ShardedTensor:
                    y._spec = y._spec.viewed(y.shape, mesh.whole, y.stride())
                if type(y) is ShardedTensor or any(y is target for target in targets):
                    return y
                y = alias(y)
            spec = replicated_like(mesh, y)
            if copies and (copied := copies.get(y.untyped_storage().data_ptr())):
                spec = spec.viewed(spec.shape, spec.parts, spec.global_strides(), copied)
            return label(y, spec)

        result = func(*map_tensors(args, whole), **map_tensors(kwargs, whole))
        return map_tensors(result, labelled)


def through_out(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    out = kwargs["out"]
    result = func(*args, **{name: value for name, value in kwargs.items() if name != "out"})
    pairs = [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
    for target, value in pairs:
        if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"{name_of(func)} gives {tuple(value.shape)}, {value.dtype}, "
                f"but out is {tuple(target.shape)}, {target.dtype}"
            )
        target.copy_(value)
    return out
