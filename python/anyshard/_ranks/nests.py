"""Dicts, lists and tuples of tensors, taken apart for a gather and put together again.

A nest's skeleton is its Python literal with `...` for each leaf. Dicts are walked in the order of
their keys' text, so ranks that filled theirs in different orders still match.
"""

import ast
import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any


def flatten(nest: Any) -> tuple[str, list[str], list[Any]]:
    """The skeleton, and the leaves' names and values."""
    names, leaves = [], []

    def walk(node: Any, name: str) -> str:
        if isinstance(node, Mapping):
            items = (f"{k!r}: {walk(node[k], f'{name}[{k!r}]')}" for k in sorted(node, key=repr))
            return f"{{{', '.join(items)}}}"
        if isinstance(node, list | tuple):
            inside = ", ".join(walk(item, f"{name}[{i}]") for i, item in enumerate(node))
            return (
                f"[{inside}]" if isinstance(node, list) else f"({inside}{',' * (len(node) == 1)})"
            )
        names.append(name)
        leaves.append(node)
        return "..."

    return walk(nest, "x"), names, leaves


def outline(nest: Any) -> Any:
    """New containers of the same types and order, without the leaves. The caller may change its own
    before an asynchronous call ends."""
    return _filled(nest, iter(lambda: None, ...))


def rebuild(own_outline: Any, skeleton: str, leaves: list[Any]) -> Any:
    """A rank that passed no nest has no outline, and gets plain containers."""
    if own_outline is None:
        try:
            own_outline = ast.literal_eval(skeleton)
        except (ValueError, SyntaxError):
            raise TypeError(
                f"this rank passed no nest, and cannot make the other ranks' keys from their text: "
                f"{skeleton}. Pass a nest with the same keys, and None for each tensor."
            ) from None
    return _filled(own_outline, iter(leaves))


def _filled(node: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(node, Mapping):
        values = {key: _filled(node[key], leaves) for key in sorted(node, key=repr)}
        result = copy.copy(node) if isinstance(node, MutableMapping) else dict(node)
        for key, value in values.items():
            result[key] = value
        return result
    if isinstance(node, list | tuple):
        items = [_filled(item, leaves) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    return next(leaves)
