"""The Python side of csrc/dispatch, which runs every step. It calls these functions when its cache
has no step for a call, and for work that is too rare to be native."""

import contextlib
import contextvars
from functools import partial
from typing import Any

from torch import Tensor

from anyshard import _C
from anyshard._errors import ViewError
from anyshard._sharded.core import copies, pieces, replicas
from anyshard._sharded.core.contexts import holding
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.registry import RULES, Rule, Use, Way, functions_of
from anyshard._sharded.core.spec import Spec, mesh_of_specs
from anyshard._sharded.core.step import Function, Kind, Operand, Placed, Step, calling, composite
from anyshard._sharded.core.tensor import ShardedTensor, call_again
from anyshard._sharded.core.tracking import Tracking, tracking_of
from anyshard._torch import dispatching, patches
from anyshard._torch.arguments import binding_of
from anyshard._torch.compiler import never_compile
from anyshard._torch.dispatching import name_of


@never_compile
def _decide(
    step_for: Function, func: Function, args: Any, kwargs: Any, facts: Any, is_cacheable: bool
) -> tuple[Step, Tracking | None]:
    if binding := binding_of(func, args, tuple(kwargs)):
        return Step(Kind.REBIND, binding.names, None, binding.order, fits_any_lengths=True), None
    mesh = mesh_of_specs([each[1] for each in facts])
    operands = [Operand(index, mesh, *each) for index, each in enumerate(facts)]
    args, kwargs = _C.substituted((args, kwargs), operands)
    try:
        with dispatching.without_modes():  # a rule's own tensors are no part of the program
            step = step_for(func, args, kwargs, operands)
    except Exception as error:
        if any(x.reader for x in operands):
            step = composite(partial(_with_values, [x.reader for x in operands]))
        elif isinstance(error, ViewError) and func is Tensor.view and views_may_move.get():
            step = composite(lambda _, x, *shape, **named: x.reshape(*shape, *named.values()))
        else:
            raise
    if step.kind is Kind.COPY:
        step = calling(partial(copies.copy_of, step))._replace(then=step.then)
    if step.kind in (Kind.CONSTANT, Kind.SAME) or not step.is_tracked:
        return step, None
    return step, tracking_of(func, args, kwargs, operands, is_cacheable)


# Lets `view` move data as `reshape` does. It is set while a model from anyshard.models runs, since
# its user cannot change that model's code.
views_may_move = contextvars.ContextVar("views_may_move", default=False)


def moving_views(may_move: bool = True) -> contextlib.AbstractContextManager[None]:
    return holding(views_may_move, may_move)


def _with_values(readers: list[Any], func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Repeats a call with numbers in place of the tensors that stand for them, as in `x.view(n)`."""
    _C.refuse_tracers("a tensor that stands for a number")
    given = zip(readers, _C.tensors_in((args, kwargs)), strict=True)
    values = [read(x) if read else x for read, x in given]
    return call_again(func, *_C.substituted((args, kwargs), values))


@never_compile
def _before_reading(func: Function, operands: list[Tensor]) -> None:
    """Runs before a call that has a stale copy among its operands, and under ANYSHARD_CHECK."""
    copies.refresh(*operands)
    rule = RULES.get(func, Rule(Way.STEP))
    is_blind = rule.is_blind or rule.first in (Use.SHAPE, Use.OVERWRITTEN)
    if _C.checks_every_call() and not (is_blind and rule.keeps_values):  # `to` reads no operand
        replicas.compare(name_of(func), operands, skip_first=is_blind)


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


def start(step_for: Function) -> None:
    """`step_for(func, args, kwargs, operands)` picks the rule for a call, and gives its step."""
    _C.start_executor(
        sharded_class=ShardedTensor, spec_class=Spec, rules=RULES, route_of=_route_of,
        decide=partial(_decide, step_for), redistribute=pieces.redistribute,
        before_reading=_before_reading, spec_of_whole=never_compile(Spec.of_whole),
        call_eagerly=_call_eagerly,
    )  # fmt: skip
    on_first_mesh.append(lambda: patches.add_shortcuts(functions_of))
