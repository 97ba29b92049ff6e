"""Calls a native function with no Python frame, which would be a fifth of a small collective."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from anyshard import _C
from anyshard._torch.compiler import trace_instead

_F = TypeVar("_F", bound=Callable[..., Any])


class _Frameless(_C.Frameless):
    """Passes for its function with `inspect`, `pickle` and `copy`."""

    __wrapped__: Callable[..., Any]
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType


def frameless(native: Callable[..., Any], order: str) -> Callable[[_F], _F]:
    """For a function that, when eager, only passes its parameters to `native` in this `order`."""

    def decorate(function: _F) -> _F:
        parameters = inspect.signature(function).parameters.values()
        entries = [
            (p.name, order.split().index(p.name), *([] if p.default is p.empty else [p.default]))
            for p in parameters
        ]
        positional = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        result = _Frameless()
        result.__wrapped__ = function
        functools.update_wrapper(result, function)
        trace_instead(result, function)
        _C.connect_frameless(result, function, native, entries, positional)
        return result  # type: ignore[return-value]

    return decorate
