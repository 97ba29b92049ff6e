"""The table of rules, as the executor reads it. rules/table.py has its rows."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F

from anyshard import _C, vocab
from anyshard._errors import NoRuleError
from anyshard._sharded.core.step import Function, Step
from anyshard._sharded.core.tensor import ShardedTensor
from anyshard._torch import dispatching
from anyshard._torch.dispatching import name_of

_F = TypeVar("_F", bound=Function)


Use = _C.Use  # csrc/dispatch/steps.h explains these
Way = _C.Way  # and executor.h these


class Rule(NamedTuple):
    """One row of the table, for one function."""

    way: Way
    function: Any = None
    # Ask the rule even if all operands are replicated. Other calls on replicas run as they are.
    always: bool = False
    # What the call does with its first operand. One that is READ in place counts as UPDATED.
    first: Use = Use.READ
    # The call never looks at its first operand's values, which may be uninitialised.
    is_blind: bool = False
    # It only moves or casts its first operand, so the result counts as that same tensor.
    keeps_values: bool = False
    # As in addmm, `beta=0` means that the first operand is not read.
    has_beta: bool = False
    # For an optimizer's kernel: the arguments that are lists of tensors to update.
    updated_lists: slice | None = None
    # For an assignment: from the spec and the index, whether only this rank holds that part, or
    # None if the index has a tensor in it.
    is_held_alone: Function | None = None
    # Autocast casts for this function as a whole: "always", or where its step is a "composite".
    autocast: Literal["always", "composite"] | None = None
    # Its results are float32 or wider, even for float16 operands.
    is_wide: bool = False


RULES: dict[Function, Rule] = {}

_SPACES: dict[str, list[Any]] = {
    "": [torch, torch.Tensor, F], "F": [F], "Tensor": [torch.Tensor], "torch": [torch],
    "init": [torch.nn.init], "vocab": [vocab], "ShardedTensor": [ShardedTensor],
}  # fmt: skip


def functions_of(name: str) -> list[Function]:
    """The function, the method and the property called `name`, where each exists.

    "aten.name" is the operator with its Python bindings, and "name=" a property's setter.
    """
    space, _, name = name.rpartition(".")
    if space == "aten":
        return dispatching.functions_of_operator(name)
    found = []
    for owner in _SPACES.get(space) or [operator.attrgetter(space)(torch)]:
        member: Any = getattr(owner, name.rstrip("="), None)
        if owner is torch.Tensor and hasattr(member, "__set__"):
            found += [member.__set__, member.__delete__] if name.endswith("=") else [member.__get__]
        elif callable(member):
            found.append(member)
    return found


def operation(rule: Callable[..., Step], **flags: Any) -> Function:
    """Makes an operation of anyshard's own from its rule, for composites to call."""

    @functools.wraps(rule)
    def function(*args: Any) -> Any:
        return _C.dispatch(function, *args)

    RULES[function] = Rule(Way.STEP, lambda _, *args: rule(*args), always=True, **flags)
    return function


def _as_torch_knows(func: Any) -> Any:
    """`ShardedTensor.sum` is a shortcut to `Tensor.sum`, and the table is keyed by the latter."""
    member = getattr(func, "__self__", func)  # of `__get__`, the property
    if getattr(member, "__objclass__", None) not in torch.Tensor.__mro__:
        return func
    inherited = getattr(torch.Tensor, member.__name__)
    return inherited if member is func else getattr(inherited, func.__name__)


def register_rule(*functions: Function) -> Callable[[_F], _F]:
    """Makes the decorated function stand in for `functions` wherever an operand is sharded.

    It gets the call's own arguments, and builds its result from other operations, `redistribute`
    and `local_map`. Gradients then follow by themselves.
    """
    if not functions or not all(map(callable, functions)):
        raise TypeError("register_rule takes the functions to stand in for, as in torch.cumsum")

    def register(body: _F) -> _F:
        rule = Rule(Way.DIRECT, lambda _, *args, **kwargs: body(*args, **kwargs))
        RULES.update(dict.fromkeys(map(_as_torch_knows, functions), rule))
        _C.forget_steps()
        return body

    return register


def no_rule(func: Function, when: str, way_out: str) -> NoReturn:
    """For the few calls that not even gathering would make right."""
    raise NoRuleError(f"{name_of(func)} has no sharding rule {when}. {way_out}")
