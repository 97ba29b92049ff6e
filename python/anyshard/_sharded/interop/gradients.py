"""Autograd sees only pieces. This labels each gradient that reaches a user's code, and back."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _C
from anyshard._sharded.core import copies, origins, pieces, replicas
from anyshard._sharded.core.moves import reduced, to_spec
from anyshard._sharded.core.registry import no_rule
from anyshard._sharded.core.spec import Spec
from anyshard._sharded.core.tensor import (
    ShardedTensor,
    alias,
    label,
    sharded_in,
    spec_in,
    spec_or_none,
)
from anyshard._torch import tensors
from anyshard._torch.dispatching import Function
from anyshard._torch.tensors import as_pieces


def labelled(grad: Any, spec: Spec | None) -> Any:
    """The gradient of a tensor with `spec`, as the user should see it."""
    if grad is None or spec is None:
        return grad
    with as_pieces():
        if grad.requires_grad and _sums(spec):
            # In a second backward, this gradient's own gradient is whole on every rank. It goes on
            # to a partial sum, so only the first rank may keep it.
            own = spec.of_gradient()
            terms = own.with_parts([p or spec.parts[m] for m, p in enumerate(own.parts)])
            grad = pieces.by_plan(grad.to_dense(), (own, own), (own, terms))
        result = label(alias(grad if grad.is_sparse else grad.contiguous()), spec.of_gradient())
    _C.set_origin(result, _C.origin_of_backward(spec.mesh.native))
    return result


def _digest_of_gradient(x: ShardedTensor) -> _C.Origin:
    """An origin for the gradient of `x`: equal on ranks where x's is, but unlike x's own."""
    return origins.new(x._spec.mesh, origins.of(x).digest ^ 0xFFFFFFFF)


def _sums(spec: Spec | None) -> list[int]:
    return [m for m, part in enumerate(spec.parts) if part == "sum"] if spec else []


def _placed(grad: Any, spec: Spec | None) -> ShardedTensor:
    """A user's gradient, in the layout that it has for a tensor with `spec`, or for a plain one."""
    given = grad._spec if spec is None else spec_in(grad, spec.mesh)
    wanted = given.with_parts(given.mesh.whole) if spec is None else spec.of_gradient()
    if given.shape != wanted.shape:
        raise RuntimeError(
            f"a tensor of shape {wanted.shape} got a gradient of shape {given.shape}"
        )
    copies.refresh(grad)
    if _C.checks_every_call():
        replicas.compare("backward", [grad], given.mesh)
    if type(grad) is not ShardedTensor and wanted.replicated:
        return origins.adopted(alias(grad), wanted, "a gradient")
    return to_spec(grad, wanted)  # type: ignore[no-any-return]


def _bare(placed: ShardedTensor, spec: Spec | None) -> Tensor:
    with as_pieces():
        return alias(pieces.sum_grad(placed, placed._spec, _sums(spec)))


def _with_digest(origin: _C.Origin) -> _C.Origin:
    return origin.with_digest("backward", origin.shared_dims)


def piece_of(grad: Any, spec: Spec | None) -> Any:
    """A user's gradient for a tensor with `spec`, as autograd needs it. Within a backward, its
    origin enters the pass."""
    if not isinstance(grad, Tensor) or (spec is None and type(grad) is not ShardedTensor):
        return grad
    placed = _placed(grad, spec)
    running = _C.origin_of_backward(placed._spec.mesh.native)
    _with_digest(origins.of(placed).joined([running])).enter_backward()
    return _bare(placed, spec)


def plain_seeds(grads: Sequence[Any]) -> list[Any]:
    """Gathers the gradients for `plain.backward(sharded)`, a call that torch gives to no rule."""
    return [piece_of(grad, None) for grad in grads] if tensors.rules_are_on() else list(grads)


def get_grad(func: Function, x: ShardedTensor) -> Any:
    with as_pieces():
        grad = func(x)
    if grad is None:
        return None
    if type(grad) is not ShardedTensor:
        # An optimizer writes to the gradient, so that itself is labelled, and not an alias. It has
        # the strides of x.
        spec = x._spec.of_gradient()
        label(grad, spec.viewed(spec.shape, spec.parts, x._spec.global_strides()))
        _C.set_origin(grad, _digest_of_gradient(x))
    _C.link_gradient(x, grad, x._spec.mesh.native)
    return grad


def set_grad(func: Function, x: Any, *given: Any) -> None:
    """`x.grad = given[0]`, or with nothing given, `del x.grad`."""
    spec, grad = spec_or_none(x), given[0] if given else None
    if spec is None:
        grad = piece_of(grad, None)
    elif isinstance(grad, Tensor) and spec_or_none(grad) is not spec.of_gradient():
        placed = _placed(grad, spec)
        _C.share_origin(grad := label(_bare(placed, spec), placed._spec), placed)
    with as_pieces():
        func(x, *[grad][: len(given)])
    if spec is not None:
        _C.unlink_gradient(x)
        if grad is not None:
            _C.link_gradient(x, grad, spec.mesh.native)


