"""The kinds of row that table.py is written in."""

from typing import Any, NamedTuple

from anyshard._sharded.arguments import rebound
from anyshard._sharded.registry import Rule, Way
from anyshard._sharded.rules import batched
from anyshard._sharded.step import Function
from anyshard._sharded.step import composite as composite_step


class Row(NamedTuple):
    names: str
    rule: Rule


def step(names: str, rule: Function, **options: bool) -> Row:
    return Row(names, Rule(Way.STEP, rule, **options))


def composite(names: str, body: Function, **options: bool) -> Row:
    """`body` gets the ShardedTensors, and is made of other operations."""
    return step(names, lambda *args, **kwargs: composite_step(body), **options)


def direct(names: str, body: Function) -> Row:
    """As `composite`, but for replicated operands too, and its operations count one by one."""
    return Row(names, Rule(Way.DIRECT, body))


def native(names: str, body: Function) -> Row:
    """As `direct`, for native functions, whose arguments `body` gets in their one form."""

    def with_bound_arguments(func: Function, /, *args: Any, **kwargs: Any) -> Any:
        given, named = rebound(func, args, kwargs) if kwargs else (args, kwargs)
        return body(func, *given, **named)

    return direct(names, with_bound_arguments)


def along(names: str, parameters: str, across: Function | None = None, count: int = 1) -> Row:
    """It needs `dim` whole, unless there is `across`: see `batched.along`."""
    return step(names, batched.along(parameters, across, count=count))


def batch(names: str, notation: str, parameters: str = "input", **options: bool) -> Row:
    """It needs whole the dimensions that are "_": see `batched.by_notation`."""
    rule = batched.by_notation(notation, parameters, **options)
    return step(names, rule, always=options.get("random", False))


def matrices(names: str, notation: str = "... _ _ -> ...", parameters: str = "A") -> Row:
    """These take an empty batch, and would find a matrix of ones singular."""
    return batch(names, notation, parameters, pads=False)
