"""What a call does with each operand, as far as origins go. csrc/dispatch/origins.cpp acts on it."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.registry import is_in_place, name_of
from anyshard._sharded.rules import indexing
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function, Operand, operands_within
from anyshard._torch import dispatching, tensors


class Use(enum.IntEnum):
    """csrc/dispatch/steps.h has the same list."""

    IGNORED = 0
    BY_VALUE = 1  # a replicated scalar of another mesh, which counts as a plain tensor
    SHAPE = 2  # its values are not read
    READ = 3
    REPLICA = 4  # read, and replicated, beside an operand that is cut
    UPDATED = 5
    PARTLY_OVERWRITTEN = 6  # a plain one may be a buffer that is not filled yet
    OVERWRITTEN = 7


class Tracking(NamedTuple):
    name: str
    mesh: _C.MeshGroups
    spanned: int  # a bit for each mesh dimension along which an operand is cut or partial
    uses: list[Use]
    arrays: list[Tensor]  # NumPy's arrays and numbers among the arguments
    keeps_values: bool  # so that one rank may read a clone where another reads the tensor
    has_cut: bool
    is_assignment: bool
    may_be_alone: bool  # it assigns to a part that only this rank holds


def _names(*lists: str) -> set[str]:
    return {name.removeprefix("torch.") for names in lists for name in names.split()}


_UNTRACKED = _names("detach data squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_")
_KEEP_VALUES = _names("clone contiguous to cpu cuda type_as _gathered _redistributed")
_ON_LISTS = _names(tensors.FUSED_OPTIMIZERS, tensors.UNSCALE)
_WITH_BETA = _names("addmm addmv addr addbmm baddbmm")
_FIRST_OPERAND = {
    name: use
    for use, names in {
        Use.SHAPE: """
            empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty
            new_zeros new_ones new_full new_empty_strided
        """,
        Use.PARTLY_OVERWRITTEN: """
            __setitem__ index_copy_ index_fill_ index_put_ put_ scatter_ masked_fill_
            masked_scatter_ fill_diagonal_
        """,
        Use.OVERWRITTEN: """
            copy_ fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ geometric_ cauchy_
            log_normal_
        """,
    }.items()
    for name in names.split()
}


def tracking_of(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Operand],
    is_cacheable: bool,
) -> Tracking | None:  # fmt: skip
    """None for a call that changes no origin, or whose parts each count by themselves."""
    name, specs = name_of(func), [x.own_spec for x in operands if x.own_spec]
    mesh = operands[0].mesh or next((x.mesh for x in args if type(x) is Spec), None)
    if name in _UNTRACKED or mesh is None:
        return None
    if name in _ON_LISTS and any(spec.mesh is not mesh for spec in specs):
        return None
    spanned, has_cut = 0, False
    for spec in specs:
        spanned |= spec.spanned
        has_cut = has_cut or spec.is_cut
    uses = _uses(func, name, args, kwargs, len(operands))
    for x in operands:
        if x.own_spec and x.own_spec.mesh is not mesh:
            uses[x.index] = Use.BY_VALUE
        elif uses[x.index] is Use.READ and has_cut and x.own_spec and x.own_spec.replicated:
            uses[x.index] = Use.REPLICA
    arrays = [] if is_cacheable else list(_arrays_in((args, kwargs)))
    is_assignment = name == "__setitem__" and indexing.is_literal(args[1])
    may_be_alone = is_assignment and indexing.is_held_alone(args[0].spec, args[1])
    return Tracking(
        name.lstrip("_") if name in _KEEP_VALUES else name, mesh.native, spanned, uses, arrays,
        name in _KEEP_VALUES, has_cut, is_assignment, may_be_alone,
    )  # fmt: skip


def _uses(
    func: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any], count: int
) -> list[Use]:
    if name in _KEEP_VALUES:
        return [Use.READ] + [Use.IGNORED] * (count - 1)
    uses = [Use.READ] * count
    if name in _ON_LISTS:
        # Each entry is stepped by itself, so a plain parameter meets no ShardedTensor here.
        for x in operands_within(args[:2] if "unscale" in name else args):
            uses[x.index] = Use.UPDATED if x.own_spec else Use.IGNORED
        return uses
    first = _FIRST_OPERAND.get(name, Use.READ)
    accumulates = kwargs.get("accumulate") or kwargs.get("reduce") or args[3:] == (True,)
    if (first is Use.PARTLY_OVERWRITTEN and accumulates) or (
        first is Use.READ and (kwargs.get("inplace") or is_in_place(name))
    ):
        first = Use.UPDATED
    elif name in _WITH_BETA and kwargs.get("beta") == 0:
        first = Use.SHAPE
    for x in operands_within(args[:1]) if first is not Use.READ else ():
        uses[x.index] = first
    for x in operands_within(dispatching.written_arguments(func, args, kwargs)):
        uses[x.index] = Use.PARTLY_OVERWRITTEN
    for x in operands_within(kwargs.get("out")):
        uses[x.index] = Use.OVERWRITTEN
    return uses


def _arrays_in(value: Any) -> Iterator[Tensor]:
    """The other arguments that have values are digested by csrc/dispatch/invocation.cpp."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
    elif isinstance(value, slice):
        yield from _arrays_in((value.start, value.stop, value.step))
    elif isinstance(value, np.ndarray | np.generic | complex | range):
        array = np.array(value)
        if array.dtype.kind in "biufc" and not isinstance(value, float):
            yield torch.tensor(array, device="cpu")
