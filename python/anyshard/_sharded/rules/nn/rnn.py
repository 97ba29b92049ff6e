"""Recurrent layers. Only their batch can be sharded."""

from typing import Any

from anyshard._sharded.core.step import Function, Operand, Step, composite, operands_within
from anyshard._sharded.rules.engine import batched, gathering


def recurrent(func: Function, input: Operand, *args: Any) -> Step:
    """lstm, gru and the plain RNNs. A packed sequence has no batch dimension."""
    if input.ndim != 3:
        return composite(gathering.gathered)
    states, _, _, _, dropout, training, _, batch_first = args
    sequence, states = "b _ _" if batch_first else "_ b _", operands_within(states)
    terms = ", ".join([sequence, *["_ b _"] * len(states)])
    is_random = bool(dropout and training)
    return batched.notated(
        func, f"{terms} -> {terms}", (input, *states), (input, args), random=is_random
    )


def cell(func: Function, input: Operand, hx: Any, *args: Any, **kwargs: Any) -> Step:
    values = input, *operands_within(hx)
    return batched.notated(func, "b _, b _, b _ -> b", values, (values, args, kwargs))
