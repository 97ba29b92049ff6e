"""The Python side of csrc/dispatch, which runs every step: what it calls when its cache has no step
for a call, and for work that is too rare to be native."""

import contextvars
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard import _C
from anyshard._errors import ViewError
from anyshard._sharded import copies, pieces, replicas
from anyshard._sharded.arguments import binding_of
from anyshard._sharded.mesh import on_first_mesh
from anyshard._sharded.registry import (
    RULES,
    functions_of,
    is_property,
    name_of,
    no_rule,
)
from anyshard._sharded.rules import fallback, gathering, halves, random
from anyshard._sharded.spec import Spec, mesh_of_specs
from anyshard._sharded.step import Function, Kind, Operand, Placed, Step, composite
from anyshard._sharded.tensor import ShardedTensor
from anyshard._sharded.tracking import Tracking, tracking_of
from anyshard._torch import tensors
from anyshard._torch.compiler import never_compile


def step_for(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Operand]
) -> Step:
    """`operands` are those within the arguments, in order."""
    rule = RULES.get(func)
    if not (rule and rule.always) and fallback.needs_no_rule(args, operands):
        return fallback.on_replicas(func, args, kwargs, operands)
    # A user's function may mean something else by `out`.
    if "out" in kwargs and (rule or inspect.isbuiltin(func)):
        return composite(fallback.through_out)
    if rule is None and is_property(func):  # it tells of the tensor itself, not of its values
        no_rule(func, "for a tensor that is not replicated", "Use full_tensor() or to_local().")
    step: Step = rule.function(func, *args, **kwargs) if rule else composite(gathering.gathered)
    if step.call is gathering.gathered and all(x.spec.replicated for x in operands):
        return random.on_replicas(func, *args, **kwargs)  # only random rules are asked about those
    return halves.for_gradients(step, operands, not rule or rule.narrows)


@never_compile
def _decide(
    func: Function, args: Any, kwargs: Any, facts: Any, is_cacheable: bool
) -> tuple[Step, Tracking | None]:
    if binding := binding_of(func, args, tuple(kwargs)):
        return Step(Kind.REBIND, binding.names, None, binding.order, fits_any_lengths=True), None
    mesh = mesh_of_specs([each[1] for each in facts])
    operands = [Operand(index, mesh, *each) for index, each in enumerate(facts)]
    args, kwargs = _C.substituted((args, kwargs), operands)
    try:
        step = step_for(func, args, kwargs, operands)
    except Exception as error:
        if any(x.reader for x in operands):
            step = composite(functools.partial(_with_values, [x.reader for x in operands]))
        elif isinstance(error, ViewError) and name_of(func) == "view" and views_may_move.get():
            step = composite(_as_reshape)
        else:
            raise
    if step.kind is Kind.COPY:
        make = functools.partial(copies.copy_of, step)
        step = Step(Kind.COMPOSITE, None, make, (), then=step.then)
    if step.kind in (Kind.CONSTANT, Kind.SAME):
        return step, None
    return step, tracking_of(func, args, kwargs, operands, is_cacheable)


# Set while a model runs whose plan was derived. Its user cannot change its code to call reshape.
views_may_move = contextvars.ContextVar("views_may_move", default=False)


def _as_reshape(func: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    return x.reshape(*args, *kwargs.values())


def _with_values(readers: list[Any], func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a tensor that stands for a number, as in `x.view(n, -1)`."""
    given = zip(readers, _C.tensors_in((args, kwargs)), strict=True)
    values = [read(x) if read else x for read, x in given]
    return fallback.call_again(func, *_C.substituted((args, kwargs), values))


@never_compile
def _before_reading(func: Function, operands: list[Tensor]) -> None:
    """Called where an operand is a copy, and under ANYSHARD_CHECK."""
    copies.refresh(*operands)
    name = name_of(func)
    # Of another tensor, these two take only its type.
    if _C.checks_every_call() and name not in ("to", "type_as"):
        replicas.compare(name, operands, skip_first=func in RULES and not RULES[func].reads_first)


@never_compile
def _spec_of_whole(base: Spec, result: Tensor) -> Spec:
    if result.layout != torch.strided:
        return base.dense(tuple(result.shape))
    return base.viewed(result.shape, base.parts, result.stride())


@never_compile
def _call_eagerly(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps torch.compile away from the Python that a step calls."""
    return function(*args, **kwargs)


@never_compile
def _route_of(placed: Placed) -> tuple[Any, ...]:
    """The fields of Step::Route in csrc/dispatch/steps.h, after the two specs."""
    _, source, target, shared, is_fresh = placed
    moves = (source.shape, source.parts) != (target.shape, target.parts)
    reduces = moves and source.shape == target.shape and source.reduced().parts == target.parts
    terms = [(source.mesh.groups[m], op) for m, op in enumerate(source.parts) if type(op) is str]
    reduction = (
        [group for group, _ in terms],
        reduces and len(terms) == 1,
        terms[0][1] if terms else "sum",
    )
    sharing = [source.mesh.groups[m] for m in shared]
    return moves, not is_fresh and (reduces or not moves), *reduction, sharing


# The functions that csrc/dispatch/aten_calls.cpp knows.
_DIRECT = "add sub mul pow neg rsqrt mean to cat linear silu view permute __getitem__"
_ATEN_NAMES = {func: name for name in _DIRECT.split() for func in functions_of(name)}

_C.start_executor(
    sharded_class=ShardedTensor, spec_class=Spec, rules=RULES, aten_names=_ATEN_NAMES,
    decide=_decide, route_of=_route_of, redistribute=pieces.redistribute,
    before_reading=_before_reading, spec_of_whole=_spec_of_whole, call_eagerly=_call_eagerly,
)  # fmt: skip


def _add_shortcuts() -> None:
    """Known calls then skip torch's own way to `__torch_function__`: see csrc/dispatch/methods.h."""
    for name, known_as in tensors.NATIVE_METHODS.items():
        _C.add_shortcut(name, functions_of(f"Tensor.{known_as}")[0])
    common = F.linear, F.gelu, F.scaled_dot_product_attention
    for function in (*common, torch.addmm, torch.cat, torch.matmul, torch.rsqrt):
        _C.add_function_shortcut(function)


on_first_mesh.append(_add_shortcuts)
