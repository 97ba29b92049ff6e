"""Makes the same calls of torch with their arguments by name, as torch's or as NumPy's."""

import contextlib
import functools
import inspect

import torch
from torch.overrides import TorchFunctionMode

SPELLINGS = ("position", "name", "numpy")
_NUMPY = {"dim": "axis", "keepdim": "keepdims", "input": "x1", "other": "x2"}


class _OnlyParsed(TorchFunctionMode):
    """Torch has parsed a call by the time that it comes here."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return None


def torch_accepts(func, args, kwargs):
    try:
        with _OnlyParsed():
            func(*args, **kwargs)
    except TypeError:
        return False
    return True


@functools.cache
def names_of(func):
    """Of the positional parameters, for each of the operator's schemas."""
    name = getattr(func, "__name__", "")
    if name.startswith("__") or not (inspect.isbuiltin(func) or inspect.ismethoddescriptor(func)):
        return []  # a Python function has bound its arguments already
    return [
        ["input" if each.name == "self" else each.name for each in schema.arguments]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    ]


class Respelled(TorchFunctionMode):
    """Names as many arguments as torch takes by name, and gives them in reverse order."""

    def __init__(self, numpy):
        super().__init__()
        self.renamed, self.count = _NUMPY if numpy else {}, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_method = inspect.ismethoddescriptor(func)
        for kept in range(is_method, len(args) + 1):
            for names in names_of(func):
                if len(names) < len(args) or kwargs.keys() & names[: len(args)]:
                    continue
                if is_method and "input" in names:
                    names = ["input", *(name for name in names if name != "input")]
                given = dict(zip(names[kept:], args[kept:], strict=False)) | kwargs
                named = {self.renamed.get(key, key): given[key] for key in reversed(given)}
                if named and torch_accepts(func, args[:kept], named):
                    self.count += 1
                    return func(*args[:kept], **named)
        return func(*args, **kwargs)


def spelled(spelling):
    return contextlib.nullcontext() if spelling == "position" else Respelled(spelling == "numpy")
