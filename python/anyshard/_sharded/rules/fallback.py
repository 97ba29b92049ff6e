"""Any operation runs on operands that are whole on every rank, and `out=` on any rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import is_in_place, name_of
from anyshard._sharded.rules.moves import as_copy, is_partial, reduced, whole_of
from anyshard._sharded.spec import scalar_on
from anyshard._sharded.step import (
    Function,
    Kind,
    Operand,
    Step,
    check_not_copied,
    check_writable,
    composite,
    operands_within,
)
from anyshard._sharded.tensor import ShardedTensor, sharded_in
from anyshard._torch import dispatching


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
    """No operand is sharded. A Partial is reduced first."""
    partial = any([x.spec.partial for x in operands])  # noqa: C419  # each `spec` checks its mesh
    in_place = kwargs.get("inplace") or is_in_place(name_of(func))
    targets = [kwargs.get("out"), *(args[:1] if in_place else ())]
    targets += dispatching.written_arguments(func, args, kwargs)
    written = operands_within(targets)
    for x in written:
        check_writable(x)
    if partial:
        return composite(through_out if kwargs.get("out") is not None else _on_totals)
    scalar, indices = scalar_on(operands[0].mesh), tuple(dict.fromkeys(x.index for x in written))
    return Step(Kind.WHOLE, scalar, written=indices, fits_any_lengths=True)


def _on_totals(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """They are copies, since the function may return a view of one."""
    totals = [
        as_copy(x, x._spec.reduced(), "a view of a Partial") if is_partial(x) else x
        for x in _C.tensors_in((args, kwargs))
    ]
    return call_again(func, *_C.substituted((args, kwargs), totals))


def on_total(func: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operation in place on a Partial. It runs on the total, which then becomes the first rank's
    term, beside zeros. So `x` stays a Partial, and its aliases stay right."""
    check_not_copied(x._spec)
    total = reduced(x)
    call_again(func, (total, *args), kwargs)
    return x.copy_(total)


def call_again(func: Function, args: Any, kwargs: Any) -> Any:
    """With other arguments. It skips `func` itself, whose Python would add its defaults again."""
    is_sharded = sharded_in((args, kwargs))
    return _C.dispatch(func, *args, **kwargs) if is_sharded else func(*args, **kwargs)


def through_out(func: Function, /, *args: Any, out: Any, **kwargs: Any) -> Any:
    if isinstance(out, Tensor) and not _C.tensors_in((args, kwargs)):  # it computes in out's dtype
        kwargs["out"] = torch.empty(0, dtype=out.dtype, device=out.device)
    result = call_again(func, args, kwargs)
    if out is None:
        return result
    for target, value in (
        [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True)
    ):
        if target.shape != value.shape and target.numel() == 0:  # torch resizes such an `out`
            is_sharded = type(target) is ShardedTensor
            target.data = (value if is_sharded else whole_of(value)).to(target.dtype, copy=True)
        if target.shape != value.shape or not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(
                f"{name_of(func)} gives {tuple(value.shape)}, {value.dtype}, "
                f"but out is {tuple(target.shape)}, {target.dtype}"
            )
        target.copy_(value)
    return out
