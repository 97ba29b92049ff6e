"""Autograd sees only pieces. This labels each gradient that reaches a user's code, and back."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _private
from anyshard._private import as_pieces
from anyshard._sharded import moving, placing
from anyshard._sharded.mesh import on_first_mesh
from anyshard._sharded.registry import ALWAYS, Function, no_rule, rule
from anyshard._sharded.spec import Spec
from anyshard._sharded.tensor import ShardedTensor, alias, label, spec_in


def _spec_or_none(x: Any) -> Spec | None:
    return x._spec if type(x) is ShardedTensor else None


def _labelled(grad: Any, spec: Spec | None) -> Any:
    """The gradient of a tensor with `spec`, as the user should see it."""
    if grad is None or spec is None:
        return grad
    with as_pieces():
        if grad.requires_grad and _sums(spec):
            # A gradient's own gradient lies as the tensor does, and that is in terms.
            first = all(spec.mesh.coordinates[m] == 0 for m in _sums(spec))
            grad = moving.Linear.apply(
                grad, Tensor.clone, Tensor.clone if first else torch.zeros_like
            )
        return label(alias(grad.contiguous()), spec.of_gradient())


def _sums(spec: Spec | None) -> list[int]:
    return [m for m, part in enumerate(spec.parts) if part == "sum"] if spec else []


def _piece(grad: Any, spec: Spec | None) -> Any:
    """A user's gradient for a tensor with `spec`, as autograd needs it."""
    if not isinstance(grad, Tensor) or (spec is None and type(grad) is not ShardedTensor):
        return grad
    given = grad._spec if spec is None else spec_in(grad, spec.mesh)  # type: ignore[attr-defined]
    wanted = given.with_parts(given.mesh.whole) if spec is None else spec.of_gradient()
    if given.shape != wanted.shape:
        raise RuntimeError(
            f"a tensor of shape {wanted.shape} got a gradient of shape {given.shape}"
        )
    with as_pieces():
        return alias(moving.sum_grad(moving.move(grad, given, wanted), wanted, _sums(spec)))


@rule("Tensor.grad Tensor._grad", ALWAYS, listed=False)
def _get_grad(func: Function, x: ShardedTensor) -> Any:
    with as_pieces():
        grad = func(x)
        if grad is None or type(grad) is ShardedTensor:
            return grad
        # It is the gradient itself, since an optimizer writes to it, so it keeps its strides.
        spec = x._spec.of_gradient()
        return label(grad, spec.viewed(spec.shape, spec.parts, x._spec.global_strides()))


def _set_grad(func: Function, x: Any, grad: Any) -> None:
    spec = _spec_or_none(x)
    if spec is None or _spec_or_none(grad) is not spec.of_gradient():
        grad = _piece(grad, spec)
    with as_pieces():
        func(x, grad)


ALWAYS[Tensor.grad.__set__] = ALWAYS[Tensor._grad.__set__] = _set_grad  # type: ignore[union-attr]


@rule("Tensor.register_hook", ALWAYS, listed=False)
def _register_hook(func: Function, x: ShardedTensor, hook: Callable[[Any], Any]) -> Any:
    spec = x._spec
    with as_pieces():
        return func(x, lambda grad: _piece(hook(_labelled(grad, spec)), spec))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _backward(
    outputs: Any, grads: Any, inputs: Any, retain_graph: bool | None, **options: bool
) -> tuple[Any, ...]:
    outputs = _as_tuple(outputs)
    roots, seeds = [], []
    for y, grad in zip(
        outputs, [None] * len(outputs) if grads is None else _as_tuple(grads), strict=True
    ):
        if type(y) is ShardedTensor and y._spec.of_gradient().partial:
            y = placing.reduced(y)  # how its terms share the gradient depends on their values
        if grad is None:
            if math.prod(y.shape) != 1 or not y.is_floating_point():
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            grad = torch.ones(y.shape, dtype=y.dtype, device=y.device)
        roots.append(y)
        seeds.append(_piece(grad, _spec_or_none(y)))
    keep_graph = options["create_graph"] if retain_graph is None else retain_graph
    inputs = () if inputs is None else _as_tuple(inputs)
    return _private.run_backward(roots, seeds, inputs, keep_graph=keep_graph, **options)


