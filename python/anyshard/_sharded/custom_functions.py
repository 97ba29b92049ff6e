"""Gives the backward of a custom `autograd.Function` labelled gradients.

`Function.apply` bypasses `__torch_function__`, so its backward would get bare pieces, and then
`g - g.mean()` would be silently wrong. These wrappers change nothing for a call that has no
ShardedTensor among its inputs or results.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard import _private
from anyshard._private import as_pieces
from anyshard._sharded.gradients import labelled, piece_of, spec_or_none
from anyshard._sharded.mesh import on_first_mesh
from anyshard._sharded.registry import Function
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, alias, label

_starting = threading.local()  # .ctx, from when `apply` makes it until it calls `forward`


def _start(ctx: Any) -> None:
    """`apply` itself cannot be wrapped: it is native, and programs keep it bound under a name."""
    function = _private.function_of(ctx)
    if not getattr(function.forward, "_notes_specs", False):
        given = inspect.getattr_static(function, "forward")
        if isinstance(given, classmethod):
            function.forward = classmethod(_noting_specs(given.__func__))
        else:
            function.forward = staticmethod(_noting_specs(function.forward))
    _starting.ctx = ctx


def _noting_specs(forward: Function) -> Function:
    # cloudpickle copies this along with a class from a user's script, so it names no global that
    # cannot be pickled.
    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        ctx = _take_context()
        result = forward(*args, **kwargs)
        _note_specs(ctx, (*args, *kwargs.values()), result)
        return result

    wrapper._notes_specs = True  # type: ignore[attr-defined]
    return _private.inline_only(wrapper, recursive=False)


@_private.inline_only
def _take_context() -> Any:
    return vars(_starting).pop("ctx", None)


@_private.inline_only
def _note_specs(ctx: Any, given: tuple[Any, ...], result: Any) -> None:
    outputs = result if isinstance(result, tuple) else (result,)
    if ctx and ShardedTensor in map(type, (*given, *outputs)) and _private.rules_are_on():
        inputs = given[len(given) - len(ctx.needs_input_grad) :]
        ctx._input_specs = [spec_or_none(x) for x in inputs]
        ctx._tensor_specs = [spec_or_none(x) for x in inputs if isinstance(x, Tensor)]
        ctx._output_specs = [spec_or_none(y) for y in outputs]


def _each(
    convert: Callable[[Any, Any], Any], values: Any, specs: list[Spec | None]
) -> tuple[Any, ...]:
    padded = specs + [None] * len(values)
    return tuple(convert(value, spec) for value, spec in zip(values, padded, strict=False))


def _wrap_contexts() -> None:
    context = _private.CONTEXT
    save, saved, add_hook = context.save_for_backward, context.saved_tensors, context.register_hook

    def labelling(backward: Function, boxed: bool) -> Function:
        @functools.wraps(backward)
        def wrapper(ctx: Any, *grads: Any) -> Any:
            if not hasattr(ctx, "_output_specs"):
                return backward(ctx, *grads)
            grads = _each(labelled, grads[0] if boxed else grads, ctx._output_specs)
            result = backward(ctx, list(grads)) if boxed else backward(ctx, *grads)
            return _each(piece_of, result if type(result) is tuple else (result,), ctx._input_specs)

        return wrapper

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        if ShardedTensor in map(type, tensors):
            ctx._saved_specs = [spec_or_none(x) for x in tensors]
        save(ctx, *tensors)

    def relabelled(x: Any, spec: Spec | None) -> Any:
        with as_pieces():  # a saved result comes back as a new tensor
            return x if spec is None or type(x) is ShardedTensor else label(alias(x), spec)

    def saved_tensors(ctx: Any) -> Any:
        specs = getattr(ctx, "_saved_specs", None)
        return _each(relabelled, saved.__get__(ctx), specs) if specs else saved.__get__(ctx)

    def register_hook(ctx: Any, hook: Function) -> Any:  # a module's backward hooks come this way
        if not hasattr(ctx, "_output_specs"):
            return add_hook(ctx, hook)
        ins, outs = ctx._tensor_specs, ctx._output_specs

        def labelled_hook(grad_inputs: Any, grad_outputs: Any) -> Any:
            result = hook(_each(labelled, grad_inputs, ins), _each(labelled, grad_outputs, outs))
            return result and _each(piece_of, result, ins)

        return add_hook(ctx, labelled_hook)

    context.__init__ = _private.inline_only(_start)
    context.apply = labelling(context.apply, boxed=False)
    if hasattr(context, "apply_boxed"):  # torch 2.11 has none
        context.apply_boxed = labelling(context.apply_boxed, boxed=True)
    context.save_for_backward = save_for_backward
    context.saved_tensors = property(saved_tensors)
    context.register_hook = register_hook


on_first_mesh += [_wrap_contexts, lambda: _private.hide_from_dynamo(ShardedTensor)]
