"""The table of rules, as the executor reads it. table.py has its rows."""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F

from anyshard import _C, vocab
from anyshard._errors import NoRuleError
from anyshard._sharded.step import Function, Step
from anyshard._sharded.tensor import ShardedTensor

_F = TypeVar("_F", bound=Function)


class Way(enum.IntEnum):
    """csrc/dispatch/executor.h has the same list."""

    STEP = 0  # the rule is a pure function that gives a Step
    AS_PIECE = 1  # the piece has the answer, as for `dtype`
    DIRECT = 2  # `function(func, *args, **kwargs)` stands in for the call, whatever its operands


class Rule(NamedTuple):
    way: Way
    function: Any = None
    # Otherwise a call whose operands are all replicated runs as it is, and needs no rule.
    always: bool = False
    # If not, the first operand may be a buffer that is not filled yet, and differ between ranks.
    reads_first: bool = True
    # Whether its results have its operands' precision, and not float32 or more: see halves.py.
    narrows: bool = True


RULES: dict[Function, Rule] = {}
_SPACES: dict[str, list[Any]] = {
    "": [torch, torch.Tensor, F], "F": [F], "Tensor": [torch.Tensor], "torch": [torch],
    "init": [torch.nn.init], "vocab": [vocab], "ShardedTensor": [ShardedTensor],
}  # fmt: skip


def functions_of(name: str) -> list[Function]:
    """The function, the method and the property called `name`, where each exists.

    A name that ends in "=" is the property's setter and deleter.
    """
    space, _, name = name.rpartition(".")
    found = []
    for owner in _SPACES.get(space) or [operator.attrgetter(space)(torch)]:
        member: Any = getattr(owner, name.rstrip("="), None)
        if owner is torch.Tensor and hasattr(member, "__set__"):
            found += [member.__set__, member.__delete__] if name.endswith("=") else [member.__get__]
        elif callable(member):
            found.append(member)
    return found


def operation(rule: Callable[..., Step], *, narrows: bool = True) -> Function:
    """Makes an operation of anyshard's own from its rule, for composites to call."""

    @functools.wraps(rule)
    def function(*args: Any) -> Any:
        return _C.dispatch(function, *args)

    RULES[function] = Rule(Way.STEP, lambda _, *args: rule(*args), always=True, narrows=narrows)
    return function


wide_operation = functools.partial(operation, narrows=False)


def _as_torch_knows(func: Any) -> Any:
    """`ShardedTensor.sum` is a twin of `Tensor.sum`, and it is the latter that has a rule."""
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


def is_property(func: Function) -> bool:
    return getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")


def name_of(func: Function) -> str:
    named = func.__self__ if is_property(func) else func  # type: ignore[attr-defined]
    return getattr(getattr(named, "fget", named), "__name__", type(named).__name__)


# Those of Python's operators that have a reflected and an in-place form.
OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in OPERATORS.split()} | {"__setitem__"}


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def no_rule(func: Function, when: str, way_out: str) -> NoReturn:
    """For the few calls that not even gathering would make right."""
    raise NoRuleError(f"{name_of(func)} has no sharding rule {when}. {way_out}")
