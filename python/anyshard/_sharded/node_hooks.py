"""Hooks on autograd's nodes, which see the gradients of pieces, are right or refused.

A node is marked when `grad_fn` gives it out, or `next_functions` of a marked one does. Its class
then gets methods that look for the mark. All other nodes behave as before.
"""

from collections.abc import Callable
from typing import Any

from anyshard import _C
from anyshard._errors import NoRuleError
from anyshard._sharded.custom_functions import Labelling
from anyshard._sharded.gradients import labelled, piece_of
from anyshard._sharded.mesh import on_first_mesh
from anyshard._sharded.spec import Spec
from anyshard._sharded.step import Function
from anyshard._sharded.tensor import ShardedTensor, spec_or_none
from anyshard._torch import tensors
from anyshard._torch.compiler import never_compile
from anyshard._torch.tensors import as_pieces

# In a node's `metadata`: the spec of its one result, or _PLAIN, or None where that is not known.
_MARK, _PLAIN = "anyshard", "plain"
_guarded: set[type] = set()


def grad_fn(func: Function, x: ShardedTensor) -> Any:
    with as_pieces():
        node = func(x)
    return node and mark(node, x._spec)


def mark(node: Any, spec: Spec | None = None) -> Any:
    if not isinstance(node, tensors.LEAF_NODE):  # a leaf's node tells by its tensor
        has_one_result = spec is not None and tensors.count_results(node) == 1
        node.metadata[_MARK] = spec if has_one_result else node.metadata.get(_MARK)
        _guard(next(kind for kind in type(node).__mro__ if "next_functions" in vars(kind)))
    return node


def mark_as_gathered(node: Any) -> None:
    """The gradient that it gets is whole, and those that it gives may be pieces."""
    mark(node).metadata[_MARK] = _PLAIN


def _mark_of(node: Any) -> tuple[bool, Any]:
    if isinstance(node, tensors.LEAF_NODE):
        spec = spec_or_none(node.variable)
        return spec is not None and not spec.replicated, spec
    return _MARK in node.metadata, node.metadata.get(_MARK)


def _refuse(name: str) -> Any:
    raise NoRuleError(
        f"{name} on this autograd node would see the gradients of this rank's pieces. Use "
        "register_hook on the ShardedTensor itself, or a module's register_full_backward_hook."
    )


def _guard(kind: Any) -> None:
    if kind in _guarded:
        return
    _guarded.add(kind)
    after, before, following = kind.register_hook, kind.register_prehook, kind.next_functions

    @never_compile
    def register_hook(node: Any, hook: Callable[..., Any]) -> Any:
        is_safe = isinstance(node, Labelling) or not _mark_of(node)[0]
        return after(node, hook) if is_safe else _refuse("register_hook")

    @never_compile
    def register_prehook(node: Any, hook: Callable[..., Any]) -> Any:
        is_marked, spec = _mark_of(node)
        if isinstance(node, Labelling) or not is_marked or spec is _PLAIN:
            return before(node, hook)

        def labelled_hook(grads: tuple[Any, ...]) -> Any:
            result = hook((labelled(grads[0], spec),))
            return result and tuple(piece_of(grad, spec) for grad in result)

        return before(node, labelled_hook) if spec else _refuse("register_prehook")

    @never_compile
    def next_functions(node: Any) -> Any:
        edges = following.__get__(node)
        for each, _ in edges if _mark_of(node)[0] else ():
            if each is not None:
                mark(each)
        return edges

    _C.replace_member(kind, "register_hook", register_hook)
    _C.replace_member(kind, "register_prehook", register_prehook)
    _C.replace_member(kind, "next_functions", property(next_functions))


on_first_mesh.append(lambda: _guard(tensors.LEAF_NODE))
