"""Calls that need no rule, since every rank has their operands whole."""

from collections.abc import Sequence
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.core.moves import as_copy, is_partial
from anyshard._sharded.core.spec import scalar_on
from anyshard._sharded.core.step import (
    Kind,
    Operand,
    Step,
    check_writable,
    composite,
    operands_within,
)
from anyshard._sharded.core.tensor import call_again
from anyshard._sharded.rules.engine.writes import through_out
from anyshard._torch import dispatching
from anyshard._torch.dispatching import Function, is_in_place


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
    has_partial = any([x.spec.partial for x in operands])  # noqa: C419  # each `spec` checks its mesh
    targets = [kwargs.get("out"), *args[: is_in_place(func, kwargs)]]
    targets += dispatching.written_arguments(func, args, kwargs)
    written = operands_within(targets)
    for x in written:
        check_writable(x)
    if has_partial:
        return composite(through_out if kwargs.get("out") is not None else _on_totals)
    scalar, indices = scalar_on(operands[0].mesh), tuple(dict.fromkeys(x.index for x in written))
    return Step(Kind.WHOLE, scalar, written=indices, fits_any_lengths=True)


def _on_totals(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Reduces each Partial first. A total is marked as a copy, in case `func` gives a view of it."""
    totals = [
        as_copy(x, x._spec.reduced(), "a view of a Partial") if is_partial(x) else x
        for x in _C.tensors_in((args, kwargs))
    ]
    return call_again(func, *_C.substituted((args, kwargs), totals))
