"""Normalises a call's arguments, so that a rule meets each call in one form.

In that form the required arguments are given by position, and the others by position or under
torch's own names. Torch's Python functions pass theirs on in one form already.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyshard._torch.dispatching import Function, Parameter, overloads_of

# Torch's native functions also take NumPy's names.
_NUMPY_NAMES = {
    "axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other",
}  # fmt: skip

# Torch's deprecated overloads take `alpha`, `beta` or `value` by position, where the current ones
# take them by name. For each function and number of positional arguments, this has their positions.
_FACTORS: dict[str, dict[int, dict[str, int]]] = {
    **{name: {3: {"alpha": 1}} for name in ("add", "sub")},
    **{name: {4: {"value": 1}} for name in ("addcmul", "addcdiv")},
    **{
        name: {4: {"beta": 0}, 5: {"beta": 0, "alpha": 2}}
        for name in ("addmm", "addmv", "addr", "addbmm", "baddbmm")
    },
}


class Binding(NamedTuple):
    """`order` lists a call's values, positional ones first. The last of them get the `names`."""

    order: tuple[int, ...]
    names: tuple[str, ...]


def binding_of(func: Function, args: Sequence[Any], keywords: tuple[str, ...]) -> Binding | None:
    """How to rearrange a call's arguments into the normal form, or None if they are in it already."""
    count = len(args)
    has_dtype_last = count > 3 and isinstance(args[-1], torch.dtype)  # `out_dtype` is no factor
    return _binding(func, count, keywords, has_dtype_last) if keywords or count > 2 else None


@functools.lru_cache(4096)
def _binding(
    func: Function, count: int, keywords: tuple[str, ...], has_dtype_last: bool
) -> Binding | None:
    if not (overloads := overloads_of(func)):
        return None
    given = Binding(tuple(range(count + len(keywords))), keywords)
    fitting = filter(None, (_fitted(overload, count, keywords) for overload in overloads))
    # Torch has already checked the call. So a keyword that no overload has must be one that its
    # Python layer accepts, such as NumPy's names.
    renamed = Binding(given.order, tuple(_NUMPY_NAMES.get(key, key) for key in keywords))
    found = min(fitting, key=lambda each: each[0], default=(0, renamed))[1]
    if not has_dtype_last:
        found = _with_factors_by_name(func, found)
    return None if found == given else found


def _fitted(
    parameters: Sequence[Parameter], count: int, keywords: tuple[str, ...]
) -> tuple[int, Binding] | None:
    """Binds the call by one overload. Also gives the number of keywords that this overload does not
    have."""
    names = [each.name for each in parameters]
    known = [key if key in names else _NUMPY_NAMES.get(key, key) for key in keywords]
    if "input" in names and "self" not in names:  # as an operator calls its first parameter
        known = ["input" if key == "self" else key for key in known]
    places = {key: at for at, key in enumerate(known, count)}
    required = [each for each in parameters[count:] if each.is_required]
    if set(places) & set(names[:count]) or any(each.name not in places for each in required):
        return None
    order = list(range(count))
    for each in parameters[count:]:
        if each.is_keyword_only or not each.is_required:
            break
        order.append(places.pop(each.name))
    lacking = sum(key not in names for key in places)
    return lacking, Binding((*order, *places.values()), tuple(places))


def _with_factors_by_name(func: Function, binding: Binding) -> Binding:
    positional = len(binding.order) - len(binding.names)
    factors = dict(_FACTORS.get(func.__name__.removesuffix("_"), {}).get(positional, {}))
    if "beta" in factors and hasattr(func, "__objclass__"):  # a method has its tensor first
        factors["beta"] = 1
    rest = [
        value for at, value in enumerate(binding.order[:positional]) if at not in factors.values()
    ]
    moved = [binding.order[at] for at in factors.values()]
    return Binding((*rest, *moved, *binding.order[positional:]), (*factors, *binding.names))


def rebound(
    func: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    if (binding := binding_of(func, args, tuple(kwargs))) is None:
        return args, kwargs
    given = *args, *kwargs.values()
    values, positional = [given[at] for at in binding.order], len(given) - len(binding.names)
    return values[:positional], dict(zip(binding.names, values[positional:], strict=True))


@functools.lru_cache(4096)
def _parsed(parameters: str) -> dict[str, Any]:
    pairs = (word.partition("=")[::2] for word in parameters.split())
    return {name: ast.literal_eval(default or "None") for name, default in pairs}


def peeked(parameters: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Some of a call's arguments by name, for a rule that passes all of them on to torch.

    `parameters` is as in "input dim=-1 keepdim=False". One with no default is None if it is not
    given.
    """
    defaults = _parsed(parameters)
    named = {name: kwargs[name] for name in defaults if name in kwargs}
    return defaults | dict(zip(defaults, args, strict=False)) | named


def bound(parameters: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """As `peeked`, for a rule that handles each argument itself. It raises for any that it does not
    know."""
    known = _parsed(parameters)
    if unknown := [*map(repr, kwargs.keys() - known.keys()), *map(repr, args[len(known) :])]:
        raise TypeError(
            f"on a ShardedTensor this call takes {', '.join(known)}, and not {unknown[0]}"
        )
    return peeked(parameters, args, kwargs)
