"""What a call does with each operand, from which csrc/dispatch/origins.cpp derives its origin."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core.registry import RULES, Rule, Use, Way
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.step import Function, Operand, operands_within
from anyshard._torch import dispatching
from anyshard._torch.dispatching import is_in_place, name_of


class Tracking(NamedTuple):
    name: str
    mesh: _C.MeshGroups
    spanned: int  # a bit for each mesh dimension along which an operand is cut or partial
    uses: list[Use]
    arrays: list[Tensor]  # NumPy's arrays and numbers among the arguments
    keeps_values: bool
    has_cut: bool
    is_assignment: bool  # to a part that is picked without tensors
    may_be_alone: bool  # only this rank holds that part


_NO_ROW = Rule(Way.STEP)


def tracking_of(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Operand],
    is_cacheable: bool,
) -> Tracking | None:  # fmt: skip
    """None for a call that changes no origin."""
    rule, specs = RULES.get(func, _NO_ROW), [x.own_spec for x in operands if x.own_spec]
    mesh = operands[0].mesh or next((x.mesh for x in args if type(x) is Spec), None)
    if mesh is None or (rule.updated_lists and any(spec.mesh is not mesh for spec in specs)):
        return None
    spanned, has_cut = 0, False
    for spec in specs:
        spanned |= spec.spanned
        has_cut = has_cut or spec.is_cut
    uses = _uses(func, rule, args, kwargs, len(operands))
    for x in operands:
        if x.own_spec and x.own_spec.mesh is not mesh:
            uses[x.index] = Use.BY_VALUE
        elif uses[x.index] is Use.READ and has_cut and x.own_spec and x.own_spec.replicated:
            uses[x.index] = Use.REPLICA
    arrays = [] if is_cacheable else list(_arrays_in((args, kwargs)))
    is_alone = rule.is_held_alone and rule.is_held_alone(args[0].spec, args[1])
    return Tracking(
        name_of(func), mesh.native, spanned, uses, arrays, rule.keeps_values, has_cut,
        is_alone is not None, bool(is_alone),
    )  # fmt: skip


def _uses(
    func: Function, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any], count: int
) -> list[Use]:
    if rule.keeps_values:
        return [Use.READ] + [Use.IGNORED] * (count - 1)
    uses = [Use.READ] * count
    if rule.updated_lists:
        # Each entry is stepped by itself, so a plain parameter meets no ShardedTensor here.
        for x in operands_within(args[rule.updated_lists]):
            uses[x.index] = Use.UPDATED if x.own_spec else Use.IGNORED
        return uses
    first = rule.first
    accumulates = kwargs.get("accumulate") or kwargs.get("reduce") or args[3:] == (True,)
    if (first is Use.PARTLY_OVERWRITTEN and accumulates) or (
        first is Use.READ and is_in_place(func, kwargs)
    ):
        first = Use.UPDATED
    elif rule.has_beta and kwargs.get("beta") == 0:
        first = Use.SHAPE
    for x in operands_within(args[:1]) if first is not Use.READ else ():
        uses[x.index] = first
    for x in operands_within(dispatching.written_arguments(func, args, kwargs)):
        uses[x.index] = Use.PARTLY_OVERWRITTEN
    for x in operands_within(kwargs.get("out")):
        uses[x.index] = Use.OVERWRITTEN
    return uses


def _arrays_in(value: Any) -> Iterator[Tensor]:
    """Arguments whose values the ranks must compare, and that csrc/dispatch cannot read itself."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
    elif isinstance(value, slice):
        yield from _arrays_in((value.start, value.stop, value.step))
    elif isinstance(value, np.ndarray | np.generic | complex | range):
        array = np.array(value)
        if array.dtype.kind in "biufc" and not isinstance(value, float):
            yield torch.tensor(array, device="cpu")
