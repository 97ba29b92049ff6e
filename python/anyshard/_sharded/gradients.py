"""Autograd sees only pieces. This labels each gradient that reaches a user's code, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded import copies, pieces, replicas
from anyshard._sharded.registry import no_rule
from anyshard._sharded.rules.moves import reduced
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function
from anyshard._sharded.tensor import ShardedTensor, alias, label, spec_in, spec_or_none
from anyshard._torch import tensors
from anyshard._torch.tensors import as_pieces


def labelled(grad: Any, spec: Spec | None) -> Any:
    """The gradient of a tensor with `spec`, as the user should see it."""
    if grad is None or spec is None:
        return grad
    with as_pieces():
        if grad.requires_grad and _sums(spec):
            # In a second backward, what comes back for this gradient is whole on every rank. The
            # tensor is a partial sum, so only the first rank may pass that on.
            first = all(spec.mesh.coordinates[m] == 0 for m in _sums(spec))
            grad = pieces.AdjointPair.apply(
                grad, Tensor.clone, Tensor.clone if first else torch.zeros_like
            )
        return label(alias(grad if grad.is_sparse else grad.contiguous()), spec.of_gradient())


def _with_origin(x: Any, grad: Any) -> Any:
    """Gives the gradient of `x` an origin that follows from that of `x`, and differs from it."""
    if type(grad) is ShardedTensor:
        grad._origin = x._origin ^ 0xFFFFFFFF
    return grad


def _sums(spec: Spec | None) -> list[int]:
    return [m for m, part in enumerate(spec.parts) if part == "sum"] if spec else []


def piece_of(grad: Any, spec: Spec | None) -> Any:
    """A user's gradient for a tensor with `spec`, as autograd needs it."""
    if not isinstance(grad, Tensor) or (spec is None and type(grad) is not ShardedTensor):
        return grad
    given = grad._spec if spec is None else spec_in(grad, spec.mesh)  # type: ignore[attr-defined]
    wanted = given.with_parts(given.mesh.whole) if spec is None else spec.of_gradient()
    if given.shape != wanted.shape:
        raise RuntimeError(
            f"a tensor of shape {wanted.shape} got a gradient of shape {given.shape}"
        )
    copies.refresh(grad)
    if _C.checks_every_call():
        replicas.compare("backward", [grad], given.mesh)
    with as_pieces():
        return alias(pieces.sum_grad(pieces.redistribute(grad, given, wanted), wanted, _sums(spec)))


def plain_seeds(grads: Sequence[Any]) -> list[Any]:
    """For a backward from plain tensors, which finds no rule however sharded its gradients are."""
    return [piece_of(grad, None) for grad in grads] if tensors.rules_are_on() else list(grads)


def get_grad(func: Function, x: ShardedTensor) -> Any:
    with as_pieces():
        grad = func(x)
        if grad is None or type(grad) is ShardedTensor:
            return grad
        # An optimizer writes to the gradient, so that itself is labelled, and not an alias. It has
        # the strides of x.
        spec = x._spec.of_gradient()
        return _with_origin(
            x, label(grad, spec.viewed(spec.shape, spec.parts, x._spec.global_strides()))
        )


def set_grad(func: Function, x: Any, *given: Any) -> None:
    """Or, with nothing given, deletes it."""
    spec, grad = spec_or_none(x), given[0] if given else None
    if spec is None or spec_or_none(grad) is not spec.of_gradient():
        grad = piece_of(grad, spec)
    with as_pieces():
        func(x, *[grad][: len(given)])


def register_hook(func: Function, x: ShardedTensor, hook: Callable[[Any], Any]) -> Any:
    spec = x._spec
    with as_pieces():
        return func(x, lambda grad: piece_of(hook(labelled(grad, spec)), spec))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _backward(
    outputs: Any, grads: Any, inputs: Any, retain_graph: bool | None, **options: bool
) -> tuple[Any, ...]:
    outputs = _as_tuple(outputs)
    copies.refresh(*outputs)
    roots, seeds = [], []
    for y, grad in zip(
        outputs, [None] * len(outputs) if grads is None else _as_tuple(grads), strict=True
    ):
        if type(y) is ShardedTensor and y._spec.of_gradient().partial:
            y = reduced(y)  # how its terms share the gradient depends on their values
        if grad is None:
            if math.prod(y.shape) != 1 or not y.is_floating_point():
                raise RuntimeError("grad can be implicitly created only for real scalar outputs")
            grad = torch.ones(y.shape, dtype=y.dtype, device=y.device)
        roots.append(y)
        seeds.append(piece_of(grad, spec_or_none(y)))
    keep_graph = options["create_graph"] if retain_graph is None else retain_graph
    inputs = () if inputs is None else _as_tuple(inputs)
    return tensors.run_backward(roots, seeds, inputs, keep_graph=keep_graph, **options)


def backward(
    func: Function, outputs: Any, gradient: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, inputs: Any = None, grad_tensors: Any = None,
) -> None:  # fmt: skip
    grads = grad_tensors if gradient is None else gradient
    options = {"create_graph": create_graph, "allow_unreachable": True, "accumulate_grad": True}
    _backward(outputs, grads, inputs, retain_graph, **options)


def grad(func: Function, outputs: Any, inputs: Any, **given: Any) -> tuple[Any, ...]:
    if given["is_grads_batched"]:
        no_rule(func, "for batched gradients", "Ask for one gradient at a time.")
    grads = _backward(
        outputs, given["grad_outputs"], inputs, given["retain_graph"],
        create_graph=given["create_graph"], allow_unreachable=given["allow_unused"],
        accumulate_grad=False,
    )  # fmt: skip
    return tuple(
        torch.zeros_like(x, requires_grad=given["create_graph"])
        if grad is None and given["materialize_grads"]
        else _with_origin(x, labelled(grad, spec_or_none(x)))
        for grad, x in zip(grads, inputs, strict=True)
    )