@rule("Tensor.backward autograd.backward", ALWAYS, listed=False)
def _accumulate(
    func: Function, tensors: Any, gradient: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, inputs: Any = None, grad_tensors: Any = None,
) -> None:  # fmt: skip
    grads = grad_tensors if gradient is None else gradient
    _backward(
        tensors,
        grads,
        inputs,
        retain_graph,
        create_graph=create_graph,
        allow_unreachable=True,
        accumulate_grad=True,
    )


@rule("autograd.grad", ALWAYS, listed=False)
def _grad(func: Function, outputs: Any, inputs: Any, **given: Any) -> tuple[Any, ...]:
    if given["is_grads_batched"]:
        no_rule(func, "for batched gradients")
    grads = _backward(
        outputs, given["grad_outputs"], inputs, given["retain_graph"],
        create_graph=given["create_graph"], allow_unreachable=given["allow_unused"],
        accumulate_grad=False,
    )  # fmt: skip
    return tuple(
        torch.zeros_like(x, requires_grad=given["create_graph"])
        if grad is None and given["materialize_grads"]
        else _labelled(grad, _spec_or_none(x))
        for grad, x in zip(grads, inputs, strict=True)
    )


def _each(
    convert: Callable[[Any, Any], Any], values: Any, specs: list[Spec | None]
) -> tuple[Any, ...]:
    padded = specs + [None] * len(values)
    return tuple(convert(value, spec) for value, spec in zip(values, padded, strict=False))


def _teach_custom_functions() -> None:
    """`Function.apply` bypasses `__torch_function__`, so its backward would get bare pieces.

    Then `g - g.mean()` would be silently wrong. These wrappers change nothing for a call that has
    no ShardedTensor among its inputs or results.
    """
    base, context = _private.FUNCTION_BASE, _private.CONTEXT
    save, saved, add_hook = context.save_for_backward, context.saved_tensors, context.register_hook

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = super(base, cls).apply(*args, **kwargs)
        outputs = result if type(result) is tuple else (result,)
        if ShardedTensor in map(type, (*args, *outputs)) and _private.rules_are_on():
            for y in outputs:
                if isinstance(y, Tensor) and isinstance(ctx := y.grad_fn, cls._backward_cls):
                    ctx._input_specs = [_spec_or_none(x) for x in args]
                    ctx._tensor_specs = [_spec_or_none(x) for x in args if isinstance(x, Tensor)]
                    ctx._output_specs = [_spec_or_none(y) for y in outputs]
                    break
        return result

    def labelling(backward: Function, boxed: bool) -> Function:
        @functools.wraps(backward)
        def wrapper(ctx: Any, *grads: Any) -> Any:
            if not hasattr(ctx, "_output_specs"):
                return backward(ctx, *grads)
            grads = _each(_labelled, grads[0] if boxed else grads, ctx._output_specs)
            result = backward(ctx, list(grads)) if boxed else backward(ctx, *grads)
            return _each(_piece, result if type(result) is tuple else (result,), ctx._input_specs)

        return wrapper

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        if ShardedTensor in map(type, tensors):
            ctx._saved_specs = [_spec_or_none(x) for x in tensors]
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
            result = hook(_each(_labelled, grad_inputs, ins), _each(_labelled, grad_outputs, outs))
            return result and _each(_piece, result, ins)

        return add_hook(ctx, labelled_hook)

    base.apply = classmethod(apply)
    context.apply = labelling(context.apply, boxed=False)
    context.apply_boxed = labelling(context.apply_boxed, boxed=True)
    context.save_for_backward = save_for_backward
    context.saved_tensors = property(saved_tensors)
    context.register_hook = register_hook


on_first_mesh += [_teach_custom_functions, lambda: _private.hide_from_dynamo(ShardedTensor)]
