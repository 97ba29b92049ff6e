"""The kinds of row that the table is written in. `flags` are fields of `Rule`.

A name is the `torch` function, the method and the `F` function, where each exists.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from anyshard._sharded.core.registry import RULES, Rule, Way, functions_of
from anyshard._sharded.core.step import Function, Kind, Step
from anyshard._sharded.rules.engine import batched
from anyshard._torch.arguments import rebound

Names = str | list[str]


class Row(NamedTuple):
    names: Names
    rule: Rule


def register(table: list[Row]) -> None:
    for names, rule in table:
        for name in [names] if isinstance(names, str) else names:
            RULES.update(dict.fromkeys(functions_of(name), rule))


def each(pattern: str, names: Sequence[Any]) -> list[str]:
    return [pattern.format(name) for name in names]


def step(names: Names, rule: Function, **flags: Any) -> Row:
    """`rule` gets an Operand for each tensor, and gives a Step."""
    return Row(names, Rule(Way.STEP, rule, **flags))


def view(names: Names, rule: Function, **flags: Any) -> Row:
    """A step that never looks at its first operand's values."""
    return step(names, rule, is_blind=True, **flags)


def composite(names: Names, body: Function, **flags: Any) -> Row:
    """`body` gets the ShardedTensors, and is made of other operations."""
    return step(names, lambda *args, **kwargs: Step(Kind.COMPOSITE, call=body), **flags)


def direct(names: Names, body: Function) -> Row:
    """`body` stands in for the call, on replicas too. Its operations set origins one by one."""
    return Row(names, Rule(Way.DIRECT, body))


def native(names: Names, body: Function) -> Row:
    """As `direct`, for native functions: `body` gets the required arguments by position."""

    def with_bound_arguments(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        given, named = rebound(func, args, kwargs) if kwargs else (args, kwargs)
        return body(func, *given, **named)

    return direct(names, with_bound_arguments)


def along(names: Names, parameters: str, across: Function | None = None) -> Row:
    """It needs `dim` whole, unless there is `across`: see `batched.along`."""
    return step(names, partial(batched.along, parameters=parameters, across=across))


def batch(names: Names, notation: str, parameters: str = "input", **options: Any) -> Row:
    """It needs whole the dimensions that are "_": see `batched.by_notation`."""
    rule = partial(batched.by_notation, notation=notation, parameters=parameters, **options)
    return step(names, rule, always=options.get("random", False))


def matrices(names: Names, notation: str = "... _ _ -> ...", parameters: str = "input") -> Row:
    """As `batch`, but an empty batch gets no dummy matrix, which a solver would find singular."""
    return batch(names, notation, parameters, pads=False)
