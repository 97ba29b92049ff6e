"""Runs a loop's compiled step again without Dynamo, whose guards on every module and weight take a
tenth of a token.

That is right where nothing that the guards read can have changed: the step is one graph that changes
no Python object, its arguments are alike, and the caller changes nothing else between two calls.
"""

import contextvars
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from anyshard._torch.compiler import inline_only
from anyshard._torch.tensors import tree_flatten, tree_unflatten


class Run(NamedTuple):
    """A call of a graph that is all that its frame does."""

    edges: Any
    graph: Callable[..., Any]
    inputs: tuple[Any, ...]
    results: tuple[Any, ...]


runs = contextvars.ContextVar[list[Run] | None]("runs", default=None)


class _Step(NamedTuple):
    run: Run
    arguments: list[Any]
    form: Any  # of the arguments, with the facts of their tensors
    outputs: list[Any]
    output_tree: Any


class _Plan(NamedTuple):
    step: _Step
    changing: set[int]  # the arguments that are new at each call
    inputs: dict[int, int]  # for those that the graph uses, their places among its inputs
    results: dict[int, int]  # for each output that changes, its place among the graph's results


class Repeating:
    """Calls `compiled`, whose code is `code`, until two calls in a row have shown what changes."""

    def __init__(self, compiled: Callable[..., Any], code: CodeType | None) -> None:
        self._compiled, self._code = compiled, code
        self._last: _Step | None = None
        self._plan: _Plan | None = None

    @inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, tree = tree_flatten((args, kwargs))
        form = tree, [type(x) is Tensor and _facts(x) for x in arguments]
        if self._plan and _fits(self._plan, arguments, form):
            return _repeat(self._plan, arguments)
        last, self._last, self._plan = self._last, None, None
        before = runs.set(found := list[Run]())
        try:
            output = self._compiled(*args, **kwargs)
        finally:
            runs.reset(before)
        if len(found) == 1 and found[0].edges.code is self._code:
            self._last = _Step(found[0], arguments, form, *tree_flatten(output))
            self._plan = last and _planned(last, self._last)
        return output


def _facts(x: Tensor) -> Any:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def _changed(old: Any, new: Any) -> list[int]:
    return [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if not _is_same(a, b)]


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _places(values: list[Any], chosen: list[int], among: tuple[Any, ...]) -> dict[int, int]:
    places = {id(x): at for at, x in enumerate(among)}
    return {i: places[id(values[i])] for i in chosen if id(values[i]) in places}


def _planned(old: _Step, new: _Step) -> _Plan | None:
    """None unless tensors among the arguments and the graph's results account for every change."""
    if (old.run.graph, old.form, old.output_tree) != (new.run.graph, new.form, new.output_tree):
        return None
    arguments, outputs = _changed(old.arguments, new.arguments), _changed(old.outputs, new.outputs)
    inputs = _places(new.arguments, arguments, new.run.inputs)
    results = _places(new.outputs, outputs, new.run.results)
    is_explained = (
        all(type(new.arguments[i]) is Tensor for i in arguments)
        and sorted(inputs.values()) == _changed(old.run.inputs, new.run.inputs)
        and list(results) == outputs
    )
    return _Plan(new, set(arguments), inputs, results) if is_explained else None


def _fits(plan: _Plan, arguments: list[Any], form: Any) -> bool:
    return (
        plan.step.run.edges.is_repeatable
        and form == plan.step.form
        and plan.changing.issuperset(_changed(plan.step.arguments, arguments))
    )


def _repeat(plan: _Plan, arguments: list[Any]) -> Any:
    run, outputs = plan.step.run, list(plan.step.outputs)
    inputs = list(run.inputs)
    for i, at in plan.inputs.items():
        inputs[at] = arguments[i]
    results = run.edges.run(run.graph, *inputs)
    for i, at in plan.results.items():
        outputs[i] = results[at]
    return tree_unflatten(outputs, plan.step.output_tree)
