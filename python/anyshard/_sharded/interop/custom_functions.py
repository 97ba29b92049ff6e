"""Gives the backward of a custom `autograd.Function` labelled gradients.

`Function.apply` bypasses `__torch_function__`, so its backward would get bare pieces, and then
`g - g.mean()` would be silently wrong. After a call that took or gave a ShardedTensor, that call's
`ctx` becomes a `Labelling` one. No other call or context, and no Function's class, is changed.
"""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function

from anyshard import _C
from anyshard._sharded.core import origins
from anyshard._sharded.core.mesh import on_first_mesh
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import ShardedTensor, alias, label, spec_or_none
from anyshard._sharded.interop.gradients import labelled, piece_of
from anyshard._torch import patches, tensors
from anyshard._torch.compiler import never_compile

_Specs = list[Spec | None]
_writing = threading.local()  # holds a ctx from its mark_dirty until its apply has returned


def _each(convert: Callable[[Any, Any], Any], values: Any, specs: _Specs) -> tuple[Any, ...]:
    values = values if isinstance(values, tuple | list) else (values,)
    return tuple(map(convert, values, specs + [None] * len(values)))


def _relabelled(x: Any, spec: Spec | None) -> Any:
    with tensors.as_pieces():  # a saved result comes back as a new tensor
        return x if spec is None or type(x) is ShardedTensor else label(alias(x), spec)


def _remembering(x: Any) -> Callable[[Any], Any]:
    if type(x) is not ShardedTensor:
        return lambda again: again
    spec, origin = x._spec, origins.of(x)

    def restore(again: Any) -> Any:
        if type(again) is not ShardedTensor:
            _C.set_origin(label(again, spec), origin)
        return again

    return restore


class Labelling:
    """A mixin for the class of `ctx`. The engine runs backward by `apply` or `apply_boxed`."""

    __slots__ = ()

    def apply(self: Any, *grads: Any) -> Any:
        result = super().apply(*_each(labelled, grads, self._output_specs))  # type: ignore[misc]
        return _each(piece_of, result, self._input_specs)

    def apply_boxed(self: Any, grads: list[Any]) -> Any:
        grads[:] = _each(labelled, grads, self._output_specs)
        return _each(piece_of, super().apply_boxed(grads), self._input_specs)  # type: ignore[misc]

    @property
    def saved_tensors(self) -> Any:
        return _each(_relabelled, super().saved_tensors, getattr(self, "_saved_specs", []))  # type: ignore[misc]

    def register_hook(self: Any, hook: Any) -> Any:  # a module's backward hooks come this way
        ins, outs = self._tensor_specs, self._output_specs

        def labelled_hook(grad_inputs: Any, grad_outputs: Any) -> Any:
            result = hook(_each(labelled, grad_inputs, ins), _each(labelled, grad_outputs, outs))
            return result and _each(piece_of, result, ins)

        return super().register_hook(labelled_hook)  # type: ignore[misc]

    def register_prehook(self: Any, hook: Any) -> Any:
        outs = self._output_specs

        def labelled_hook(grad_outputs: Any) -> Any:
            result = hook(_each(labelled, grad_outputs, outs))
            return result and _each(piece_of, result, outs)

        return super().register_prehook(labelled_hook)  # type: ignore[misc]


@never_compile
def _after_apply(function: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
    kind = tensors.context_class(function)
    outputs = result if isinstance(result, tuple) else [result]
    # After a write to a view, the result's grad_fn is a node that wraps the context.
    nodes = vars(_writing).pop("ctx", None), *(getattr(y, "grad_fn", None) for y in outputs)
    ctx: Any = next((node for node in nodes if type(node) is kind), None)
    if ctx is None:  # nothing needs a gradient
        return
    if kwargs:
        takes_ctx = function.setup_context is Function.setup_context
        names = list(inspect.signature(function.forward).parameters)[takes_ctx:]
        args += tuple(map(kwargs.get, names[len(args) :]))
    ctx._input_specs = [spec_or_none(x) for x in args]
    ctx._tensor_specs = [spec_or_none(x) for x in args if isinstance(x, Tensor)]
    ctx._output_specs = [spec_or_none(y) for y in outputs]
    if "_labelling" not in vars(kind):
        kind._labelling = type(kind.__name__, (Labelling, kind), {})
    ctx.__class__ = kind._labelling


@never_compile
def _note_saved(ctx: Any, saved: tuple[Any, ...]) -> Any:
    ctx._saved_specs = [spec_or_none(x) for x in saved]
    return NotImplemented


@never_compile
def _note_writing(ctx: Any, _: object) -> Any:
    _writing.ctx = ctx
    return NotImplemented


on_first_mesh.append(lambda: patches.watch_functions(_after_apply, _note_saved, _note_writing))
on_first_mesh.append(lambda: patches.keep_inputs_of_checkpoints(_remembering))
