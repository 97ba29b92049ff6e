"""Torch's own definition of a function, in operations that have rules.

It is recorded once on meta tensors of the global shapes, and replayed on the ShardedTensors.
"""

from functools import partial
from typing import Any

import torch

from anyshard import _C
from anyshard._sharded.core.moves import as_new
from anyshard._sharded.core.registry import RULES
from anyshard._sharded.core.step import Function, Step, composite, operands_within, with_operands
from anyshard._sharded.rules.engine import gathering, precision
from anyshard._torch import decompositions, dispatching
from anyshard._torch.decompositions import Program
from anyshard._torch.dispatching import is_pointwise
from anyshard._torch.tensors import past_dispatch


def function_with_rule(operator: Any) -> Function | None:
    """For one of ATen's operators: the function that takes the same arguments and has a rule."""
    return next(filter(RULES.__contains__, dispatching.equivalents_of(operator)), None)


def _served_as(decomposing: Function, operator: Any) -> Function | None:
    function = function_with_rule(operator) or (operator if is_pointwise(operator) else None)
    is_circular = decomposing in RULES and RULES.get(function or operator) is RULES[decomposing]
    # A decomposition that uses as_strided assumes torch's memory layout, which pieces do not have.
    return None if is_circular or function is torch.as_strided else function


def decomposed(func: Function, *args: Any, **kwargs: Any) -> Step:
    """It gathers if torch has no such definition, or one that depends on the tensors' values."""
    meta_args, meta_kwargs = with_operands((args, kwargs), lambda x: x.spec.probe(x.dtype))
    device = next(x.device for x in operands_within((args, kwargs)) if x.own_spec)
    served_as = partial(_served_as, func)
    if program := decompositions.record(func, meta_args, meta_kwargs, served_as, device):
        return precision.under_autocast(func, args, kwargs) or composite(partial(_replay, program))
    return composite(gathering.gathered)


def _replay(program: Program, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    operands = _C.tensors_in((args, kwargs))
    if any(x.layout != torch.strided for x in operands):
        return gathering.gathered(func, *args, **kwargs)
    return program.run(operands, as_new)


def opened(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs one of torch's Python functions as it is written, so that each call in it meets its rule."""
    return past_dispatch(func)(*args, **kwargs)
