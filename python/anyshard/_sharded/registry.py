"""The tables of rules. A rule is called as `rule(func, *args, **kwargs)`."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F

from anyshard._errors import NoRuleError

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)

# Rules that see the local pieces. With only replicated operands, none is needed.
ON_PIECES: dict[Function, Function] = {}
# Rules written in other operations on whole ShardedTensors. The same goes for these.
COMPOSITE: dict[Function, Function] = {}
# Rules that run whatever the operands are, on whole ShardedTensors.
ALWAYS: dict[Function, Function] = {}
# The names that each module of rules has registered, for the docs.
NAMES: dict[str, list[str]] = {}


def functions_of(name: str) -> list[Function]:
    """The function, the method and the property called `name`, where each exists."""
    space, _, name = name.rpartition(".")
    spaces = {"": (torch, torch.Tensor, F), "F": (F,), "Tensor": (torch.Tensor,), "torch": (torch,)}
    found = []
    for owner in spaces.get(space) or [getattr(torch.nn if space == "init" else torch, space)]:
        member = getattr(owner, name, None)
        if owner is torch.Tensor and hasattr(member, "__set__"):
            found.append(member.__get__)  # type: ignore[union-attr]
        elif callable(member):
            found.append(member)
    return found


def rule(
    names: str, table: dict[Function, Function] = ON_PIECES, *, listed: bool = True
) -> Callable[[_F], _F]:
    def register(body: _F) -> _F:
        for name in names.split():
            functions = functions_of(name)
            assert functions, f"torch has no {name}"
            table.update(dict.fromkeys(functions, body))
            if listed and not name.rpartition(".")[2].startswith("_"):
                NAMES.setdefault(body.__module__.rpartition(".")[2], []).append(name)
        return body

    return register


def register_rule(*functions: Function) -> Callable[[_F], _F]:
    """Makes the decorated function stand in for `functions` wherever an operand is sharded.

    It gets the call's own arguments, and builds its result from other operations, `redistribute`
    and `local_map`. Gradients then follow by themselves.
    """
    if not functions or not all(map(callable, functions)):
        raise TypeError("register_rule takes the functions to stand in for, as in torch.cumsum")

    def register(body: _F) -> _F:
        ALWAYS.update(dict.fromkeys(functions, lambda _, *args, **kwargs: body(*args, **kwargs)))
        return body

    return register


def name_of(func: Function) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    return str(func.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]


def no_rule(func: Function, when: str = "") -> NoReturn:
    raise NoRuleError(
        f"{name_of(func)} has no sharding rule{' ' + when if when else ''}. Call redistribute to "
        "replicate its operands, or local_map to run it on the local pieces."
    )
