"""ATen's operators: their schemas and tags, and the Python functions that are bound to them."""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Function = Callable[..., Any]
_native: Any = torch._C
_BINDINGS = (
    _native._VariableFunctions, _native._nn, _native._linalg, _native._fft, _native._special,
    _native.TensorBase,
)  # fmt: skip
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType
_ASSIGNING = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_WRITING = {"__setitem__", "__ilshift__", "__irshift__", *(f"__i{name}__" for name in _ASSIGNING)}


class Watching(TorchDispatchMode):
    """A context in which `watch` stands in for every operator."""

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(func, args, kwargs or {})


class ReplacingRandom(Watching):
    """A context in which `draw(operator, *args)` stands in for each that draws random numbers."""

    def __init__(self, draw: Function) -> None:
        super().__init__()
        self._draw = draw

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self._draw(func, *args) if is_random(func) else func(*args, **kwargs)


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """Hides what runs within it from tracers, and from any other `TorchDispatchMode`."""
    is_watched = _native._len_torch_dispatch_stack()
    return _disable_current_modes() if is_watched else contextlib.nullcontext()


def is_property(func: Function) -> bool:
    return getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")


def name_of(func: Function) -> str:
    named = func.__self__ if is_property(func) else func  # type: ignore[attr-defined]
    return getattr(getattr(named, "fget", named), "__name__", type(named).__name__)


def is_in_place(func: Function, kwargs: dict[str, Any]) -> bool:
    """Whether the call writes to its first argument, by torch's naming convention."""
    name = name_of(func).partition(".")[0]
    has_underscore = name.endswith("_") and not name.endswith("__")
    return has_underscore or name in _WRITING or bool(kwargs.get("inplace"))


def functions_of_operator(name: str) -> list[Function]:
    """`torch.ops.aten.name`, and the functions and methods that Python has for it."""
    return [
        f for space in (torch.ops.aten, *_BINDINGS) if callable(f := getattr(space, name, None))
    ]


def equivalents_of(func: Function) -> list[Function]:
    """The other functions that take the arguments of `func`, if that is one of ATen's operators."""
    schemas = _schemas_of_operator(func)
    if not (schemas and is_torchs_own(func)):
        return []
    outs = {x.name for x in schemas[0].arguments if x.is_out} if type(func) is OpOverload else set()
    found = functions_of_operator(schemas[0].name.removeprefix("aten::"))
    return [each for each in found if each is not func] if outs <= {"out"} else []


def call_as(equivalent: Function, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Leaves out two defaults that operators spell out, and that `Tensor.to` does not take."""
    defaults = [
        ("layout", None),
        ("layout", torch.strided),
        ("pin_memory", None),
        ("pin_memory", False),
    ]
    kept = {
        key: x for key, x in kwargs.items() if not any(key == k and x is d for k, d in defaults)
    }
    return equivalent(*args, **kept)


def is_operator(func: Function) -> bool:
    return isinstance(func, OpOverload | OpOverloadPacket)


def takes_out(func: Function) -> bool:
    """Whether `out=` names where the result goes. To a user's function it may mean anything."""
    return is_torchs_own(func) and not is_operator(func)


@functools.lru_cache(4096)
def _tags_of(func: Function) -> list[Any]:
    """The tags of each overload that a call of `func` may come to."""
    if isinstance(func, _NATIVE) and is_torchs_own(func):
        func = getattr(torch.ops.aten, func.__name__, func)
    if isinstance(func, OpOverloadPacket):
        overloads = [getattr(func, name) for name in func.overloads()]
        overloads = [x for x in overloads if _native._dispatch_has_kernel(x.name())]
    else:
        overloads = [func] if isinstance(func, OpOverload) else []
    return [x.tags for x in overloads if not any(each.is_out for each in x._schema.arguments)]


def is_random(func: Function) -> bool:
    return any(torch.Tag.nondeterministic_seeded in tags for tags in _tags_of(func))


def is_pointwise(func: Function) -> bool:
    each = [torch.Tag.pointwise in tags for tags in _tags_of(func)]
    return bool(each) and all(each) and not is_random(func)


def arguments_by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in func._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def writes_first(func: Any) -> bool:
    return bool(func._schema.arguments[0].is_write)


def written_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, by any overload that fits the call. For a function
    that is no operator, none."""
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
    """Whether it is one of torch's functions or ATen's operators, and not a user's."""
    if schemas := _schemas_of_operator(func):
        return bool(schemas[0].name.startswith("aten::"))
    owner = getattr(func, "__objclass__", func)
    return str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"


def _schemas_of_operator(func: Any) -> list[Any]:
    if isinstance(func, OpOverloadPacket):
        return list(func._schemas.values())
    return [func._schema] if isinstance(func, OpOverload) else []


class Parameter(NamedTuple):
    name: str
    is_required: bool
    is_keyword_only: bool


def overloads_of(func: Any) -> list[list[Parameter]]:
    """The parameters of each overload of a native function, method or operator, under their Python
    names. A method's own tensor comes first. A function that torch binds by hand may have none."""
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
