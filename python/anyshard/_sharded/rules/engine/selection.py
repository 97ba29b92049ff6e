"""Picks the rule for a call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from anyshard._sharded.core.registry import RULES, Rule, Way, no_rule
from anyshard._sharded.core.step import Function, Kind, Operand, Step, composite
from anyshard._sharded.rules.engine import gathering, pointwise, precision, replicated
from anyshard._sharded.rules.engine.decomposition import decomposed, function_with_rule
from anyshard._sharded.rules.engine.writes import through_out
from anyshard._torch import dispatching
from anyshard._torch.dispatching import is_property, name_of

_POINTWISE, _UNKNOWN = Rule(Way.STEP, pointwise.elementwise), Rule(Way.STEP, decomposed)


def _replaced_initializer(func: Function) -> Rule | None:
    """`transformers` puts functions of its own into `nn.init` while it initialises a model. Torch's
    then hand those over in their own place."""
    name = name_of(func)
    if getattr(torch.nn.init, name, None) is not func:
        return None
    originals = (each for each in RULES if getattr(each, "__module__", "") == "torch.nn.init")
    return next((RULES[each] for each in originals if name_of(each) == name), None)


def step_for(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Operand]
) -> Step:
    """`operands` are those within the arguments, in order."""
    if func not in RULES and (initializer := _replaced_initializer(func)):
        return Step(Kind.COMPOSITE, call=initializer.function, is_tracked=False)
    if func not in RULES and (same := function_with_rule(func)):
        return Step(Kind.COMPOSITE, call=partial(dispatching.call_as, same), is_tracked=False)
    rule = RULES.get(func) or (_POINTWISE if dispatching.is_pointwise(func) else _UNKNOWN)
    is_asked = rule.always or (func not in RULES and dispatching.is_random(func))
    if not is_asked and replicated.needs_no_rule(args, operands):
        return replicated.on_replicas(func, args, kwargs, operands)
    if "out" in kwargs and (func in RULES or dispatching.takes_out(func)):
        return composite(through_out)
    if func not in RULES and is_property(func):  # it describes the tensor, so a copy will not do
        no_rule(func, "for a tensor that is not replicated", "Use full_tensor() or to_local().")
    if rule.autocast == "always" and (cast := precision.under_autocast(func, args, kwargs)):
        return cast
    step: Step = rule.function(func, *args, **kwargs)
    if step.call is gathering.gathered and all(x.spec.replicated for x in operands):
        return gathering.seeded_on_replicas(func, *args, **kwargs)
    if rule.autocast == "composite" and step.kind is Kind.COMPOSITE:
        step = precision.under_autocast(func, args, kwargs, only_widens=True) or step
    return precision.for_gradients(step, operands, narrows=not rule.is_wide)
