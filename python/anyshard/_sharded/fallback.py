"""Any operation runs on operands that are whole on every rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard._private import as_pieces
from anyshard._sharded import copies, moving, writes
from anyshard._sharded.registry import Function, name_of, no_rule
from anyshard._sharded.spec import replicated_like
from anyshard._sharded.tensor import (
    ShardedTensor,
    alias,
    label,
    label_view,
    mesh_among,
    spec_in,
    tensors_in,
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
    in_place = kwargs.get("inplace") or writes.is_in_place(name_of(func))
    targets = tensors_in([kwargs.get("out"), args[:1] if in_place else None])
    with as_pieces():
        for target in targets:
            if type(target) is ShardedTensor:
                writes.announce(target)
                if target._spec.partial:
                    no_rule(func, "in place on a Partial")

        inputs: list[Tensor] = []

        def whole(x: Any) -> Any:
            if type(x) is ShardedTensor and x._spec.partial:
                total = x._spec.reduced()
                total = total.viewed(
                    total.shape, total.parts, total.global_strides(), "a view of a Partial"
                )
                x = copies.copy_of(x, lambda p: moving.move(p, p._spec, p._spec.reduced()), total)
            inputs.append(x)
            return x

        def labelled(y: Tensor) -> Tensor:
            if any(y is x for x in inputs):
                if type(y) is ShardedTensor:
                    y._spec = y._spec.viewed(y.shape, mesh.whole, y.stride())
                if type(y) is ShardedTensor or any(y is target for target in targets):
                    return y
                y = alias(y)
            for x in inputs if y.layout == torch.strided else ():
                # A view of a copy is as much a copy as that one.
                if (
                    type(x) is ShardedTensor
                    and x._copy
                    and x.untyped_storage() is y.untyped_storage()
                ):
                    return label_view(y, x._spec.viewed(y.shape, mesh.whole, y.stride()), x)
            return label(y, replicated_like(mesh, y))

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
