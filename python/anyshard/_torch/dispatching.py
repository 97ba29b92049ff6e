"""ATen's operators: their schemas, and a program as the calls of them that it makes."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watching(TorchDispatchMode):
    """A context in which `watch` stands in for every operator."""

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(func, args, kwargs or {})


def arguments_by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def writes_first(func: Any) -> bool:
    return bool(func._schema.arguments[0].is_write)


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator writes to, by the schema of any overload that has room for them all.
    For any other function, none."""
    written = []
    for schema in _schemas_of_operator(func):
        by_position = [x.name for x in schema.arguments if not x.kwarg_only]
        given = {**dict(zip(by_position, args, strict=False)), **kwargs}
        needed = {x.name for x in schema.arguments if not x.has_default_value()}
        if len(args) <= len(by_position) and needed <= {*given} <= {
            x.name for x in schema.arguments
        }:
            written += [given.get(each.name) for each in schema.arguments if each.is_write]
    return written


def is_torchs_own(func: Any) -> bool:
    """Unlike a user's function or operator, it counts a version for whatever it writes."""
    if schemas := _schemas_of_operator(func):
        return bool(schemas[0].name.startswith("aten::"))
    owner = getattr(func, "__objclass__", func)
    return str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"


def _schemas_of_operator(func: Any) -> list[Any]:
    if isinstance(func, torch._ops.OpOverloadPacket):
        return list(func._schemas.values())
    return [func._schema] if isinstance(func, torch._ops.OpOverload) else []


class Parameter(NamedTuple):
    name: str
    is_required: bool
    is_keyword_only: bool


def overloads_of(func: Any) -> list[list[Parameter]]:
    """Of a native function, method or operator, with the names that Python's callers use. A method's
    own tensor comes first. Those that torch binds by hand may have none."""
    is_method = isinstance(func, types.MethodDescriptorType)
    is_function = isinstance(func, types.BuiltinFunctionType)
    schemas = _schemas_of_operator(func)
    if is_method or is_function:
        schemas = torch._C._jit_get_schemas_for_operator(f"aten::{func.__name__}")
    overloads = []
    # TorchScript adds overloads for numbers and lists, whose parameters are called `a` and `b`.
    for schema in (s for s in schemas if any("Tensor" in str(x.type) for x in s.arguments)):
        arguments = sorted(schema.arguments, key=lambda x: not (is_method and x.name == "self"))
        parameters = [
            Parameter(
                "input" if is_function and (x.name, str(x.type)) == ("self", "Tensor") else x.name,
                not x.has_default_value() and not x.is_out,
                x.kwarg_only,
            )
            for x in arguments
        ]
        overloads.append(parameters)
    return overloads