def retain_grad(func: Function, x: ShardedTensor) -> None:
    with as_pieces():
        is_new = not (x.is_leaf or x.retains_grad)
        func(x)
    if is_new:
        _C.follow_gradient(x, x._spec.mesh.native)


def with_labels(hook: Callable[[Any], Any], spec: Spec) -> Callable[[Any], Any]:
    """A hook that has labels already gets the new spec in place of its old one."""
    is_labelled = isinstance(hook, partial) and hook.func is _call_hook
    return partial(_call_hook, hook.args[0] if is_labelled else hook, spec)  # type: ignore[attr-defined]


def _call_hook(hook: Callable[[Any], Any], spec: Spec, grad: Tensor | None) -> Any:
    """A fully sharded parameter that no rank has used gets None."""
    return None if grad is None else piece_of(hook(labelled(grad, spec)), spec)


def register_hook(func: Function, x: ShardedTensor, hook: Callable[[Any], Any]) -> Any:
    with as_pieces():
        return func(x, with_labels(hook, x._spec))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _start(y: ShardedTensor, grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The piece that backward starts from, and its gradient. Adds their origins to the pass."""
    origin = origins.of(y)
    if grad is not None:
        placed = _placed(grad, y._spec)
        of_seed, grad = origins.of(placed), _bare(placed, y._spec)
        origin = origin.joined([of_seed.with_digest("backward", origin.shared_dims)])
    # Compare the origin now where backward may have no collective to do so: from a replicated loss,
    # which one rank may later log alone, and from a Partial, whose gradient is whole on each rank.
    is_seeded_whole = grad is not None and origin.spanned & ~y._spec.of_gradient().spanned
    if is_seeded_whole or (origin.spanned and not y._spec.spanned):
        origins.compare(origin, y._spec.mesh, origin.open_values, "backward")
    with as_pieces(), torch.enable_grad():
        root = alias(y)
    if root.requires_grad:
        _with_digest(origin).watch_gradient(root, 0, "backward", None)
    return root, grad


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
            y = reduced(y)  # the gradient of a maximum goes to the winning term, so find that first
        if grad is None and (math.prod(y.shape) != 1 or not y.is_floating_point()):
            raise RuntimeError("grad can be implicitly created only for real scalar outputs")
        root, seed = _start(y, grad) if type(y) is ShardedTensor else (y, piece_of(grad, None))
        roots.append(root)
        seeds.append(torch.ones_like(root) if seed is None else seed)
    keep_graph = options["create_graph"] if retain_graph is None else retain_graph
    inputs = () if inputs is None else _as_tuple(inputs)
    return tensors.run_backward(roots, seeds, inputs, keep_graph=keep_graph, **options)


def backward(
    func: Function, outputs: Any, gradient: Any = None, retain_graph: bool | None = None,
    create_graph: bool = False, inputs: Any = None, grad_tensors: Any = None,
) -> None:  # fmt: skip
    grads = grad_tensors if gradient is None else gradient
    options = {"create_graph": create_graph, "allow_unreachable": True, "accumulate_grad": True}
    for x in sharded_in(inputs):
        if x.requires_grad:
            x.retain_grad()  # the engine does so too, but would give the gradient no origin
    _backward(outputs, grads, inputs, retain_graph, **options)


def grad(func: Function, outputs: Any, inputs: Any, **given: Any) -> tuple[Any, ...]:
    if given["is_grads_batched"]:
        no_rule(func, "for batched gradients", "Ask for one gradient at a time.")
    if not all(isinstance(x, Tensor) for x in inputs):
        no_rule(func, "for a GradientEdge, whose layout is not known", "Pass the tensor itself.")
    found: dict[int, _C.Origin] = {}

    def note_origin(x: ShardedTensor, _: Tensor) -> None:
        found[id(x)] = _C.origin_of_backward(x._spec.mesh.native)

    with contextlib.ExitStack() as hooks:
        with as_pieces():
            for x in (x for x in sharded_in(inputs) if x.requires_grad):
                hooks.enter_context(x.register_hook(partial(note_origin, x)))
        grads = _backward(
            outputs, given["grad_outputs"], inputs, given["retain_graph"],
            create_graph=given["create_graph"], allow_unreachable=given["allow_unused"],
            accumulate_grad=False,
        )  # fmt: skip

    def result(grad: Any, x: Any) -> Any:
        if grad is None and given["materialize_grads"]:
            return torch.zeros_like(x, requires_grad=given["create_graph"])
        if grad is not None and type(x) is ShardedTensor:
            grad = labelled(grad, x._spec)
            _C.set_origin(grad, _digest_of_gradient(x).joined([found[id(x)]]))
        return grad

    return tuple(map(result, grads, inputs))
