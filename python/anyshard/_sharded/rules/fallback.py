"""Any operation runs on operands that are whole on every rank, and `out=` on any rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import is_in_place, name_of, no_rule, operation
from anyshard._sharded.spec import spec_of
from anyshard._sharded.step import Function, Kind, Operand, Step, at, check_writable, composite
from anyshard._sharded.tensor import ShardedTensor, sharded_in


def needs_no_rule(args: Sequence[Any], operands: list[Operand]) -> bool:
    first = args[0] if args and type(args[0]) is Operand else None
    if first and first.own_spec and not first.own_spec.replicated:
        return False

    def is_a_count(x: Operand) -> bool:  # as in `plain.view(mask.sum())`
        return first is not None and not x.shape and x.dtype == torch.int64

    return all(x.own_spec.replicated or is_a_count(x) for x in operands if x.own_spec)


def on_replicas(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Operand]
) -> Step:
    """Reduces partial operands, and never gathers a sharded one for lack of a rule."""
    mesh, specs = operands and operands[0].mesh, [x.own_spec for x in operands if x.own_spec]
    if not mesh or any(spec.cutting(*range(len(spec.shape))) for spec in specs):
        no_rule(func)
    partial = any([x.spec.partial for x in operands])  # noqa: C419  # each `spec` checks its mesh
    in_place = kwargs.get("inplace") or is_in_place(name_of(func))
    targets = [kwargs.get("out"), *(args[:1] if in_place else ())]
    targets = [x for each in targets for x in (each if isinstance(each, list | tuple) else [each])]
    written = [x for x in operands if any(x is target for target in targets)]
    for x in written:
        check_writable(x)
        if x.spec.partial:
            no_rule(func, "in place on a Partial")
    if partial:
        return composite(_on_totals)
    scalar, indices = spec_of(mesh, (), mesh.whole), tuple(x.index for x in written)
    return Step(Kind.WHOLE, scalar, written=indices, fits_any_lengths=True)


@operation
def _total(x: Operand) -> Step:
    """A copy, since the function that gets it may return a view of it."""
    whole = x.spec.reduced()
    total = whole.viewed(whole.shape, whole.parts, whole.global_strides(), "a view of a Partial")
    return Step(Kind.COPY, total, placed=[at(x, whole)])


def _on_totals(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = _C.tensors_in((args, kwargs))
    totals = [_total(x) if type(x) is ShardedTensor and x._spec.partial else x for x in given]
    return call_again(func, *_C.substituted((args, kwargs), totals))


def call_again(func: Function, args: Any, kwargs: Any) -> Any:
    """With other arguments. It skips `func` itself, whose Python would add its defaults again."""
    is_sharded = sharded_in((args, kwargs))
    return _C.dispatch(func, *args, **kwargs) if is_sharded else func(*args, **kwargs)


def through_out(func: Function, /, *args: Any, out: Any, **kwargs: Any) -> Any:
    result = call_again(func, args, kwargs)
    if out is None:
        return result
    for target, value in (
        [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
    ):
        if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"{name_of(func)} gives {tuple(value.shape)}, {value.dtype}, "
                f"but out is {tuple(target.shape)}, {target.dtype}"
            )
        target.copy_(value)
    return out
