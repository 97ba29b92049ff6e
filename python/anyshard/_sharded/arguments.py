"""A call's arguments by name, for rules that a row of the table describes."""

import ast
from typing import Any

from anyshard._sharded.caches import cached

# Torch's native functions also take NumPy's names.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "self": "input"}


@cached
def _parsed(parameters: str) -> dict[str, Any]:
    pairs = (word.partition("=")[::2] for word in parameters.split())
    return {name: ast.literal_eval(default or "None") for name, default in pairs}


def bound(parameters: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`parameters` is as in "input dim=-1 keepdim=False". One with no default may be None."""
    defaults = _parsed(parameters)
    named = {key if key in defaults else _ALIASES.get(key, key): kwargs[key] for key in kwargs}
    return defaults | dict(zip(defaults, args, strict=False)) | named
